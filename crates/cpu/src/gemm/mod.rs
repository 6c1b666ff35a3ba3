//! GEMMs: int8 activations times 4- or 8-bit weights, summed exactly in i32.
//!
//! A task takes a panel of tile pairs, which stays in L2 while each group of tokens passes over it.

mod activations;
mod amx;
mod byte;
mod epilogue;
pub(crate) mod kernel;
pub(crate) mod low_rank;
mod nibble;
mod stream;
mod tokens;
mod vnni;
mod weights;

use std::ops::Range;

use mkml_flywheel::Matrix;
use mkml_model::{Epilogue, Result};

use self::activations::Activations;
use self::epilogue::Output;
use self::kernel::Kernel;
pub(crate) use self::low_rank::{AdapterSite, Adapters};
use self::low_rank::{Addends, Expansion};
use self::stream::NextPanel;
use self::tokens::Sums;
pub use self::weights::CpuMatrix;
use self::weights::{PAIR_ROWS, Pair};
use crate::arena::Arena;
use crate::memory::{Disjoint, Pages};
use crate::pool::Pool;
use crate::simd::{Isa, Simd, vectorized};

/// What joins a GEMM's products before their epilogue.
#[derive(Clone, Copy)]
pub(crate) enum Addend<'a> {
    Adapters(&'a Expansion<'a>),
    /// An earlier pass's, as [`Epilogue::Store`] left them.
    Products(&'a [f32]),
}

pub(crate) struct Gemm {
    isa: Isa,
    kernel: Kernel,
    arena: Arena,
    activations: Activations,
    /// For each thread, a panel of expanded weights, and the same for a few strips.
    panels: Vec<(Pages<u8>, Box<amx::Ring>)>,
}

impl Gemm {
    pub fn new(isa: Isa, kernel: Kernel, threads: usize, max_tokens: usize, max_columns: usize) -> Result<Self> {
        let panel_bytes = kernel.panel_bytes().max(PAIR_ROWS * max_columns);
        let panels = (0..threads).map(|_| Ok((Pages::zeroed(panel_bytes)?, Box::default())));
        let activations = Activations::new(kernel, threads, max_tokens, max_columns)?;
        Ok(Self { isa, kernel, arena: Arena::default(), activations, panels: panels.collect::<Result<_>>()? })
    }

    pub fn load(&mut self, matrix: &Matrix) -> Result<CpuMatrix> {
        CpuMatrix::new(&mut self.arena, matrix)
    }

    /// Prepares the input of the next GEMM. With an `epsilon`, it is RMS-normalized.
    pub fn quantize(&mut self, pool: &mut Pool, input: &[f32], weights: &CpuMatrix, epsilon: Option<f32>) {
        self.activations.quantize(self.isa, pool, input, weights, epsilon);
    }

    pub fn multiply(
        &mut self,
        pool: &mut Pool,
        weights: &CpuMatrix,
        addend: Option<Addend>,
        epilogue: Epilogue,
        out: &mut [f32],
    ) {
        let pairs = weights.scales.len() / PAIR_ROWS;
        let rows_in_l2 = self.kernel.panel_bytes() / weights.gains.len();
        // A panel saves reading the tokens again for each pair. While they fit in L2, a pair that fits in L1 saves more.
        let is_by_pairs = self.activations.groups() > 1 && self.activations.tokens() <= rows_in_l2;
        let panel_pairs = if is_by_pairs { 1 } else { (rows_in_l2 / PAIR_ROWS).max(1) };
        let gemm = GemmTask {
            kernel: self.kernel.for_tokens(self.activations.tokens()),
            activations: &self.activations,
            weights,
            addend,
            output: Output { weights, epilogue, out: Disjoint::new(out) },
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
    addend: Option<Addend<'a>>,
    output: Output<'a>,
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
            let addends = &mut addends[..if self.addend.is_some() { tokens.len() } else { 0 }];
            for (index, expanded) in pairs.clone().zip(scratch.chunks_exact(pair_bytes)) {
                let stored = self.weights.pair(index);
                let pair = if expand && matches!(stored, Pair::Nibbles(_)) { Pair::of_bytes(expanded) } else { stored };
                let next = NextPanel::new(stored, pair, pairs.len(), group, self.activations.groups());
                self.output.prefetch(index, &tokens);
                match (self.kernel, pair) {
                    (Kernel::Amx(amx), _) => amx::multiply(simd, amx.tiles(), pair, &tokens, next, ring, &mut sums),
                    (Kernel::Vnni, _) => vnni::multiply(simd, pair, &tokens, next, &mut sums[..tokens.len()]),
                    (Kernel::Pmadd, Pair::Nibbles(tiles)) => {
                        nibble::multiply(simd, tiles, &tokens, &mut sums[..tokens.len()])
                    }
                    (Kernel::Pmadd, Pair::Bytes(tiles)) => {
                        byte::multiply(simd, tiles, &tokens, &mut sums[..tokens.len()])
                    }
                }
                let range = tokens.first..tokens.first + tokens.len();
                match self.addend {
                    Some(Addend::Adapters(expansion)) => expansion.expand(simd, index, range, addends),
                    Some(Addend::Products(products)) => {
                        for (addends, token) in addends.iter_mut().zip(range) {
                            addends
                                .0
                                .as_flattened_mut()
                                .copy_from_slice(&products[self.output.place(index, token, PAIR_ROWS)]);
                        }
                    }
                    None => {}
                }
                self.output.write(simd, index, &tokens, &sums, addends);
            }
        }
    }
}
