//! The adapters' part of a product: A shrinks the tokens before the GEMM, and B expands them in its epilogue.

mod bf16;
mod float;

use std::ops::Range;

use mkml_flywheel::layout::TILE_ROWS;
use mkml_flywheel::{Role, Shape};
use mkml_model::{Adapter, AdapterRun, Factors, HostSlots, Result};

use self::bf16::Bf16;
use super::Gemm;
use crate::memory::{Disjoint, Pages};
use crate::pool::Pool;
use crate::simd::amx::{self, Amx};
use crate::simd::{Isa, Level, Simd, vectorized};

/// The most tokens that one pass over a tile serves. Their sums fit in AVX2's registers.
const PIECE_TOKENS: usize = 12;
const PREFETCH_BYTES: usize = 1024;

/// A tile's worth of one token's values.
type Band = [f32; TILE_ROWS];

/// What a token's adapter adds to each tile of a pair.
#[derive(Clone, Copy, Default)]
#[repr(C, align(64))]
pub(super) struct Addends(pub [Band; 2]);

/// Runs `$body` with the count as a constant.
macro_rules! with_token_count {
    ($count:expr, |$name:ident| $body:expr) => {
        with_token_count!($count, |$name| $body, 1 2 3 4 5 6 7 8 9 10 11 12)
    };
    ($count:expr, |$name:ident| $body:expr, $($n:literal)*) => {
        match $count {
            $($n => {
                const $name: usize = $n;
                $body
            })*
            _ => unreachable!("a piece has 1 to {PIECE_TOKENS} tokens"),
        }
    };
}

/// The instructions that multiply the factors. Each kind rounds differently, so no timing may decide among them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Arithmetic {
    #[default]
    Float,
    /// `vdpbf16ps`, with the inputs of A and B rounded to bf16.
    Bf16(Bf16),
    /// `tdpbf16ps` for A. B is in f32, since at the usual ranks storing a tile would take as long as its product saves.
    Tiles(Bf16, Amx),
}

impl Arithmetic {
    pub fn of(isa: Isa) -> Self {
        match (Bf16::detect(), isa.amx.adapters, isa.level) {
            (Some(bf16), Some(amx), _) => Self::Tiles(bf16, amx),
            (Some(bf16), None, Level::Avx512Vnni(_)) if bf16.outruns_fma() => Self::Bf16(bf16),
            _ => Self::Float,
        }
    }
}

#[derive(Default)]
pub(crate) struct Adapters {
    pub slots: HostSlots,
    arithmetic: Arithmetic,
    /// By band and then by token, so that a kernel finds its tokens at fixed distances. `None` until there are slots.
    shrunk: Option<Pages<Band>>,
    max_tokens: usize,
    /// Each a piece of a run, and one of its bands.
    tasks: Vec<(AdapterRun, usize)>,
}

impl Adapters {
    pub fn new(isa: Isa, slots: usize, max_rank: usize, max_tokens: usize) -> Result<Self> {
        let shrunk = Some(Pages::zeroed(Adapter::most_shrunk(max_rank) / TILE_ROWS * max_tokens)?);
        Ok(Self {
            slots: HostSlots::new(slots),
            arithmetic: Arithmetic::of(isa),
            shrunk,
            max_tokens,
            tasks: Vec::new(),
        })
    }

    /// `gemm` has just quantized the same input. `None` if no row's adapter changes this matrix.
    pub fn shrink<'a>(
        &'a mut self,
        gemm: &Gemm,
        pool: &mut Pool,
        site: AdapterSite<'a>,
        input: &[f32],
    ) -> Option<Expansion<'a>> {
        let Self { ref slots, ref mut tasks, arithmetic, max_tokens, .. } = *self;
        let piece_tokens = if matches!(arithmetic, Arithmetic::Tiles(..)) { amx::ROWS } else { PIECE_TOKENS };
        tasks.clear();
        for run in slots.runs() {
            let bands = site.factors(slots, run).bands();
            tasks.extend(run.pieces(piece_tokens).flat_map(|piece| (0..bands).map(move |band| (piece, band))));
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
            match arithmetic {
                Arithmetic::Float => with_token_count!(out.len(), |N| {
                    vectorized!(gemm.isa, |simd| float::shrink::<_, N>(simd, tile, input, out))
                }),
                Arithmetic::Bf16(bf16) => with_token_count!(out.len(), |N| bf16.shrink::<N>(tile, input, out)),
                Arithmetic::Tiles(bf16, amx) => bf16.shrink_on_tiles(amx.tiles(), tile, input, out),
            }
            for (band, token) in out.iter_mut().zip(&gemm.activations.summaries[tokens]) {
                *band = band.map(|value| value * token.inverse_norm);
                if let Arithmetic::Bf16(bf16) = arithmetic {
                    bf16.round_band(band);
                }
            }
        });
        Some(Expansion { slots, arithmetic, site, shrunk, max_tokens })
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
    arithmetic: Arithmetic,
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
                    with_token_count!(out.len(), |N| match self.arithmetic {
                        Arithmetic::Bf16(bf16) => bf16.expand::<N>(tile, bands, self.max_tokens, half, out),
                        _ => simd.enter(
                            #[inline(always)]
                            || float::expand::<_, N>(simd, tile, bands, self.max_tokens, half, out)
                        ),
                    });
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
