//! How a product is divided among blocks and warps.

use serde::{Deserialize, Serialize};

use crate::variant::Variant;

/// A warp takes `warp_tiles` of 16 rows and `warp_groups` of 8 tokens.
#[derive(Clone, Copy)]
pub(crate) struct Tiling {
    warp_tiles: usize,
    warp_groups: usize,
    row_warps: usize,
    token_warps: usize,
    shared_kb: usize,
}

/// With 48 KB, two blocks share an L40S's multiprocessor, and one's copies cover the other's ending.
pub(crate) const TILINGS: [Tiling; 7] = [
    Tiling { warp_tiles: 2, warp_groups: 1, row_warps: 4, token_warps: 1, shared_kb: 48 },
    Tiling { warp_tiles: 2, warp_groups: 2, row_warps: 4, token_warps: 1, shared_kb: 48 },
    Tiling { warp_tiles: 2, warp_groups: 4, row_warps: 4, token_warps: 1, shared_kb: 48 },
    Tiling { warp_tiles: 2, warp_groups: 8, row_warps: 4, token_warps: 1, shared_kb: 48 },
    Tiling { warp_tiles: 2, warp_groups: 16, row_warps: 4, token_warps: 1, shared_kb: 48 },
    Tiling { warp_tiles: 4, warp_groups: 8, row_warps: 2, token_warps: 2, shared_kb: 48 },
    Tiling { warp_tiles: 2, warp_groups: 16, row_warps: 8, token_warps: 1, shared_kb: 96 },
];

impl Tiling {
    pub fn rows(self) -> usize {
        16 * self.warp_tiles * self.row_warps
    }

    pub fn tokens(self) -> usize {
        8 * self.warp_groups * self.token_warps
    }

    pub fn variant(self) -> Variant {
        let macros = [
            ("WARP_TILES", self.warp_tiles),
            ("WARP_GROUPS", self.warp_groups),
            ("ROW_WARPS", self.row_warps),
            ("TOKEN_WARPS", self.token_warps),
        ];
        Variant::pipelined(
            mkml_kernels::MULTIPLY,
            32 * self.row_warps * self.token_warps,
            self.shared_kb << 10,
            &macros,
        )
    }
}

/// Every plan gives the same bits.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Plan {
    /// An index into [`TILINGS`].
    pub tiling: usize,
    /// The blocks that run at once. Patches beyond whole waves are split along K to fill one more, so 1 splits none.
    pub wave: usize,
}

pub(super) struct Partition {
    pub whole_patches: usize,
    pub split_patches: usize,
    pub splits: usize,
}

impl Plan {
    /// Any less, and adding the parts up costs more than computing them.
    const SHORTEST_SPLIT_COLUMNS: usize = 128;

    pub(super) fn partition(self, row_ranges: [usize; 2], columns: usize, tokens: usize) -> Partition {
        let tiling = TILINGS[self.tiling];
        let patches = row_ranges.iter().map(|rows| rows.div_ceil(tiling.rows())).sum::<usize>()
            * tokens.div_ceil(tiling.tokens());
        let rest = patches % self.wave;
        let splits = self.wave.checked_div(rest).unwrap_or(0).min(columns / Self::SHORTEST_SPLIT_COLUMNS);
        let split_patches = if splits > 1 { rest } else { 0 };
        Partition { whole_patches: patches - split_patches, split_patches, splits }
    }
}

/// Token counts share a plan up to each of these. Above 64, the halfway points matter too.
pub(super) const BUCKETS: [usize; 13] = [8, 16, 32, 64, 96, 128, 192, 256, 384, 512, 1024, 1280, 2048];

pub(super) fn bucket(tokens: usize) -> usize {
    BUCKETS.partition_point(|&most| most < tokens).min(BUCKETS.len() - 1)
}
