//! How a GEMM is divided among blocks and warps.

use std::fmt;

use crate::Optimization;
use crate::optimization::Optimizations;
use crate::variant::Variant;

/// The only architecture that has `wgmma`.
const HOPPER: u32 = 90;
/// Up to this many tokens, a GEMM is bound by reading its weights, and more stages gain nothing.
const DECODE_TOKENS: usize = 32;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Kind {
    /// `multiply.cu`, as every card can run it.
    Baseline,
    /// With all the shared memory that it can have at the baseline's occupancy.
    Deep,
    /// `multiply_wgmma.cu`, with this many blocks on a multiprocessor.
    Wgmma { blocks: usize },
}

/// A warp takes `warp_tiles` of 16 rows and `warp_groups` of 8 tokens.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Tiling {
    pub kind: Kind,
    warp_tiles: usize,
    warp_groups: usize,
    row_warps: usize,
    token_warps: usize,
    shared_kb: usize,
}

const NARROWEST: Tiling =
    Tiling { kind: Kind::Baseline, warp_tiles: 2, warp_groups: 1, row_warps: 4, token_warps: 1, shared_kb: 48 };

/// With 48 KB, two blocks share an L40S's multiprocessor, and one's copies cover the other's epilogue.
pub(crate) const BASELINE: [Tiling; 7] = [
    NARROWEST,
    Tiling { warp_groups: 2, ..NARROWEST },
    Tiling { warp_groups: 4, ..NARROWEST },
    Tiling { warp_groups: 8, ..NARROWEST },
    Tiling { warp_groups: 16, ..NARROWEST },
    Tiling { warp_tiles: 4, warp_groups: 8, row_warps: 2, token_warps: 2, ..NARROWEST },
    Tiling { warp_groups: 16, row_warps: 8, shared_kb: 96, ..NARROWEST },
];

impl Tiling {
    /// The baseline, then what else suits a card whose multiprocessors have this much shared memory.
    pub fn all(architecture: u32, shared_bytes: usize) -> Vec<Self> {
        let share_kb = |blocks: usize| (shared_bytes >> 10) / blocks - 1;
        let mut tilings = BASELINE.to_vec();
        for tiling in BASELINE {
            let shared_kb = share_kb(96 / tiling.shared_kb);
            if tiling.tokens() > DECODE_TOKENS && shared_kb >= tiling.shared_kb * 3 / 2 {
                tilings.push(Self { kind: Kind::Deep, shared_kb, ..tiling });
            }
        }
        if architecture == HOPPER {
            let wgmma = |rows: usize, tokens: usize, blocks| Self {
                kind: Kind::Wgmma { blocks },
                warp_groups: tokens / 8,
                row_warps: rows / 32,
                shared_kb: share_kb(blocks),
                ..NARROWEST
            };
            tilings.extend([8, 16, 32, 64, 96, 128, 160, 176].map(|tokens| wgmma(256, tokens, 1)));
            tilings.extend([8, 64, 96].map(|tokens| wgmma(128, tokens, 2)));
        }
        tilings
    }

    pub fn rows(self) -> usize {
        16 * self.warp_tiles * self.row_warps
    }

    pub fn tokens(self) -> usize {
        8 * self.warp_groups * self.token_warps
    }

    /// Those that multiply.
    pub fn warps(self) -> usize {
        self.row_warps * self.token_warps
    }

    pub fn is_wgmma(self) -> bool {
        matches!(self.kind, Kind::Wgmma { .. })
    }

    /// The optimization that it belongs to, unless it is one of the baseline's.
    pub fn needs(self) -> Optimizations {
        match self.kind {
            Kind::Baseline => Optimizations::NONE,
            Kind::Deep => Optimizations::NONE.with(Optimization::DeepStages),
            Kind::Wgmma { .. } => Optimizations::NONE.with(Optimization::Wgmma),
        }
    }

    pub fn is_within(self, optimizations: Optimizations) -> bool {
        self.needs().iter().all(|optimization| optimizations.contains(optimization))
    }

    pub fn adapting_variant(self) -> Variant {
        self.variant().adapting()
    }

    pub fn variant(self) -> Variant {
        let mut macros = vec![
            ("WARP_TILES", self.warp_tiles),
            ("WARP_GROUPS", self.warp_groups),
            ("ROW_WARPS", self.row_warps),
            ("TOKEN_WARPS", self.token_warps),
            ("ADAPTS", 0),
        ];
        let shared_bytes = self.shared_kb << 10;
        let Kind::Wgmma { blocks } = self.kind else {
            return Variant::pipelined(mkml_kernels::MULTIPLY, 32 * self.warps(), shared_bytes, &macros).overlapping();
        };
        // A wide tiling takes the registers of a whole producer warpgroup. Otherwise one warp is enough.
        let producer_warps = if self.tokens() >= 96 && self.warps() * blocks == 8 { 4 } else { 1 };
        macros.extend([("PRODUCER_WARPS", producer_warps), ("BLOCKS", blocks)]);
        let threads = 32 * (self.warps() + producer_warps);
        Variant::pipelined(mkml_kernels::MULTIPLY_WGMMA, threads, shared_bytes, &macros)
            .overlapping()
            .for_one_architecture()
    }
}

impl fmt::Display for Tiling {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let instruction = if self.is_wgmma() { "wgmma" } else { "mma" };
        write!(f, "{instruction} {} × {} in {} KB", self.rows(), self.tokens(), self.shared_kb)?;
        if self.token_warps > 1 {
            write!(f, ", square")?;
        }
        Ok(())
    }
}
