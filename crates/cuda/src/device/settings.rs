//! The choices that hold for a whole step.

use mkml_flywheel::Role;
use serde::{Deserialize, Serialize};

use crate::optimization::Optimizations;
use crate::{Gpu, Optimization};

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Settings {
    pub optimizations: Optimizations,
    /// The bytes that the kernel before each role's GEMM prefetches.
    pub prefetch_before: [usize; Role::ALL.len()],
    pub prefetch_in_attention: usize,
}

impl Settings {
    /// All of these optimizations but prefetching, whose amounts only timing can choose.
    pub fn of(optimizations: Optimizations) -> Self {
        Self { optimizations: optimizations.without(Optimization::Prefetch), ..Self::default() }
    }

    /// Where tuning starts, or what serves in its place.
    pub fn by_rule(gpu: &Gpu) -> Self {
        let untimed = [Optimization::KernelOverlap, Optimization::RunAhead];
        Self::of(if gpu.autotunes { gpu.allowed() } else { gpu.allowed().intersection(untimed) })
    }

    /// With `optimization` too. Prefetching then takes `prefetch_bytes` wherever it can.
    pub fn with(mut self, optimization: Optimization, prefetch_bytes: usize) -> Self {
        self.optimizations = self.optimizations.with(optimization);
        if optimization == Optimization::Prefetch {
            self.prefetch_before.fill(prefetch_bytes);
            self.prefetch_in_attention = prefetch_bytes;
        }
        self
    }

    pub fn is_allowed_on(&self, gpu: &Gpu) -> bool {
        let prefetches = self.prefetch_in_attention > 0 || self.prefetch_before.iter().any(|&bytes| bytes > 0);
        let allowed = gpu.allowed();
        prefetches == self.optimizations.contains(Optimization::Prefetch)
            && self.optimizations.iter().all(|optimization| allowed.contains(optimization))
    }
}
