//! The free list of KV blocks.

use mkml_model::BlockId;

/// Last in, first out: recently used memory is warm, and on a CPU the rest is never even backed.
pub(crate) struct BlockPool(Vec<BlockId>);

impl BlockPool {
    pub fn new(blocks: usize) -> Self {
        Self((0..blocks as u32).rev().map(BlockId).collect())
    }

    pub fn free(&self) -> usize {
        self.0.len()
    }

    pub fn take(&mut self, count: usize) -> Vec<BlockId> {
        self.0.drain(self.0.len() - count..).rev().collect()
    }

    /// Empties `table`.
    pub fn release(&mut self, table: &mut Vec<BlockId>) {
        self.0.extend(table.drain(..).rev());
    }
}
