//! Which tiling a GEMM takes, and how far it is split along K.

use serde::{Deserialize, Serialize};

use crate::tiling::Tiling;
use crate::weights::GpuMatrix;

/// Any less, and adding the splits up costs more than computing them.
const SHORTEST_SPLIT_COLUMNS: usize = 128;

/// Token counts share a plan up to each of these. Above 64, the halfway points matter too.
pub(super) const BUCKETS: [usize; 15] = [8, 16, 32, 64, 96, 128, 192, 256, 384, 512, 768, 1024, 1280, 1536, 2048];

pub(super) fn bucket(tokens: usize) -> usize {
    BUCKETS.partition_point(|&most| most < tokens).min(BUCKETS.len() - 1)
}

/// Every plan gives the same bits.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct GemmPlan {
    /// An index into the multiplier's kernels.
    pub tiling: usize,
    /// The blocks that run at once. Block tiles beyond whole waves are split to fill one more, so 1 splits none.
    pub wave: usize,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) struct Partition {
    pub whole_tiles: usize,
    pub split_tiles: usize,
    pub splits: usize,
}

impl Partition {
    pub fn new(tiling: Tiling, wave: usize, weights: &GpuMatrix, tokens: usize) -> Self {
        let eight_bit_rows = weights.rows - weights.four_bit_rows;
        let down = weights.four_bit_rows.div_ceil(tiling.rows()) + eight_bit_rows.div_ceil(tiling.rows());
        let tiles = down * tokens.div_ceil(tiling.tokens());
        let rest = tiles % wave;
        let splits = wave.checked_div(rest).unwrap_or(0).min(weights.columns / SHORTEST_SPLIT_COLUMNS);
        if splits > 1 {
            Self { whole_tiles: tiles - rest, split_tiles: rest, splits }
        } else {
            Self { whole_tiles: tiles, split_tiles: 0, splits: 0 }
        }
    }

    pub fn tasks(self) -> usize {
        self.whole_tiles + self.split_tiles * self.splits
    }
}

pub(super) const WIDEST_TOKENS: usize = 128;

/// The index of the narrowest tiling that takes all the tokens. The baseline comes first, so the rest are left to timing.
pub(crate) fn by_rule(tilings: &[Tiling], tokens: usize) -> usize {
    tilings.iter().position(|tiling| tiling.tokens() >= tokens.min(WIDEST_TOKENS)).unwrap_or(0)
}

pub(super) type GemmPlans = [GemmPlan; BUCKETS.len()];
