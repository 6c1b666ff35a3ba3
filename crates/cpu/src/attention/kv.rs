//! The KV pool, in 16-bit integers. A block is made of 32 × 32 squares, so that one kernel serves both scores and values.
//!
//! With AMX, each integer is stored as its two [digits](super::amx).

use bytemuck::{Pod, Zeroable, cast_slice, cast_slice_mut};
use mkml_flywheel::{Role, Shape};
use mkml_model::{BLOCK_TOKENS, BlockId, Result, Step};

use super::amx::to_digits;
use super::heads::{Heads, MAX_HEAD_DIM};
use crate::memory::{Disjoint, Pages, prefetch_to_l2};
use crate::pool::Pool;
use crate::simd::{Isa, Simd, vectorized};

pub(super) const SIDE: usize = BLOCK_TOKENS;
/// Of a key's or a query's integers. Their product then fits in 32 bits.
const LENGTH: f32 = 32_000.0;
/// Of a value's integers. It leaves a span's weights 17 of the 31 bits.
pub(super) const LARGEST_VALUE: f32 = 16_383.0;
/// Keys and values saturate here, as they do in a GPU's f16.
const LIMIT: f32 = 65504.0;
const SCALE_WORDS: usize = size_of::<Scales>() / size_of::<i32>();

/// 32 numbers, with two neighbours in each lane.
pub(super) type Pairs = [i32; SIDE / 2];
/// Keys have two dimensions in each row, and values two tokens.
pub(super) type Square = [[i32; SIDE]; SIDE / 2];

/// What a block's integers stand for, by token. Each is finite, even in an unused slot, so that a zero weight hides it.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Scales {
    pub keys: [f32; SIDE],
    /// A value's scale goes into its weight as a term of its score, and its inverse takes it out of the weights' total.
    pub log2_of_values: [f32; SIDE],
    pub inverse_of_values: [f32; SIDE],
}

/// By layer, head and block. Scales lie with their blocks, since each head touches a huge page of every array.
pub(super) struct KvPool {
    shape: Shape,
    blocks: usize,
    /// A block's key squares, its value squares, and then its scales.
    words: Pages<i32>,
}

/// The words of a block's keys, or of its values.
#[inline(always)]
fn half_words(head_dim: usize) -> usize {
    head_dim * SIDE / 2
}

#[inline(always)]
fn block_words(head_dim: usize) -> usize {
    2 * half_words(head_dim) + SCALE_WORDS
}

/// One head of one layer.
#[derive(Clone, Copy)]
pub(super) struct KvHead<'a> {
    words: &'a [i32],
    dim: usize,
}

impl<'a> KvHead<'a> {
    #[inline(always)]
    pub fn keys(self, block: BlockId) -> &'a [Square] {
        cast_slice(&self.after(block, 0)[..half_words(self.dim)])
    }

    #[inline(always)]
    pub fn values(self, block: BlockId) -> &'a [Square] {
        cast_slice(&self.after(block, 1)[..half_words(self.dim)])
    }

    #[inline(always)]
    pub fn scales(self, block: BlockId) -> &'a Scales {
        &cast_slice(&self.after(block, 2)[..SCALE_WORDS])[0]
    }

    #[inline(always)]
    fn after(self, block: BlockId, halves: usize) -> &'a [i32] {
        &self.words[block.0 as usize * block_words(self.dim) + halves * half_words(self.dim)..]
    }
}

impl KvPool {
    pub fn new(shape: &Shape, blocks: usize) -> Result<Self> {
        let words = Pages::zeroed(shape.layers * shape.kv_heads * blocks * block_words(shape.head_dim))?;
        Ok(Self { shape: shape.clone(), blocks, words })
    }

    pub fn head(&self, layer: usize, head: usize) -> KvHead<'_> {
        let dim = self.shape.head_dim;
        let head_words = self.blocks * block_words(dim);
        KvHead { words: &self.words[(layer * self.shape.kv_heads + head) * head_words..][..head_words], dim }
    }

    pub fn store(&mut self, isa: Isa, pool: &mut Pool, step: &Step, layer: usize, qkv: &[f32], heads: Heads) {
        let Self { shape, blocks, words } = self;
        let words = Disjoint::new(words);
        let dim = shape.head_dim;
        let head_words = *blocks * block_words(dim);
        let as_digits = isa.amx.attention.is_some();
        pool.run(shape.kv_heads, |head| {
            // SAFETY: each head belongs to one task.
            let words = unsafe { words.part((layer * shape.kv_heads + head) * head_words, head_words) };
            let mut floats = [0.0; MAX_HEAD_DIM];
            let floats = &mut floats[..dim];
            let mut key = [Pairs::default(); MAX_HEAD_DIM / SIDE];
            vectorized!(isa, |simd| for (index, row) in step.rows.iter().enumerate() {
                let from = &qkv[index * shape.rows(Role::Qkv) + shape.query_width() + head * dim..];
                // Rows lie too far apart for the processor to foresee the next.
                for part in [&from[..dim], &from[shape.kv_width()..][..dim]] {
                    prefetch_to_l2(part, 8 * shape.rows(Role::Qkv) * size_of::<f32>());
                }
                // A prompt's rows each fetch their share of its next block.
                if let Some(later) = step.rows.get(index + SIDE) {
                    prefetch_to_l2(
                        &words[later.slot as usize * (block_words(dim) / SIDE)..][..block_words(dim) / SIDE],
                        0,
                    );
                }
                let block = &mut words[row.slot as usize / SIDE * block_words(dim)..][..block_words(dim)];
                let token = row.slot as usize % SIDE;
                let (squares, scales) = block.split_at_mut(2 * half_words(dim));
                let (keys, values) = cast_slice_mut::<_, Square>(squares).split_at_mut(dim / SIDE);
                let scales: &mut Scales = &mut cast_slice_mut(scales)[0];

                heads.key(index, from, floats);
                round_as_f16(simd, floats);
                scales.keys[token] = to_pairs(simd, floats, key.iter_mut());
                if as_digits {
                    for pairs in key.as_flattened_mut().chunks_exact_mut(isa.lanes()) {
                        simd.store_int(to_digits(simd, simd.load_int(pairs)), pairs);
                    }
                }
                keys.as_flattened_mut().iter_mut().zip(key.as_flattened()).for_each(|(row, &pair)| row[token] = pair);

                floats.copy_from_slice(&from[shape.kv_width()..][..dim]);
                let inverse = LARGEST_VALUE / round_as_f16(simd, floats).max(1e-10);
                scales.inverse_of_values[token] = inverse;
                scales.log2_of_values[token] = -inverse.log2();
                for (square, floats) in values.iter_mut().zip(floats.as_chunks().0) {
                    store_value(simd, floats, inverse, &mut square[token / 2], token % 2 == 1, as_digits);
                }
            });
        });
    }
}

/// Rounds a key or a query, and returns its scale.
#[inline(always)]
pub(super) fn to_pairs<'a, S: Simd>(simd: S, head: &[f32], out: impl Iterator<Item = &'a mut Pairs>) -> f32 {
    let mut squares = simd.splat(1e-30);
    for values in head.chunks_exact(S::LANES) {
        squares = simd.fma(simd.load(values), simd.load(values), squares);
    }
    let scale = simd.sum_lanes(squares).sqrt() / LENGTH;
    for (values, out) in head.as_chunks::<SIDE>().0.iter().zip(out) {
        for lane in (0..SIDE).step_by(S::LANES) {
            let rounded = simd.round(simd.mul(simd.load(&values[lane..]), simd.splat(scale.recip())));
            simd.store_i16(rounded, &mut cast_slice_mut(out)[lane..]);
        }
    }
    scale
}

/// Gives each value f16's range and digits, which other devices store, so that devices agree more closely. Returns the
/// largest magnitude.
#[inline(always)]
fn round_as_f16<S: Simd>(simd: S, values: &mut [f32]) -> f32 {
    let mut largest = simd.splat(0.0);
    for values in values.chunks_exact_mut(S::LANES) {
        let finite = simd.min(simd.max(simd.load(values), simd.splat(-LIMIT)), simd.splat(LIMIT));
        let rounded = simd.round_to_f16(finite);
        largest = simd.max(largest, simd.abs(rounded));
        simd.store(rounded, values);
    }
    simd.max_lane(largest)
}

/// Into one half of each lane of a row.
#[inline(always)]
fn store_value<S: Simd>(
    simd: S,
    value: &[f32; SIDE],
    inverse_scale: f32,
    row: &mut [i32; SIDE],
    is_upper: bool,
    as_digits: bool,
) {
    let (own, shift) = if is_upper { (!0xffff, 16) } else { (0xffff, 0) };
    for lane in (0..SIDE).step_by(S::LANES) {
        let rounded = simd.round(simd.mul(simd.load(&value[lane..]), simd.splat(inverse_scale)));
        let rounded = if as_digits { to_digits(simd, rounded) } else { rounded };
        let new = simd.and(simd.shift_left_i32(rounded, shift), simd.splat_i32(own));
        let neighbour = simd.and(simd.load_int(&row[lane..]), simd.splat_i32(!own));
        simd.store_int(simd.add_i32(new, neighbour), &mut row[lane..]);
    }
}
