//! From a GEMM's integer sums to its output: both scales, the biases, the adapters' part and the activation.

use std::ops::Range;

use mkml_flywheel::layout::{BIAS, TILE_ROWS};
use mkml_model::Epilogue;

use super::low_rank::Addends;
use super::tokens::{Sums, Tokens};
use super::weights::{CpuMatrix, PAIR_ROWS};
use crate::memory::Disjoint;
use crate::simd::Simd;

pub(super) struct Output<'a> {
    pub weights: &'a CpuMatrix,
    pub epilogue: Epilogue,
    pub out: Disjoint<'a, f32>,
}

impl Output<'_> {
    /// Where a pair's results for a token go, if the pair gives `width` of them.
    #[inline(always)]
    pub fn place(&self, pair: usize, token: usize, width: usize) -> Range<usize> {
        let start = (token * (self.weights.scales.len() / PAIR_ROWS) + pair) * width;
        start..start + width
    }

    #[inline(always)]
    pub fn prefetch(&self, pair: usize, tokens: &Tokens) {
        for token in tokens.first..tokens.first + tokens.len() {
            match self.epilogue {
                Epilogue::Gate => self.out.prefetch(self.place(pair, token, TILE_ROWS)),
                _ => self.out.prefetch(self.place(pair, token, PAIR_ROWS)),
            }
        }
    }

    /// `addends` is empty if there is nothing to add.
    #[inline(always)]
    pub fn write<S: Simd>(&self, simd: S, pair: usize, tokens: &Tokens, sums: &[Sums], addends: &[Addends]) {
        // With a constant in each arm, the loop over the tokens has no branch on it.
        match self.epilogue {
            Epilogue::Gate => self.write_as(simd, Epilogue::Gate, pair, tokens, sums, addends),
            Epilogue::Add => self.write_as(simd, Epilogue::Add, pair, tokens, sums, addends),
            other => self.write_as(simd, other, pair, tokens, sums, addends),
        }
    }

    #[inline(always)]
    fn write_as<S: Simd>(
        &self,
        simd: S,
        epilogue: Epilogue,
        pair: usize,
        tokens: &Tokens,
        sums: &[Sums],
        addends: &[Addends],
    ) {
        let width = if epilogue == Epilogue::Gate { TILE_ROWS } else { PAIR_ROWS };
        let scales = &self.weights.scales.as_chunks::<PAIR_ROWS>().0[pair];
        // Adding -0 changes no value's bits, not even a zero's.
        let biases = self.weights.biases.as_chunks().0.get(pair).unwrap_or(&[-0.0; PAIR_ROWS]);
        for (index, (sums, token)) in sums.iter().zip(tokens.summaries).enumerate() {
            // SAFETY: each pair belongs to one task, and these columns to the pair.
            let out = unsafe { self.out.part(self.place(pair, tokens.first + index, width).start, width) };
            for lane in (0..TILE_ROWS).step_by(S::LANES) {
                let mut products = [simd.splat(0.0); 2];
                for (tile, product) in products.iter_mut().enumerate() {
                    let row = tile * TILE_ROWS + lane;
                    let sum = simd.add_i32(simd.load_int(&sums.0[tile][lane..]), simd.splat_i32(-BIAS * token.sum));
                    let scale = simd.mul(simd.load(&scales[row..]), simd.splat(token.scale));
                    *product = simd.add(simd.mul(simd.to_float(sum), scale), simd.load(&biases[row..]));
                    if let Some(addends) = addends.get(index) {
                        *product = simd.add(*product, simd.load(&addends.0[tile][lane..]));
                    }
                }
                if epilogue == Epilogue::Gate {
                    let [gate, up] = products;
                    simd.store(simd.mul(times_sigmoid(simd, gate, gate), up), &mut out[lane..]);
                    continue;
                }
                for (tile, product) in products.into_iter().enumerate() {
                    let out = &mut out[tile * TILE_ROWS + lane..];
                    let result = match epilogue {
                        Epilogue::Add => simd.add(simd.load(out), product),
                        Epilogue::Gelu => gelu(simd, product),
                        _ => product,
                    };
                    simd.store(result, out);
                }
            }
        }
    }
}

#[inline(always)]
fn gelu<S: Simd>(simd: S, value: S::F) -> S::F {
    let slope = simd.fma(simd.mul(value, value), simd.splat(Epilogue::GELU[1]), simd.splat(Epilogue::GELU[0]));
    times_sigmoid(simd, value, simd.mul(value, slope))
}

#[inline(always)]
fn times_sigmoid<S: Simd>(simd: S, value: S::F, of: S::F) -> S::F {
    simd.div(value, simd.add(simd.splat(1.0), simd.exp(simd.sub(simd.splat(0.0), of))))
}
