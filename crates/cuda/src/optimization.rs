//! What a card is asked to do only where timing shows it to be faster.

use serde::{Deserialize, Serialize};

/// Each can be switched off, to see what it is worth or to get around a driver's fault. None changes a result.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Optimization {
    /// Hopper's GEMM.
    Wgmma,
    /// Longer pipelines of copies, on cards with the shared memory for them.
    DeepStages,
    /// A cache policy of Hopper's GEMM, by which weights that are read once leave L2 first.
    EvictFirst,
    /// Fetching the next weights into L2 during a decode step's small kernels.
    Prefetch,
    /// Programmatic dependent launch.
    KernelOverlap,
    /// Queueing a decode step before the last one's tokens have been read.
    RunAhead,
}

impl Optimization {
    /// The most valuable first. The start tries them in this order.
    pub const ALL: &[Self] =
        &[Self::Wgmma, Self::DeepStages, Self::EvictFirst, Self::Prefetch, Self::KernelOverlap, Self::RunAhead];

    pub fn name(self) -> &'static str {
        match self {
            Self::Wgmma => "wgmma",
            Self::DeepStages => "deep-stages",
            Self::EvictFirst => "evict-first",
            Self::Prefetch => "prefetch",
            Self::KernelOverlap => "kernel-overlap",
            Self::RunAhead => "run-ahead",
        }
    }
}

/// A set of optimizations. The empty set is the baseline.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Optimizations(u8);

impl Optimizations {
    pub const NONE: Self = Self(0);

    pub fn contains(self, optimization: Optimization) -> bool {
        self.0 & 1 << optimization as u8 != 0
    }

    pub fn with(self, optimization: Optimization) -> Self {
        Self(self.0 | 1 << optimization as u8)
    }

    pub fn without(self, optimization: Optimization) -> Self {
        Self(self.0 & !(1 << optimization as u8))
    }

    pub fn intersection(self, others: impl IntoIterator<Item = Optimization>) -> Self {
        Self(self.0 & Self::from_iter(others).0)
    }

    /// In the order of [`Optimization::ALL`].
    pub fn iter(self) -> impl Iterator<Item = Optimization> {
        Optimization::ALL.iter().copied().filter(move |&optimization| self.contains(optimization))
    }
}

impl FromIterator<Optimization> for Optimizations {
    fn from_iter<I: IntoIterator<Item = Optimization>>(optimizations: I) -> Self {
        optimizations.into_iter().fold(Self::NONE, Self::with)
    }
}
