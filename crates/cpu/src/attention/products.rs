//! Attention's three inner loops: a block's scores, their weights, and the weighted values.
//!
//! Products are exact in 32-bit integers within a block. Each block's weights have a scale of their own, so a long
//! context's many small weights do not round to zero.

use bytemuck::{Pod, Zeroable, cast_mut, cast_ref, cast_slice_mut};
use mkml_model::BlockId;

use super::kv::{KvHead, Pairs, SIDE, Scales, Square};
use crate::memory::prefetch;
use crate::simd::Simd;

pub(super) const MAX_QUERIES: usize = 12;
pub(super) const BATCH: usize = 16;
/// Of a block's weights as a vector of integers. They then add up to less than 2^17.
const WEIGHTS_LENGTH: f32 = 23_000.0;

/// 32 values of one query: dimensions, or keys.
pub(super) type Line = [f32; SIDE];

/// What [`weigh`] makes of a line of scores, in its place.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Weights {
    pairs: Pairs,
    scale: f32,
    unused: [f32; SIDE / 2 - 1],
}

/// A query's integers for each square of a key, and their scale.
#[derive(Clone, Copy, Default)]
#[repr(C, align(64))]
pub(super) struct Query {
    pub pairs: [Pairs; 4],
    pub scale: f32,
}

macro_rules! with_query_count {
    ($simd:ident, $count:expr, $kernel:ident $arguments:tt) => {
        with_query_count!($simd, $count, $kernel $arguments, 1 2 3 4 5 6 7 8 9 10 11 12)
    };
    ($simd:ident, $count:expr, $kernel:ident $arguments:tt, $($n:literal)*) => {
        match $count {
            $($n => $simd.enter(#[inline(always)] || $kernel::<S, $n> $arguments),)*
            _ => unreachable!("a tile has at most {MAX_QUERIES} queries"),
        }
    };
}

/// Scores in powers of two, each with its value's scale. Meanwhile fetches `next`.
#[inline(always)]
pub(super) fn score<S: Simd>(
    simd: S,
    queries: &[Query],
    keys: &[Square],
    scales: &Scales,
    next: &[Square],
    out: &mut [Line],
) {
    with_query_count!(simd, queries.len(), score_exactly(simd, queries, keys, scales, next, out))
}

#[inline(always)]
fn score_exactly<S: Simd, const N: usize>(
    simd: S,
    queries: &[Query],
    keys: &[Square],
    scales: &Scales,
    next: &[Square],
    out: &mut [Line],
) {
    let queries = &queries[..N];
    let out = &mut out[..N];
    for left in (0..SIDE).step_by(2 * S::LANES) {
        let mut sums = [[simd.splat_i32(0); 2]; N];
        for (part, (keys, next)) in keys.iter().zip(next).take(4).enumerate() {
            accumulate(simd, &mut sums, std::array::from_fn(|query| &queries[query].pairs[part]), keys, left, next);
        }
        for (vector, column) in [left, left + S::LANES].into_iter().enumerate() {
            let [scale, term] = [simd.load(&scales.keys[column..]), simd.load(&scales.log2_of_values[column..])];
            for query in 0..N {
                let product = simd.mul(simd.to_float(sums[query][vector]), simd.splat(queries[query].scale));
                simd.store(simd.fma(product, scale, term), &mut out[query][column..]);
            }
        }
    }
}

/// Turns one query's scores for up to [`BATCH`] blocks into weights. The lines lie `stride` apart, and their sum is added
/// to `total`, in parts.
///
/// Each stage has a loop of its own. Together they make a chain too long for the processor to overlap with the next line's.
#[inline(always)]
pub(super) fn weigh<S: Simd>(
    simd: S,
    lines: &mut [Line],
    stride: usize,
    blocks: &[BlockId],
    kv: KvHead,
    largest: S::F,
    total: &mut S::F,
) {
    // This floor keeps the scale of a masked block finite.
    let mut squares = [simd.splat(1e-30); BATCH];
    for (index, (&block, squares)) in blocks.iter().zip(&mut squares).enumerate() {
        let line = &mut lines[index * stride];
        let inverse_scales = &kv.scales(block).inverse_of_values;
        let mut sum = simd.splat(0.0);
        for lane in (0..SIDE).step_by(S::LANES) {
            let weights = simd.exp2_to_degree(simd.sub(simd.load(&line[lane..]), largest), 4);
            simd.store(weights, &mut line[lane..]);
            sum = simd.fma(weights, simd.load(&inverse_scales[lane..]), sum);
            *squares = simd.fma(weights, weights, *squares);
        }
        *total = simd.add(*total, sum);
    }

    let mut lengths = [1.0; BATCH];
    for index in 0..blocks.len().min(BATCH) {
        lengths[index] = simd.sum_lanes(squares[index]).sqrt();
    }

    for (index, length) in lengths.into_iter().enumerate().take(blocks.len()) {
        let line = &mut lines[index * stride];
        let weights = *line;
        let Weights { pairs, scale, .. } = cast_mut(line);
        for lane in (0..SIDE).step_by(S::LANES) {
            let rounded = simd.round(simd.mul(simd.load(&weights[lane..]), simd.splat(WEIGHTS_LENGTH / length)));
            simd.store_i16(rounded, &mut cast_slice_mut(pairs)[lane..]);
        }
        *scale = length * WEIGHTS_LENGTH.recip();
    }
}

/// Adds one square of values under each query's weights. Meanwhile fetches `next`.
#[inline(always)]
pub(super) fn add_values<S: Simd>(simd: S, weights: &[Line], values: &Square, next: &Square, out: &mut [Line]) {
    with_query_count!(simd, weights.len(), add_values_exactly(simd, weights, values, next, out))
}

#[inline(always)]
fn add_values_exactly<S: Simd, const N: usize>(
    simd: S,
    weights: &[Line],
    values: &Square,
    next: &Square,
    out: &mut [Line],
) {
    let weights = &weights[..N];
    let weights: [&Weights; N] = std::array::from_fn(|query| cast_ref(&weights[query]));
    let out = &mut out[..N];
    for left in (0..SIDE).step_by(2 * S::LANES) {
        let mut sums = [[simd.splat_i32(0); 2]; N];
        accumulate(simd, &mut sums, std::array::from_fn(|query| &weights[query].pairs), values, left, next);
        for query in 0..N {
            let scale = simd.splat(weights[query].scale);
            for (&sum, column) in sums[query].iter().zip([left, left + S::LANES]) {
                let out = &mut out[query][column..];
                simd.store(simd.fma(simd.to_float(sum), scale, simd.load(out)), out);
            }
        }
    }
}

/// `sums += lines × square`, for two vectors of columns from `left` on.
#[inline(always)]
fn accumulate<S: Simd, const N: usize>(
    simd: S,
    sums: &mut [[S::I; 2]; N],
    lines: [&Pairs; N],
    square: &Square,
    left: usize,
    next: &Square,
) {
    for (index, row) in square.iter().enumerate() {
        prefetch(&next[index][left..][..2 * S::LANES], 0);
        let columns = [simd.load_int(&row[left..]), simd.load_int(&row[left + S::LANES..])];
        for (sums, line) in sums.iter_mut().zip(lines) {
            let pair = simd.splat_i32(line[index]);
            *sums = [simd.dot_i16(sums[0], pair, columns[0]), simd.dot_i16(sums[1], pair, columns[1])];
        }
    }
}
