//! The adapters' part of a product, in f32: A shrinks the tokens before the GEMM, and B expands them in its epilogue.

use std::ops::Range;

use mkml_flywheel::layout::TILE_ROWS;
use mkml_flywheel::{Role, Shape};
use mkml_model::{Adapter, AdapterRun, Factors, HostSlots, Pairs, Result};

use crate::memory::{Disjoint, Pages, prefetch};
use crate::pool::Pool;
use crate::simd::{Isa, Simd, vectorized};

/// As many as there are registers for, and as a request has candidates.
const PIECE_TOKENS: usize = 8;
const PREFETCH_BYTES: usize = 1024;

/// What a token's adapter adds to each tile of a pair.
pub(super) type Addends = [[f32; TILE_ROWS]; 2];

#[derive(Default)]
pub(crate) struct Adapters {
    pub slots: HostSlots,
    /// `stride` values for each token. `None` until there are slots.
    shrunk: Option<Pages<f32>>,
    stride: usize,
    /// Each a piece of a run, and one of its bands.
    tasks: Vec<(AdapterRun, usize)>,
}

impl Adapters {
    pub fn new(slots: usize, max_rank: usize, max_tokens: usize) -> Result<Self> {
        let stride = Adapter::most_shrunk(max_rank);
        let shrunk = Some(Pages::zeroed(max_tokens * stride)?);
        Ok(Self { slots: HostSlots::new(slots), shrunk, stride, tasks: Vec::new() })
    }

    /// `None` if no row's adapter changes this matrix.
    pub fn shrink<'a>(
        &'a mut self,
        isa: Isa,
        pool: &mut Pool,
        site: AdapterSite<'a>,
        input: &[f32],
    ) -> Option<Expansion<'a>> {
        let Self { slots, stride, tasks, .. } = self;
        let stride = *stride;
        tasks.clear();
        for run in slots.runs() {
            let bands = site.factors(slots, run).bands();
            tasks.extend(run.pieces(PIECE_TOKENS).flat_map(|piece| (0..bands).map(move |band| (piece, band))));
        }
        let shrunk = self.shrunk.as_mut().filter(|_| !tasks.is_empty())?;
        let columns = site.shape.columns(site.role);
        let out = Disjoint::new(shrunk);
        pool.run(tasks.len(), |task| {
            let (piece, band) = &tasks[task];
            let tile = site.factors(slots, piece).a(*band);
            let tokens = piece.rows.range();
            let input = &input[tokens.start * columns..tokens.end * columns];
            vectorized!(isa, |simd| {
                let mut sums = [[0.0; TILE_ROWS]; PIECE_TOKENS];
                multiply(simd, tile, input, columns, &mut sums[..tokens.len()]);
                for ((token, sums), input) in tokens.zip(sums).zip(input.chunks_exact(columns)) {
                    let norm = if site.role.is_normed() { rms(simd, input, site.shape.norm_epsilon) } else { 1.0 };
                    // SAFETY: each band of each token belongs to one task.
                    let out = unsafe { out.part(token * stride + band * TILE_ROWS, TILE_ROWS) };
                    out.copy_from_slice(&sums.map(|sum| sum / norm));
                }
            });
        });
        Some(Expansion { slots, site, shrunk, stride })
    }
}

/// One of the base's matrices.
#[derive(Clone, Copy)]
pub(crate) struct AdapterSite<'a> {
    pub shape: &'a Shape,
    pub layer: usize,
    pub role: Role,
}

impl<'a> AdapterSite<'a> {
    #[inline(always)]
    fn factors(&self, slots: &'a HostSlots, run: &AdapterRun) -> Factors<'a> {
        slots.adapter(run).factors(self.shape, self.layer, self.role)
    }
}

/// The shrunk tokens, for a GEMM to expand.
pub(crate) struct Expansion<'a> {
    slots: &'a HostSlots,
    site: AdapterSite<'a>,
    shrunk: &'a [f32],
    stride: usize,
}

impl Expansion<'_> {
    /// Fills `out` for these tokens and a pair of tiles.
    #[inline(always)]
    pub(super) fn expand<S: Simd>(&self, simd: S, pair: usize, tokens: Range<usize>, out: &mut [Addends]) {
        // Adding this changes no value's bits, not even a zero's.
        out.fill([[-0.0; TILE_ROWS]; 2]);
        let runs = self.slots.runs();
        let first = runs.partition_point(|run| run.rows.end as usize <= tokens.start);
        for run in runs[first..].iter().take_while(|run| (run.rows.start as usize) < tokens.end) {
            let factors = self.site.factors(self.slots, run);
            let end = tokens.end.min(run.rows.end as usize);
            for half in 0..2 {
                let (tile, values) = factors.b(2 * pair + half);
                if tile.is_empty() {
                    continue;
                }
                for start in (tokens.start.max(run.rows.start as usize)..end).step_by(PIECE_TOKENS) {
                    let mut sums = [[0.0; TILE_ROWS]; PIECE_TOKENS];
                    let sums = &mut sums[..PIECE_TOKENS.min(end - start)];
                    multiply(simd, tile, &self.shrunk[start * self.stride + values.start..], self.stride, sums);
                    out[start - tokens.start..].iter_mut().zip(sums).for_each(|(out, sums)| out[half] = *sums);
                }
            }
        }
    }
}

#[inline(always)]
fn rms<S: Simd>(simd: S, values: &[f32], epsilon: f32) -> f32 {
    // Several sums, so that no addition waits for the one before.
    let mut squares = [simd.splat(0.0); 4];
    for values in values.chunks_exact(squares.len() * S::LANES) {
        for (index, sum) in squares.iter_mut().enumerate() {
            let value = simd.load(&values[index * S::LANES..]);
            *sum = simd.fma(value, value, *sum);
        }
    }
    let [a, b, c, d] = squares;
    (simd.sum_lanes(simd.add(simd.add(a, b), simd.add(c, d))) / values.len() as f32 + epsilon).sqrt()
}

/// A tile times up to eight tokens, which start `stride` values apart. Each sum is in the order of the columns, whatever
/// the number of tokens.
#[inline(always)]
fn multiply<S: Simd>(simd: S, tile: &[Pairs], tokens: &[f32], stride: usize, out: &mut [[f32; TILE_ROWS]]) {
    macro_rules! with_token_count {
        ($($count:literal)*) => {
            match out.len() {
                $($count => simd.enter(#[inline(always)] || multiply_exactly::<S, $count>(simd, tile, tokens, stride, out)),)*
                _ => unreachable!("a piece has 1 to {PIECE_TOKENS} tokens"),
            }
        };
    }
    with_token_count!(1 2 3 4 5 6 7 8)
}

#[inline(always)]
fn multiply_exactly<S: Simd, const TOKENS: usize>(
    simd: S,
    tile: &[Pairs],
    tokens: &[f32],
    stride: usize,
    out: &mut [[f32; TILE_ROWS]],
) {
    let tokens: [&[[f32; 2]]; TOKENS] =
        std::array::from_fn(|token| &tokens[token * stride..].as_chunks().0[..tile.len()]);
    for row in (0..TILE_ROWS).step_by(S::LANES) {
        let mut sums = [simd.splat(0.0); TOKENS];
        for (index, pairs) in tile.iter().enumerate() {
            prefetch(pairs, PREFETCH_BYTES);
            // A bf16 is the upper half of an f32.
            let both = simd.load_int(&pairs[row..]);
            let even = simd.float_bits(simd.shift_left_i32(both, 16));
            let odd = simd.float_bits(simd.and(both, simd.splat_i32(!0xffff)));
            for (sum, token) in sums.iter_mut().zip(tokens) {
                let [first, second] = token[index];
                *sum = simd.fma(odd, simd.splat(second), simd.fma(even, simd.splat(first), *sum));
            }
        }
        for (sum, out) in sums.into_iter().zip(&mut *out) {
            simd.store(sum, &mut out[row..]);
        }
    }
}
