//! The kinds of inner loop, and the sums that each gives.

use super::{nibble, vnni};
use crate::simd::{Isa, Level};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kernel {
    Vnni,
    /// `pmaddubsw`, for processors without VNNI.
    Pmadd,
}

impl Kernel {
    pub fn fastest(isa: Isa) -> Self {
        if matches!(isa.0, Level::Avx512Vnni(_)) { Self::Vnni } else { Self::Pmadd }
    }

    pub fn group_tokens(self, tokens: usize) -> usize {
        match self {
            Self::Vnni if tokens < EXPAND_FROM_TOKENS => vnni::NIBBLE_GROUP_TOKENS,
            Self::Vnni => vnni::GROUP_TOKENS,
            Self::Pmadd => nibble::GROUP_TOKENS,
        }
    }

    /// Half of the smallest L2 among the processors that use it.
    pub fn panel_bytes(self) -> usize {
        if self == Self::Vnni { 512 << 10 } else { 256 << 10 }
    }
}

/// From this many tokens on, the VNNI kernel expands 4-bit weights once for all of them.
pub(super) const EXPAND_FROM_TOKENS: usize = 24;
