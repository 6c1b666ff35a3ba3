//! The adapters' part of a product, in f32: A shrinks the tokens before the GEMM, and B expands them in its epilogue.

use std::array;
use std::ops::Range;

use mkml_flywheel::layout::TILE_ROWS;
use mkml_flywheel::{Role, Shape};
use mkml_model::{Adapter, AdapterRun, Factors, HostSlots, Pairs, Result};

use crate::memory::{Disjoint, Pages, prefetch};
use crate::pool::Pool;
use crate::simd::{Isa, Simd, vectorized};

/// The most tokens that one pass over a tile serves. Their sums fit in AVX2's registers.
const PIECE_TOKENS: usize = 12;
const PREFETCH_BYTES: usize = 1024;

/// A tile's worth of one token's values.
type Band = [f32; TILE_ROWS];

/// What a token's adapter adds to each tile of a pair.
#[derive(Clone, Copy, Default)]
#[repr(C, align(64))]
pub(super) struct Addends(pub [Band; 2]);

macro_rules! with_token_count {
    ($simd:ident, $count:expr, $kernel:ident $arguments:tt) => {
        with_token_count!($simd, $count, $kernel $arguments, 1 2 3 4 5 6 7 8 9 10 11 12)
    };
    ($simd:ident, $count:expr, $kernel:ident $arguments:tt, $($n:literal)*) => {
        match $count {
            $($n => $simd.enter(#[inline(always)] || $kernel::<_, $n> $arguments),)*
            _ => unreachable!("a piece has 1 to {PIECE_TOKENS} tokens"),
        }
    };
}

#[derive(Default)]
pub(crate) struct Adapters {
    pub slots: HostSlots,
    /// By band and then by token, so that a kernel finds its tokens at fixed distances. `None` until there are slots.
    shrunk: Option<Pages<Band>>,
    max_tokens: usize,
    /// Each a piece of a run, and one of its bands.
    tasks: Vec<(AdapterRun, usize)>,
}

impl Adapters {
    pub fn new(slots: usize, max_rank: usize, max_tokens: usize) -> Result<Self> {
        let shrunk = Some(Pages::zeroed(Adapter::most_shrunk(max_rank) / TILE_ROWS * max_tokens)?);
        Ok(Self { slots: HostSlots::new(slots), shrunk, max_tokens, tasks: Vec::new() })
    }

    /// `None` if no row's adapter changes this matrix.
    pub fn shrink<'a>(
        &'a mut self,
        isa: Isa,
        pool: &mut Pool,
        site: AdapterSite<'a>,
        input: &[f32],
    ) -> Option<Expansion<'a>> {
        let Self { slots, tasks, max_tokens, .. } = self;
        let max_tokens = *max_tokens;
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
            // SAFETY: each band of each token belongs to one task.
            let out = unsafe { out.part(band * max_tokens + tokens.start, tokens.len()) };
            vectorized!(isa, |simd| {
                with_token_count!(simd, tokens.len(), shrink_piece(simd, tile, input, out));
                if site.role.is_normed() {
                    for (band, input) in out.iter_mut().zip(input.chunks_exact(columns)) {
                        normalize(simd, band, input, site.shape.norm_epsilon);
                    }
                }
            });
        });
        Some(Expansion { slots, site, shrunk, max_tokens })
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
    shrunk: &'a [Band],
    max_tokens: usize,
}

impl Expansion<'_> {
    /// Fills `out` for these tokens and a pair of tiles.
    #[inline(always)]
    pub(super) fn expand<S: Simd>(&self, simd: S, pair: usize, tokens: Range<usize>, out: &mut [Addends]) {
        let runs = self.slots.runs();
        let first = runs.partition_point(|run| run.rows.end as usize <= tokens.start);
        let mut filled = 0;
        for run in runs[first..].iter().take_while(|run| (run.rows.start as usize) < tokens.end) {
            let factors = self.site.factors(self.slots, run);
            let start = tokens.start.max(run.rows.start as usize) - tokens.start;
            let end = tokens.end.min(run.rows.end as usize) - tokens.start;
            clear(&mut out[filled..start], 0..2);
            filled = end;
            for half in 0..2 {
                let (tile, values) = factors.b(2 * pair + half);
                let bands = &self.shrunk[values.start / TILE_ROWS * self.max_tokens..];
                for (piece, out) in out[start..end].chunks_mut(PIECE_TOKENS).enumerate() {
                    if tile.is_empty() {
                        clear(out, half..half + 1);
                        continue;
                    }
                    let bands = &bands[tokens.start + start + piece * PIECE_TOKENS..];
                    with_token_count!(simd, out.len(), expand_piece(simd, tile, bands, self.max_tokens, half, out));
                }
            }
        }
        clear(&mut out[filled..], 0..2);
    }
}

/// Adding -0 changes no value's bits, not even a zero's. Inlined, this loop is compiled to slow scatters.
#[inline(never)]
fn clear(tokens: &mut [Addends], halves: Range<usize>) {
    tokens.iter_mut().for_each(|addends| addends.0[halves.clone()].fill([-0.0; TILE_ROWS]));
}

/// Divides a band by the root mean square of the token that it was shrunk from.
#[inline(always)]
fn normalize<S: Simd>(simd: S, band: &mut Band, values: &[f32], epsilon: f32) {
    // Several sums, so that no addition waits for the one before.
    let mut squares = [simd.splat(0.0); 4];
    for values in values.chunks_exact(squares.len() * S::LANES) {
        for (index, sum) in squares.iter_mut().enumerate() {
            let value = simd.load(&values[index * S::LANES..]);
            *sum = simd.fma(value, value, *sum);
        }
    }
    let [a, b, c, d] = squares;
    let rms = (simd.sum_lanes(simd.add(simd.add(a, b), simd.add(c, d))) / values.len() as f32 + epsilon).sqrt();
    for part in band.chunks_exact_mut(S::LANES) {
        simd.store(simd.div(simd.load(part), simd.splat(rms)), part);
    }
}

/// A tile of A times the tokens, which lie one after another.
#[inline(always)]
fn shrink_piece<S: Simd, const TOKENS: usize>(simd: S, tile: &[Pairs], tokens: &[f32], out: &mut [Band]) {
    let tile = tile.as_chunks().0;
    let tokens: [&[Band]; TOKENS] = array::from_fn(|token| &tokens.as_chunks().0[token * tile.len()..][..tile.len()]);
    for row in (0..TILE_ROWS).step_by(S::LANES) {
        let mut sums = [simd.splat(0.0); TOKENS];
        for (index, square) in tile.iter().enumerate() {
            accumulate(simd, &mut sums, square, row, array::from_fn(|token| &tokens[token][index]));
        }
        for (token, out) in out[..TOKENS].iter_mut().enumerate() {
            simd.store(sums[token], &mut out[row..]);
        }
    }
}

/// A tile of B times the shrunk tokens, whose bands lie `stride` apart.
#[inline(always)]
fn expand_piece<S: Simd, const TOKENS: usize>(
    simd: S,
    tile: &[Pairs],
    bands: &[Band],
    stride: usize,
    half: usize,
    out: &mut [Addends],
) {
    for row in (0..TILE_ROWS).step_by(S::LANES) {
        let mut sums = [simd.splat(0.0); TOKENS];
        for (index, square) in tile.as_chunks().0.iter().enumerate() {
            let bands = &bands[index * stride..][..TOKENS];
            accumulate(simd, &mut sums, square, row, array::from_fn(|token| &bands[token]));
        }
        for (token, out) in out[..TOKENS].iter_mut().enumerate() {
            simd.store(sums[token], &mut out.0[half][row..]);
        }
    }
}

/// Adds sixteen columns of a tile times a band of each token. Each sum is in the order of the columns, whatever the
/// number of tokens.
#[inline(always)]
fn accumulate<S: Simd, const TOKENS: usize>(
    simd: S,
    sums: &mut [S::F; TOKENS],
    square: &[Pairs; TILE_ROWS / 2],
    row: usize,
    bands: [&Band; TOKENS],
) {
    for (index, pairs) in square.iter().enumerate() {
        prefetch(pairs, PREFETCH_BYTES);
        // A bf16 is the upper half of an f32.
        let both = simd.load_int(&pairs[row..]);
        let even = simd.float_bits(simd.shift_left_i32(both, 16));
        let odd = simd.float_bits(simd.and(both, simd.splat_i32(!0xffff)));
        for (sum, band) in sums.iter_mut().zip(bands) {
            *sum = simd.fma(odd, simd.splat(band[2 * index + 1]), simd.fma(even, simd.splat(band[2 * index]), *sum));
        }
    }
}
