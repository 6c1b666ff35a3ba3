//! The kinds of inner loop. All give the same sums.

use super::{amx, nibble, vnni};
use crate::simd::amx::Amx;
use crate::simd::{Isa, Level};

/// From this many tokens on, the VNNI kernel expands 4-bit weights once for all of them.
const EXPAND_FROM_TOKENS: usize = 24;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kernel {
    Amx(Amx),
    Vnni,
    /// `pmaddubsw`, for processors without VNNI.
    Pmadd,
}

impl Kernel {
    pub fn fastest(isa: Isa) -> Self {
        match (isa.amx.gemm, isa.level) {
            (Some(amx), _) => Self::Amx(amx),
            (None, Level::Avx512Vnni(_)) => Self::Vnni,
            _ => Self::Pmadd,
        }
    }

    pub fn for_tokens(self, tokens: usize) -> Self {
        if self.has_tiles() && tokens < amx::FEWEST_TOKENS { Self::Vnni } else { self }
    }

    pub fn has_tiles(self) -> bool {
        matches!(self, Self::Amx(_))
    }

    pub fn group_tokens(self, tokens: usize) -> usize {
        match self {
            Self::Vnni if tokens < EXPAND_FROM_TOKENS => vnni::NIBBLE_GROUP_TOKENS,
            Self::Vnni => vnni::GROUP_TOKENS,
            Self::Pmadd => nibble::GROUP_TOKENS,
            Self::Amx(_) => amx::GROUP_TOKENS,
        }
    }

    /// Whether a panel of 4-bit weights is expanded once, for all of so many tokens.
    pub fn expands(self, tokens: usize) -> bool {
        match self {
            Self::Vnni => tokens >= EXPAND_FROM_TOKENS,
            Self::Pmadd => false,
            Self::Amx(_) => tokens > amx::GROUP_TOKENS,
        }
    }

    /// Half of the smallest L2 among the processors that use it.
    pub fn panel_bytes(self) -> usize {
        if self == Self::Pmadd { 256 << 10 } else { 512 << 10 }
    }
}
