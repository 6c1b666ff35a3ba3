//! The KV pool. A block is made of 32 × 32 squares, so that one kernel serves both scores and values.

use half::f16;
use mkml_flywheel::{Role, Shape};
use mkml_model::{BLOCK_TOKENS, BlockId, Result, Step};

use super::heads::{Heads, MAX_HEAD_DIM};
use crate::memory::{Disjoint, Pages, prefetch};
use crate::pool::Pool;
use crate::simd::{Isa, Simd, vectorized};

pub(super) const SIDE: usize = BLOCK_TOKENS;

/// Keys have a dimension in each row, and values a token in each row.
pub(super) type Square = [[f16; SIDE]; SIDE];

/// By layer, head and block: the key squares, then the value squares.
///
/// Every value is finite, even in unused slots, so that a zero weight always hides it.
pub(super) struct KvPool {
    shape: Shape,
    squares_per_head: usize,
    squares: Pages<Square>,
}

/// One head of one layer.
#[derive(Clone, Copy)]
pub(super) struct KvHead<'a> {
    squares: &'a [Square],
    depth: usize,
}

impl<'a> KvHead<'a> {
    #[inline(always)]
    pub fn keys(self, block: BlockId) -> &'a [Square] {
        &self.squares[2 * block.0 as usize * self.depth..][..self.depth]
    }

    #[inline(always)]
    pub fn values(self, block: BlockId) -> &'a [Square] {
        &self.squares[(2 * block.0 as usize + 1) * self.depth..][..self.depth]
    }
}

impl KvPool {
    pub fn new(shape: &Shape, blocks: usize) -> Result<Self> {
        let squares_per_head = blocks * 2 * shape.head_dim / SIDE;
        let squares = Pages::zeroed(shape.layers * shape.kv_heads * squares_per_head)?;
        Ok(Self { shape: shape.clone(), squares_per_head, squares })
    }

    pub fn head(&self, layer: usize, head: usize) -> KvHead<'_> {
        let start = (layer * self.shape.kv_heads + head) * self.squares_per_head;
        KvHead { squares: &self.squares[start..][..self.squares_per_head], depth: self.shape.head_dim / SIDE }
    }

    pub fn store(&mut self, isa: Isa, pool: &mut Pool, step: &Step, layer: usize, qkv: &[f32], heads: Heads) {
        let shape = &self.shape;
        let per_head = self.squares_per_head;
        let squares = Disjoint::new(&mut self.squares);
        let dim = shape.head_dim;
        let depth = dim / SIDE;
        pool.run(shape.kv_heads, |head| {
            // SAFETY: each head belongs to one task.
            let squares = unsafe { squares.part((layer * shape.kv_heads + head) * per_head, per_head) };
            let mut key = [0.0; MAX_HEAD_DIM];
            vectorized!(isa, |simd| for (index, row) in step.rows.iter().enumerate() {
                let from = &qkv[index * shape.rows(Role::Qkv) + shape.query_width() + head * dim..];
                // Rows lie too far apart for the processor to foresee the next.
                for part in [&from[..dim], &from[shape.kv_width()..][..dim]] {
                    prefetch(part, 4 * shape.rows(Role::Qkv) * size_of::<f32>());
                }
                heads.key(index, from, &mut key);
                let block = row.slot as usize / SIDE;
                let token = row.slot as usize % SIDE;
                let (keys, values) = squares[2 * block * depth..][..2 * depth].split_at_mut(depth);
                for (square, (keys, values)) in keys.iter_mut().zip(values).enumerate() {
                    values[token] = narrow(simd, &from[shape.kv_width() + square * SIDE..]);
                    keys.iter_mut().zip(narrow(simd, &key[square * SIDE..])).for_each(|(row, key)| row[token] = key);
                }
            });
        });
    }
}

#[inline(always)]
fn narrow<S: Simd>(simd: S, values: &[f32]) -> [f16; SIDE] {
    let mut narrowed = [f16::ZERO; SIDE];
    for lane in (0..SIDE).step_by(S::LANES) {
        simd.store_f16(simd.load(&values[lane..]), &mut narrowed[lane..]);
    }
    narrowed
}
