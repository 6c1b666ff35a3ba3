//! GEMMs: int8 activations times 4- or 8-bit weights, summed exactly in i32.
//!
//! A task takes a panel of tile pairs, which stays in L2 while each group of tokens passes over it.

mod activations;
mod amx;
mod byte;
pub(crate) mod kernel;
mod low_rank;
mod nibble;
mod tokens;
mod vnni;
mod weights;

use std::ops::Range;

use mkml_flywheel::layout::{BIAS, TILE_ROWS};
use mkml_model::{Epilogue, Result};

use self::activations::Activations;
use self::kernel::Kernel;
use self::low_rank::Addends;
pub(crate) use self::low_rank::{AdapterSite, Adapters, Expansion};
use self::tokens::{Sums, Tokens};
pub use self::weights::CpuMatrix;
use self::weights::{PAIR_ROWS, Pair};
use crate::memory::{Disjoint, Pages};
use crate::pool::Pool;
use crate::simd::{Isa, Simd, vectorized};

pub(crate) struct Gemm {
    isa: Isa,
    kernel: Kernel,
    activations: Activations,
    /// For each thread, a panel of expanded weights, and the same for a few strips.
    panels: Vec<(Pages<u8>, Box<amx::Ring>)>,
}

impl Gemm {
    pub fn new(isa: Isa, kernel: Kernel, threads: usize, max_tokens: usize, max_columns: usize) -> Result<Self> {
        let panel_bytes = kernel.panel_bytes().max(PAIR_ROWS * max_columns);
        let panels = (0..threads).map(|_| Ok((Pages::zeroed(panel_bytes)?, Box::default())));
        let activations = Activations::new(kernel, threads, max_tokens, max_columns)?;
        Ok(Self { isa, kernel, activations, panels: panels.collect::<Result<_>>()? })
    }

    /// Prepares the input of the next GEMM. With an `epsilon`, it is RMS-normalized.
    pub fn quantize(&mut self, pool: &mut Pool, input: &[f32], weights: &CpuMatrix, epsilon: Option<f32>) {
        self.activations.quantize(self.isa, pool, input, weights, epsilon);
    }

    pub fn multiply(
        &mut self,
        pool: &mut Pool,
        weights: &CpuMatrix,
        expansion: Option<&Expansion>,
        epilogue: Epilogue,
        out: &mut [f32],
    ) {
        let pairs = weights.scales.len() / PAIR_ROWS;
        let panel_pairs = (self.kernel.panel_bytes() / (PAIR_ROWS * weights.gains.len())).max(1);
        let gemm = GemmTask {
            kernel: self.kernel.for_tokens(self.activations.tokens()),
            activations: &self.activations,
            weights,
            expansion,
            epilogue,
            out: Disjoint::new(out),
        };
        pool.run_ranges(&mut self.panels, pairs, panel_pairs, |pairs, (panel, ring)| {
            vectorized!(self.isa, |simd| gemm.panel(simd, pairs, panel, ring));
        });
    }
}

struct GemmTask<'a> {
    kernel: Kernel,
    activations: &'a Activations,
    weights: &'a CpuMatrix,
    expansion: Option<&'a Expansion<'a>>,
    epilogue: Epilogue,
    out: Disjoint<'a, f32>,
}

impl GemmTask<'_> {
    #[inline(always)]
    fn panel<S: Simd>(&self, simd: S, pairs: Range<usize>, scratch: &mut [u8], ring: &mut amx::Ring) {
        let pair_bytes = PAIR_ROWS * self.weights.gains.len();
        let expand = self.kernel.expands(self.activations.tokens());
        if expand {
            for (pair, to) in pairs.clone().zip(scratch.chunks_exact_mut(pair_bytes)) {
                vnni::expand(simd, self.weights.pair(pair), to);
            }
        }
        let mut sums = [Sums::default(); nibble::GROUP_TOKENS];
        let mut addends = [Addends::default(); nibble::GROUP_TOKENS];
        for group in 0..self.activations.groups() {
            let tokens = self.activations.group(group);
            let addends = &mut addends[..if self.expansion.is_some() { tokens.len() } else { 0 }];
            for (index, expanded) in pairs.clone().zip(scratch.chunks_exact(pair_bytes)) {
                let pair = match self.weights.pair(index) {
                    Pair::Nibbles(_) if expand => Pair::of_bytes(expanded),
                    stored => stored,
                };
                (0..tokens.len()).for_each(|token| self.out.prefetch(self.place(index, tokens.first + token)));
                match (self.kernel, pair) {
                    (Kernel::Amx(amx), _) => amx::multiply(simd, amx.tiles(), pair, &tokens, ring, &mut sums),
                    #[cfg(test)]
                    (Kernel::ModelOfAmx, _) => {
                        amx::multiply(simd, crate::simd::amx::ModelTiles::default(), pair, &tokens, ring, &mut sums)
                    }
                    (Kernel::Vnni, _) => vnni::multiply(simd, pair, &tokens, &mut sums[..tokens.len()]),
                    (Kernel::Pmadd, Pair::Nibbles(tiles)) => {
                        nibble::multiply(simd, tiles, &tokens, &mut sums[..tokens.len()])
                    }
                    (Kernel::Pmadd, Pair::Bytes(tiles)) => {
                        byte::multiply(simd, tiles, &tokens, &mut sums[..tokens.len()])
                    }
                }
                if let Some(expansion) = self.expansion {
                    expansion.expand(simd, index, tokens.first..tokens.first + tokens.len(), addends);
                }
                self.run_epilogue(simd, index, &tokens, &sums, addends);
            }
        }
    }

    /// Where a pair's results for a token go.
    #[inline(always)]
    fn place(&self, pair: usize, token: usize) -> Range<usize> {
        let width = if self.epilogue == Epilogue::Gate { TILE_ROWS } else { PAIR_ROWS };
        let start = (token * (self.weights.scales.len() / PAIR_ROWS) + pair) * width;
        start..start + width
    }

    /// Removes the weights' bias, applies both scales, adds the adapters' part, and puts the results where they belong.
    #[inline(always)]
    fn run_epilogue<S: Simd>(&self, simd: S, pair: usize, tokens: &Tokens, sums: &[Sums], addends: &[Addends]) {
        let row_scales = &self.weights.scales[pair * PAIR_ROWS..][..PAIR_ROWS];
        for (index, (sums, token)) in sums.iter().zip(tokens.summaries).enumerate() {
            let place = self.place(pair, tokens.first + index);
            // SAFETY: each pair belongs to one task, and these columns to the pair.
            let out = unsafe { self.out.part(place.start, place.len()) };
            for lane in (0..TILE_ROWS).step_by(S::LANES) {
                let mut products = [simd.splat(0.0); 2];
                for (tile, product) in products.iter_mut().enumerate() {
                    let sum = simd.add_i32(simd.load_int(&sums.0[tile][lane..]), simd.splat_i32(-BIAS * token.sum));
                    let scale = simd.mul(simd.load(&row_scales[tile * TILE_ROWS + lane..]), simd.splat(token.scale));
                    *product = simd.mul(simd.to_float(sum), scale);
                    if let Some(biases) = self
                        .weights
                        .biases
                        .get(pair * PAIR_ROWS + tile * TILE_ROWS + lane..)
                        .filter(|rest| !rest.is_empty())
                    {
                        *product = simd.add(*product, simd.load(biases));
                    }
                    if let Some(addends) = addends.get(index) {
                        *product = simd.add(*product, simd.load(&addends[tile][lane..]));
                    }
                }
                if self.epilogue == Epilogue::Gate {
                    let [gate, up] = products;
                    simd.store(simd.mul(times_sigmoid(simd, gate, gate), up), &mut out[lane..]);
                    continue;
                }
                for (tile, product) in products.into_iter().enumerate() {
                    let out = &mut out[tile * TILE_ROWS + lane..];
                    let result = match self.epilogue {
                        Epilogue::Add => simd.add(simd.load(out), product),
                        Epilogue::Gelu => {
                            let slope = simd.fma(
                                simd.mul(product, product),
                                simd.splat(Epilogue::GELU[1]),
                                simd.splat(Epilogue::GELU[0]),
                            );
                            times_sigmoid(simd, product, simd.mul(product, slope))
                        }
                        _ => product,
                    };
                    simd.store(result, out);
                }
            }
        }
    }
}

#[inline(always)]
fn times_sigmoid<S: Simd>(simd: S, value: S::F, of: S::F) -> S::F {
    simd.div(value, simd.add(simd.splat(1.0), simd.exp(simd.sub(simd.splat(0.0), of))))
}
