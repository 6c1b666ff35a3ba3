//! Runs a kernel that is written once with any instruction set that the processor has.

pub(crate) mod amx;
mod avx2;
mod avx512;
mod operations;

use std::fmt;

use self::amx::Amx;
pub(crate) use self::avx2::Avx2;
pub(crate) use self::avx512::Avx512;
pub(crate) use self::operations::Simd;

/// An instruction set that this processor has.
#[derive(Clone, Copy)]
pub struct Isa {
    pub(crate) level: Level,
    pub(crate) amx: AmxUses,
}

/// The kernels that run on the tiles.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct AmxUses {
    pub gemm: Option<Amx>,
    pub attention: Option<Amx>,
    pub adapters: Option<Amx>,
}

impl AmxUses {
    pub fn all(amx: Amx) -> Self {
        Self { gemm: Some(amx), attention: Some(amx), adapters: Some(amx) }
    }
}

#[derive(Clone, Copy)]
pub(crate) enum Level {
    Avx512Vnni(Avx512<true>),
    Avx512(Avx512<false>),
    Avx2(Avx2),
}

impl Isa {
    /// Those without AMX, fastest first.
    pub(crate) fn of_vectors() -> impl Iterator<Item = Self> {
        let levels = [
            Avx512::detect().map(Level::Avx512Vnni),
            Avx512::detect().map(Level::Avx512),
            Avx2::detect().map(Level::Avx2),
        ];
        levels.into_iter().flatten().map(|level| Self { level, amx: AmxUses::default() })
    }

    pub(crate) fn lanes(self) -> usize {
        if matches!(self.level, Level::Avx2(_)) { Avx2::LANES } else { Avx512::<true>::LANES }
    }

    pub fn name(self) -> &'static str {
        match self.level {
            _ if self.amx != AmxUses::default() => "amx",
            Level::Avx512Vnni(_) => "avx512-vnni",
            Level::Avx512(_) => "avx512",
            Level::Avx2(_) => "avx2",
        }
    }
}

/// The name, and what AMX is used for.
impl fmt::Display for Isa {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let AmxUses { gemm, attention, adapters } = self.amx;
        let uses = [gemm.and(Some("GEMMs")), attention.and(Some("attention")), adapters.and(Some("adapters"))];
        match Vec::from_iter(uses.into_iter().flatten()).join(" and ") {
            uses if uses.is_empty() => f.write_str(self.name()),
            uses => write!(f, "{} for {uses}", self.name()),
        }
    }
}

/// Compiles `$body` for each instruction set, and runs the one for `$isa`.
///
/// All that it calls must be `#[inline(always)]`, or that code is compiled without the instructions.
macro_rules! vectorized {
    ($isa:expr, |$simd:ident| $body:expr) => {
        match $isa.level {
            $crate::simd::Level::Avx512Vnni($simd) => $simd.enter(
                #[inline(always)]
                || $body,
            ),
            $crate::simd::Level::Avx512($simd) => $simd.enter(
                #[inline(always)]
                || $body,
            ),
            $crate::simd::Level::Avx2($simd) => $simd.enter(
                #[inline(always)]
                || $body,
            ),
        }
    };
}
pub(crate) use vectorized;
