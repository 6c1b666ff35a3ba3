//! GPTQ's error feedback: how a rounding error in one column is made up for in the next ones.
//!
//! A span's Hessian is factored as (I + U) D (I + U)ᵀ, with U strictly upper triangular. Column j then aims at
//! its weight plus Σ errorᵢ Uᵢⱼ, and the output's squared error is Σ Dⱼ (what column j misses its aim by)².

use std::array;

use mkml_flywheel::layout::TILE_ROWS;
use mkml_model::encode::{DAMPING, FEEDBACK_COLUMNS};
use rayon::prelude::*;

use super::grid::lanes;

/// The Hessian is symmetric, so it is computed in bands that stop at the diagonal.
const BAND: usize = 128;
/// `gemm` cuts a longer sum by the size of the processor's cache, and its rounding would then differ among processors.
const SUM_TOKENS: usize = 512;
/// Factoring takes this many rows at once, since one at a time is bound by loads and stores.
const SWEEP_ROWS: usize = 6;

pub(crate) struct Feedback {
    stride: usize,
    /// Row j holds column j of U, then Dⱼ on the diagonal.
    factors: Vec<f32>,
}

impl Feedback {
    /// `inputs` has a row of `columns` for each token.
    pub fn of_spans(inputs: &[f32], columns: usize) -> Vec<Self> {
        let of_span = |first: usize| {
            let size = FEEDBACK_COLUMNS.min(columns - first);
            // At a power of two, the rows' starts would share a few of the cache's sets.
            let stride = size + TILE_ROWS;
            let mut factors = vec![0.0; size * stride];
            // The longest bands go first, so that the threads finish together.
            factors.par_chunks_mut(BAND * stride).enumerate().rev().with_max_len(1).for_each(|(band, out)| {
                let start = band * BAND;
                let rows = out.len() / stride;
                for inputs in inputs.chunks(SUM_TOKENS * columns) {
                    let left = View(&inputs[first + start..], [1, columns]);
                    let right = View(&inputs[first..], [columns, 1]);
                    add_product(out, [stride, 1], [rows, start + rows, inputs.len() / columns], left, right);
                }
            });
            vectorized(
                #[inline(always)]
                || factor(&mut factors, stride),
            );
            Self { stride, factors }
        };
        (0..columns).into_par_iter().step_by(FEEDBACK_COLUMNS).with_max_len(1).map(of_span).collect()
    }

    /// What column `to` takes of each earlier column's error.
    #[inline(always)]
    pub fn shares(&self, to: usize) -> &[f32] {
        &self.factors[to * self.stride..][..to]
    }

    /// U from column `first` on.
    pub fn shares_from(&self, first: usize) -> View<'_> {
        View(&self.factors[first * self.stride..], [1, self.stride])
    }

    #[inline(always)]
    pub fn importance(&self, column: usize) -> f32 {
        self.factors[column * (self.stride + 1)]
    }
}

/// Factors a lower triangle in place, from its last row up.
#[inline(always)]
fn factor(matrix: &mut [f32], stride: usize) {
    let size = matrix.len() / stride;
    let mean = matrix.iter().step_by(stride + 1).sum::<f32>() / size as f32;
    // A span that calibration left silent gets the identity, and so no feedback.
    let damping = if mean.is_normal() { DAMPING * mean } else { 1.0 };
    for row in (0..size).rev() {
        let (own, done) = matrix[row * stride..].split_at_mut(stride);
        own[row] += damping;
        let (sweeps, rest) = done.split_at(done.len() - done.len() % (SWEEP_ROWS * stride));
        for (first, later) in (row + 1..).step_by(SWEEP_ROWS).zip(sweeps.chunks_exact(SWEEP_ROWS * stride)) {
            eliminate::<SWEEP_ROWS>(own, row, later, first);
        }
        for (index, later) in (size - rest.len() / stride..).zip(rest.chunks_exact(stride)) {
            eliminate::<1>(own, row, later, index);
        }
        let inverse = own[row].recip();
        own[..row].iter_mut().for_each(|share| *share *= inverse);
    }
}

/// Takes `N` factored rows, from row `first` on, out of an earlier one. Nothing reads what this leaves past its diagonal.
#[inline(always)]
fn eliminate<const N: usize>(own: &mut [f32], row: usize, later: &[f32], first: usize) {
    let later: [&[f32]; N] = array::from_fn(|n| &later[n * own.len()..][..own.len()]);
    let weights: [f32; N] = array::from_fn(|n| -later[n][row] * later[n][first + n]);
    let last = row / TILE_ROWS;
    let later = later.map(|values| &values.as_chunks::<TILE_ROWS>().0[..=last]);
    for (index, own) in own.as_chunks_mut().0[..=last].iter_mut().enumerate() {
        let mut sums = *own;
        for (later, weight) in later.iter().zip(weights) {
            sums = lanes(|lane| later[index][lane].mul_add(weight, sums[lane]));
        }
        *own = sums;
    }
}

/// A matrix, with the strides of its rows and columns.
#[derive(Clone, Copy)]
pub(crate) struct View<'a>(pub &'a [f32], pub [usize; 2]);

/// Adds `left × right` to `out`, on this thread. The sizes are the rows, columns and depth.
pub(crate) fn add_product(out: &mut [f32], strides: [usize; 2], [m, n, k]: [usize; 3], left: View, right: View) {
    if k == 0 {
        return;
    }
    let operands = [(out.len(), strides, [m, n]), (left.0.len(), left.1, [m, k]), (right.0.len(), right.1, [k, n])];
    let [o, l, r] = operands.map(|(len, strides, sizes)| {
        assert!((sizes[0] - 1) * strides[0] + (sizes[1] - 1) * strides[1] < len);
        strides.map(|stride| stride as isize)
    });
    let (out, left, right, alone) = (out.as_mut_ptr(), left.0.as_ptr(), right.0.as_ptr(), gemm::Parallelism::None);
    // SAFETY: each operand's last element is within its slice, and `out` is borrowed mutably.
    unsafe {
        gemm::gemm(
            m, n, k, out, o[1], o[0], true, left, l[1], l[0], right, r[1], r[0], 1.0, 1.0, false, false, false, alone,
        )
    }
}

/// Runs `work` with the processor's vector instructions. What it calls must be inlined to gain by them.
#[inline(always)]
pub(super) fn vectorized<R>(work: impl FnOnce() -> R) -> R {
    pulp::Arch::new().dispatch(work)
}
