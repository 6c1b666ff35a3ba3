//! The operations of an encoder such as BERT, whose tokens all see each other and which keeps no KV cache.

use std::f32::consts::{FRAC_1_SQRT_2, LOG2_E};
use std::ops::Range;

use mkml_flywheel::Matrix;
use mkml_flywheel::layout::ROW_MULTIPLE;
use mkml_model::{Epilogue, Result};

use crate::gemm::kernel::Kernel;
use crate::gemm::{CpuMatrix, Gemm};
use crate::memory::Disjoint;
use crate::pool::Pool;
use crate::simd::{Isa, Simd, vectorized};

/// Attention's products take so many queries at a time, by two vectors.
const QUERIES: usize = 4;
/// Two of the widest vectors.
const COLUMNS: usize = 32;
const TASK_ROWS: usize = 16;

/// A row's results depend on its own sequence alone.
pub struct Bidirectional {
    isa: Isa,
    pool: Pool,
    gemm: Gemm,
    heads: Vec<Head>,
}

/// One head of one sequence. Keys are padded to a multiple of [`COLUMNS`].
#[derive(Default)]
struct Head {
    /// A row for each dimension.
    keys: Vec<f32>,
    /// A row for each key.
    values: Vec<f32>,
    /// A row for each of [`QUERIES`].
    scores: Vec<f32>,
}

impl Bidirectional {
    /// Whether the kernels take these widths.
    pub fn suits(hidden: usize, intermediate: usize, heads: usize) -> bool {
        hidden.is_multiple_of(ROW_MULTIPLE)
            && intermediate.is_multiple_of(ROW_MULTIPLE)
            && hidden.is_multiple_of(heads * COLUMNS)
    }

    pub fn new(isa: Isa, threads: usize, max_rows: usize, max_columns: usize) -> Result<Self> {
        let pool = Pool::new(threads)?;
        let gemm = Gemm::new(isa, Kernel::fastest(isa), pool.threads(), max_rows, max_columns)?;
        Ok(Self { isa, heads: (0..pool.threads()).map(|_| Head::default()).collect(), pool, gemm })
    }

    pub fn load(&mut self, matrix: &Matrix) -> Result<CpuMatrix> {
        self.gemm.load(matrix)
    }

    pub fn linear(&mut self, input: &[f32], weights: &CpuMatrix, epilogue: Epilogue, out: &mut [f32]) {
        self.gemm.quantize(&mut self.pool, input, weights, None);
        self.gemm.multiply(&mut self.pool, weights, None, epilogue, out);
    }

    pub fn layer_norm(&mut self, rows: &mut [f32], weights: &[f32], biases: &[f32], epsilon: f32) {
        let isa = self.isa;
        self.each_row(rows, weights.len(), |row| {
            vectorized!(isa, |simd| normalize(simd, row, weights, biases, epsilon))
        });
    }

    /// In its exact form, by the error function.
    pub fn gelu(&mut self, rows: &mut [f32], width: usize) {
        let isa = self.isa;
        self.each_row(rows, width, |row| vectorized!(isa, |simd| gelu(simd, row)));
    }

    /// Each row of `qkv` has a token's queries, keys and values. Only each sequence's first `queries` tokens get a result.
    pub fn attend(&mut self, qkv: &[f32], sequences: &[Range<usize>], heads: usize, queries: usize, out: &mut [f32]) {
        let hidden = out.len() / sequences.last().map_or(1, |last| last.end);
        let head_dim = hidden / heads;
        let out = Disjoint::new(out);
        self.pool.run_with(&mut self.heads, sequences.len() * heads, |task, head| {
            let rows = sequences[task / heads].clone();
            let column = task % heads * head_dim;
            let part = |row: usize, which: usize| &qkv[(3 * row + which) * hidden + column..][..head_dim];
            head.pack(rows.clone().map(|row| [part(row, 1), part(row, 2)]), head_dim);
            let end = rows.start + queries.min(rows.len());
            for first in (rows.start..end).step_by(QUERIES) {
                let queries = std::array::from_fn(|index| part((first + index).min(end - 1), 0));
                // SAFETY: each head of each sequence belongs to one task.
                let out = (first..end).take(QUERIES).map(|row| unsafe { out.part(row * hidden + column, head_dim) });
                let mut out: Vec<_> = out.collect();
                vectorized!(self.isa, |simd| head.attend(simd, queries, &mut out));
            }
        });
    }

    fn each_row(&mut self, rows: &mut [f32], width: usize, operation: impl Fn(&mut [f32]) + Sync) {
        let values = rows.len();
        let task_values = TASK_ROWS * width;
        let rows = Disjoint::new(rows);
        self.pool.run(values.div_ceil(task_values), |task| {
            let start = task * task_values;
            // SAFETY: each row belongs to one task.
            unsafe { rows.part(start, task_values.min(values - start)) }.chunks_mut(width).for_each(&operation);
        });
    }
}

impl Head {
    fn pack<'a>(&mut self, tokens: impl ExactSizeIterator<Item = [&'a [f32]; 2]>, head_dim: usize) {
        let padded = tokens.len().next_multiple_of(COLUMNS);
        self.keys.resize(head_dim * padded, 0.0);
        self.scores.resize(QUERIES * padded, 0.0);
        self.values.clear();
        for (token, [key, value]) in tokens.enumerate() {
            self.keys[token..].iter_mut().step_by(padded).zip(key).for_each(|(to, from)| *to = *from);
            self.values.extend(value);
        }
    }

    #[inline(always)]
    fn attend<S: Simd>(&mut self, simd: S, queries: [&[f32]; QUERIES], out: &mut [&mut [f32]]) {
        let head_dim = queries[0].len();
        let tokens = self.values.len() / head_dim;
        let padded = self.scores.len() / QUERIES;
        for column in (0..padded).step_by(2 * S::LANES) {
            for (query, [low, high]) in product(simd, queries, &self.keys, padded, column).into_iter().enumerate() {
                simd.store(low, &mut self.scores[query * padded + column..]);
                simd.store(high, &mut self.scores[query * padded + column + S::LANES..]);
            }
        }
        let mut totals = [0.0; QUERIES];
        for (scores, total) in self.scores.chunks_exact_mut(padded).zip(&mut totals) {
            scores[tokens..].fill(f32::NEG_INFINITY);
            *total = exponentiate(simd, scores, LOG2_E / (head_dim as f32).sqrt());
        }
        let weights = std::array::from_fn(|query| &self.scores[query * padded..][..tokens]);
        for column in (0..head_dim).step_by(2 * S::LANES) {
            let sums = product(simd, weights, &self.values, head_dim, column);
            for ((out, [low, high]), total) in out.iter_mut().zip(sums).zip(totals) {
                simd.store(simd.div(low, simd.splat(total)), &mut out[column..]);
                simd.store(simd.div(high, simd.splat(total)), &mut out[column + S::LANES..]);
            }
        }
    }
}

/// Two vectors of each row of `a × b`, from `column` on.
#[inline(always)]
fn product<S: Simd>(simd: S, a: [&[f32]; QUERIES], b: &[f32], b_width: usize, column: usize) -> [[S::F; 2]; QUERIES] {
    let mut sums = [[simd.splat(0.0); 2]; QUERIES];
    let [a0, a1, a2, a3] = a;
    for ((((a0, a1), a2), a3), b) in a0.iter().zip(a1).zip(a2).zip(a3).zip(b.chunks_exact(b_width)) {
        let b = [simd.load(&b[column..]), simd.load(&b[column + S::LANES..])];
        for (sums, &a) in sums.iter_mut().zip([a0, a1, a2, a3]) {
            *sums = [simd.fma(simd.splat(a), b[0], sums[0]), simd.fma(simd.splat(a), b[1], sums[1])];
        }
    }
    sums
}

/// Replaces each score by 2 to the power of `scale` times its distance from the largest. Returns their sum.
#[inline(always)]
fn exponentiate<S: Simd>(simd: S, scores: &mut [f32], scale: f32) -> f32 {
    let mut largest = simd.splat(f32::NEG_INFINITY);
    for scores in scores.chunks_exact(S::LANES) {
        largest = simd.max(largest, simd.load(scores));
    }
    let largest = simd.splat(simd.max_lane(largest));
    let mut total = simd.splat(0.0);
    for scores in scores.chunks_exact_mut(S::LANES) {
        let weight = simd.exp2(simd.mul(simd.sub(simd.load(scores), largest), simd.splat(scale)));
        simd.store(weight, scores);
        total = simd.add(total, weight);
    }
    simd.sum_lanes(total)
}

#[inline(always)]
fn normalize<S: Simd>(simd: S, row: &mut [f32], weights: &[f32], biases: &[f32], epsilon: f32) {
    let mut sum = simd.splat(0.0);
    for values in row.chunks_exact(S::LANES) {
        sum = simd.add(sum, simd.load(values));
    }
    let mean = simd.splat(simd.sum_lanes(sum) / row.len() as f32);
    let mut squares = simd.splat(0.0);
    for values in row.chunks_exact(S::LANES) {
        let centred = simd.sub(simd.load(values), mean);
        squares = simd.fma(centred, centred, squares);
    }
    let scale = simd.splat((simd.sum_lanes(squares) / row.len() as f32 + epsilon).sqrt().recip());
    for at in (0..row.len()).step_by(S::LANES) {
        let normal = simd.mul(simd.sub(simd.load(&row[at..]), mean), scale);
        simd.store(simd.fma(normal, simd.load(&weights[at..]), simd.load(&biases[at..])), &mut row[at..]);
    }
}

/// max(x, 0) − |x| × erfc(|x| / √2) / 2, with erfc by Abramowitz and Stegun's 7.1.26, which is within 1.5e-7.
#[inline(always)]
fn gelu<S: Simd>(simd: S, row: &mut [f32]) {
    const P: f32 = 0.327_591_1;
    const HIGHEST_FIRST: [f32; 5] = [1.061_405_4, -1.453_152, 1.421_413_7, -0.284_496_74, 0.254_829_6];
    for values in row.chunks_exact_mut(S::LANES) {
        let x = simd.load(values);
        let size = simd.abs(x);
        let t = simd.div(simd.splat(1.0), simd.fma(size, simd.splat(P * FRAC_1_SQRT_2), simd.splat(1.0)));
        let mut series = simd.splat(0.0);
        for coefficient in HIGHEST_FIRST {
            series = simd.mul(simd.add(series, simd.splat(coefficient)), t);
        }
        // The floor keeps the product from being denormal, which is slow.
        let exponent = simd.max(simd.splat(-60.0), simd.mul(simd.mul(x, x), simd.splat(-0.5 * LOG2_E)));
        let erfc = simd.mul(series, simd.exp2(exponent));
        simd.store(simd.fma(simd.mul(size, erfc), simd.splat(-0.5), simd.max(simd.splat(0.0), x)), values);
    }
}

#[cfg(test)]
mod tests {
    use mkml_model::random::floats;

    use super::*;

    fn on_each_isa() -> impl Iterator<Item = Bidirectional> {
        Isa::available().map(|isa| Bidirectional::new(isa, 2, 1, 64).unwrap())
    }

    fn assert_close(actual: &[f32], expected: impl IntoIterator<Item = f32>) {
        for (index, (actual, expected)) in actual.iter().zip(expected).enumerate() {
            assert!((actual - expected).abs() < 1e-5, "{actual} at {index}, for {expected}");
        }
    }

    #[test]
    fn attention_matches_its_definition_within_each_sequence() {
        let (hidden, head_dim, sequences) = (128, 64, [0..37, 37..38, 38..44]);
        let qkv = floats(&mut fastrand::Rng::with_seed(1), 44 * 3 * hidden, 1.0);
        let expected = |index: usize| {
            let (row, column) = (index / hidden, index % hidden);
            let head =
                |row: usize, which: usize| &qkv[(3 * row + which) * hidden + column - column % head_dim..][..head_dim];
            let keys = sequences.iter().find(|rows| rows.contains(&row)).unwrap().clone();
            let weight = |key| (head(row, 0).iter().zip(head(key, 1)).map(|(q, k)| q * k).sum::<f32>() / 8.0).exp();
            keys.clone().map(|key| weight(key) * head(key, 2)[column % head_dim]).sum::<f32>()
                / keys.map(weight).sum::<f32>()
        };
        for mut kernels in on_each_isa() {
            let mut out = vec![0.0; 44 * hidden];
            kernels.attend(&qkv, &sequences, 2, usize::MAX, &mut out);
            assert_close(&out, (0..).map(expected));
        }
    }

    #[test]
    fn gelu_and_the_norm_match_their_definitions() {
        for mut kernels in on_each_isa() {
            // x times the normal distribution's tabulated values.
            let mut values = [-30.0, -2.0, -0.5, 0.0, 0.5, 1.0, 3.0, 30.0].repeat(8);
            kernels.gelu(&mut values, 64);
            assert_close(&values, [0.0, -0.045_500_3, -0.154_268_8, 0.0, 0.345_731_2, 0.841_344_7, 2.995_950_3, 30.0]);

            let mut values = [3.0, 7.0].repeat(32 * 20);
            kernels.layer_norm(&mut values, &[10.0; 64], &[1.0; 64], 12.0);
            assert_close(&values, [-4.0, 6.0].into_iter().cycle());
        }
    }
}
