//! Fetches weights from main memory at an even pace, so that reading them overlaps the arithmetic.

use super::weights::Pair;
use crate::memory::{CACHE_LINE, prefetch_to_l2};

/// How far ahead of itself a single group of tokens fetches.
pub(super) const STREAM_BYTES: usize = 4096;

/// Bytes from a block to the one that is read `lead` bytes later. Past its tile's end, that is in the next pair.
#[inline(always)]
pub(super) fn distance<Block>(tile: &[Block], block: usize, lead: usize) -> usize {
    if lead < size_of_val(&tile[block..]) { lead } else { lead + size_of_val(tile) }
}

/// As several groups of tokens pass over a pair, each fetches its share of that pair's place in the next panel.
#[derive(Clone, Copy)]
pub(super) struct NextPanel<'a> {
    origin: &'a u8,
    tile_bytes: usize,
    /// From the origin, in the first tile.
    fetched: usize,
    wanted: usize,
    /// For each quad that the kernel reads of a tile. Zero for a single group, which has no arithmetic to spare.
    step: usize,
}

impl<'a> NextPanel<'a> {
    /// The kernel reads `read`, which is `stored` or its expansion.
    #[inline(always)]
    pub fn new(stored: Pair<'a>, read: Pair, panel_pairs: usize, group: usize, groups: usize) -> Self {
        let tile = stored.first_tile();
        let tile_bytes = size_of_val(tile);
        let start = 2 * panel_pairs * tile_bytes + tile_bytes * group / groups;
        let step = if groups == 1 { 0 } else { tile_bytes.div_ceil(groups * read.first_tile().len()) };
        Self { origin: &tile[0][0], tile_bytes, fetched: start, wanted: start, step }
    }

    pub fn is_for_single_group(&self) -> bool {
        self.step == 0
    }

    /// The kernel is about to read so many quads of each tile.
    #[inline(always)]
    pub fn fetch(&mut self, quads: usize) {
        self.wanted += quads * self.step;
        while self.fetched < self.wanted {
            prefetch_to_l2(self.origin, self.fetched);
            prefetch_to_l2(self.origin, self.fetched + self.tile_bytes);
            self.fetched += CACHE_LINE;
        }
    }
}
