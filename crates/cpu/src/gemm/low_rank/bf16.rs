//! The adapters' inner loops on bf16 instructions. The factors are their operands as they are stored.

use std::arch::x86_64::*;
use std::mem::transmute;

use bytemuck::{Pod, Zeroable, cast};
use mkml_flywheel::layout::TILE_ROWS;
use mkml_model::Pairs;

use super::{Addends, Band, PREFETCH_BYTES};
use crate::memory::prefetch;
use crate::simd::amx::{self, Tiles};

/// Of each token, so many squares of 32 columns are rounded at a time.
const CHUNK_SQUARES: usize = 8;
const SQUARE_PAIRS: usize = 16;

/// For each square, each token's pairs of bf16.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(64))]
struct Chunk([[[u32; SQUARE_PAIRS]; amx::ROWS]; CHUNK_SQUARES]);

/// Holding one proves that AVX-512's bf16 instructions can run.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Bf16(());

/// Defines safe methods for functions that need the instructions.
macro_rules! with_instructions {
    ($($(#[$doc:meta])* fn $name:ident$(<const $count:ident: usize>)?($($argument:ident: $kind:ty),*) $body:block)*) => {
        impl Bf16 {$(
            $(#[$doc])*
            #[inline(always)]
            pub(super) fn $name$(<const $count: usize>)?(self, $($argument: $kind),*) {
                #[target_feature(enable = "avx512f,avx512bf16")]
                fn enabled$(<const $count: usize>)?($($argument: $kind),*) $body
                // SAFETY: `detect` found these features.
                unsafe { enabled$(::<$count>)?($($argument),*) }
            }
        )*}
    };
}

impl Bf16 {
    pub fn detect() -> Option<Self> {
        (is_x86_feature_detected!("avx512f") && is_x86_feature_detected!("avx512bf16")).then_some(Self(()))
    }

    /// AMD runs `vdpbf16ps` at the rate of an FMA, and Intel at half of that or less.
    pub fn outruns_fma(self) -> bool {
        __cpuid(0).ebx.to_le_bytes() == *b"Auth"
    }
}

with_instructions! {
    /// A tile of A times the tokens, which lie one after another.
    fn shrink<const TOKENS: usize>(tile: &[Pairs], tokens: &[f32], out: &mut [Band]) {
        // Two sums for each token hide the instruction's latency.
        let mut sums = [[_mm512_setzero_ps(); TOKENS]; 2];
        let mut chunk = Chunk::zeroed();
        for (index, squares) in tile.as_chunks::<SQUARE_PAIRS>().0.chunks(CHUNK_SQUARES).enumerate() {
            round_chunk(tokens, 2 * tile.len(), index, &mut chunk);
            for (square, rounded) in squares.iter().zip(&chunk.0) {
                for pair in (0..SQUARE_PAIRS).step_by(2) {
                    accumulate(&mut sums[0], &square[pair], |token| rounded[token][pair]);
                    accumulate(&mut sums[1], &square[pair + 1], |token| rounded[token][pair + 1]);
                }
            }
        }
        for (token, out) in out[..TOKENS].iter_mut().enumerate() {
            *out = to_band(_mm512_add_ps(sums[0][token], sums[1][token]));
        }
    }

    /// The same, for up to 16 tokens. Tile 0 holds the sums, and two pairs of the others take turns.
    fn shrink_on_tiles(unit: Tiles, tile: &[Pairs], tokens: &[f32], out: &mut [Band]) {
        let mut chunk = Chunk::zeroed();
        unit.zero::<0>();
        for (index, squares) in tile.as_chunks::<SQUARE_PAIRS>().0.chunks(CHUNK_SQUARES).enumerate() {
            prefetch(squares, 0);
            round_chunk(tokens, 2 * tile.len(), index, &mut chunk);
            for (squares, rounded) in squares.as_chunks::<2>().0.iter().zip(chunk.0.as_chunks::<2>().0) {
                unit.load::<1>(&rounded[0], 0);
                unit.load::<2>(&squares[0], 0);
                unit.dot_bf16::<0, 1, 2>();
                unit.load::<3>(&rounded[1], 0);
                unit.load::<4>(&squares[1], 0);
                unit.dot_bf16::<0, 3, 4>();
            }
        }
        let mut sums = [Band::default(); amx::ROWS];
        unit.store::<0>(&mut sums, 0);
        out.copy_from_slice(&sums[..out.len()]);
    }

    /// Leaves pairs of bf16 in the band's first half.
    fn round_band(band: &mut Band) {
        *band = cast(round(band, band));
    }

    /// A tile of B times the rounded bands, which lie `stride` apart.
    fn expand<const TOKENS: usize>(tile: &[Pairs], bands: &[Band], stride: usize, half: usize, out: &mut [Addends]) {
        let mut sums = [_mm512_setzero_ps(); TOKENS];
        for (index, square) in tile.as_chunks::<{ TILE_ROWS / 2 }>().0.iter().enumerate() {
            let bands = &bands[index * stride..][..TOKENS];
            for (pair, pairs) in square.iter().enumerate() {
                accumulate(&mut sums, pairs, |token| bands[token][pair].to_bits());
            }
        }
        for (token, out) in out[..TOKENS].iter_mut().enumerate() {
            out.0[half] = to_band(sums[token]);
        }
    }
}

#[target_feature(enable = "avx512f,avx512bf16")]
fn round_chunk(tokens: &[f32], columns: usize, index: usize, chunk: &mut Chunk) {
    for (token, values) in tokens.chunks_exact(columns).enumerate() {
        let squares = values.as_chunks().0.as_chunks().0;
        for ([low, high], rounded) in squares[index * CHUNK_SQUARES..].iter().zip(&mut chunk.0) {
            rounded[token] = round(low, high);
        }
    }
}

#[inline]
#[target_feature(enable = "avx512f,avx512bf16")]
fn round(low: &Band, high: &Band) -> [u32; SQUARE_PAIRS] {
    // SAFETY: the sizes agree, and any bits are valid in each of the types.
    unsafe { transmute(_mm512_cvtne2ps_pbh(transmute::<Band, __m512>(*high), transmute::<Band, __m512>(*low))) }
}

#[inline(always)]
fn to_band(vector: __m512) -> Band {
    // SAFETY: as above.
    unsafe { transmute(vector) }
}

#[inline]
#[target_feature(enable = "avx512f,avx512bf16")]
fn accumulate<const TOKENS: usize>(sums: &mut [__m512; TOKENS], pairs: &Pairs, input: impl Fn(usize) -> u32) {
    prefetch(pairs, PREFETCH_BYTES);
    // SAFETY: as above.
    let factors = unsafe { transmute::<Pairs, __m512bh>(*pairs) };
    for (token, sum) in sums.iter_mut().enumerate() {
        // SAFETY: as above.
        let input = unsafe { transmute::<__m512i, __m512bh>(_mm512_set1_epi32(input(token).cast_signed())) };
        *sum = _mm512_dpbf16_ps(*sum, factors, input);
    }
}

/// The self-test allows for the rounding to bf16. This reference rounds too, so the bound can be f32's.
#[test]
fn products_match_a_scalar_reference_that_rounds_its_inputs() {
    use half::bf16;

    let Some(kernels) = Bf16::detect() else { return eprintln!("this processor has no bf16 instructions to test") };
    let mut rng = fastrand::Rng::with_seed(1);
    let mut floats = |count| mkml_model::random::floats(&mut rng, count, 1.0);
    let columns = 320;
    let tile = Vec::from_iter(floats(TILE_ROWS * columns).into_iter().map(bf16::from_f32));
    let (tile, tokens): (&[Pairs], _) = (bytemuck::cast_slice(&tile), floats(3 * columns));
    let check = |actual: &Band, inputs: &[f32]| {
        for (row, actual) in actual.iter().enumerate() {
            let term = |at: usize| tile[at / 2][row][at % 2].to_f64() * bf16::from_f32(inputs[at]).to_f64();
            let expected: f64 = (0..inputs.len()).map(term).sum();
            assert!((f64::from(*actual) - expected).abs() < 2e-5, "{actual} for {expected}");
        }
    };

    let mut shrunk = [Band::default(); 3];
    kernels.shrink::<3>(tile, &tokens, &mut shrunk);
    shrunk.iter().zip(tokens.chunks(columns)).for_each(|(band, token)| check(band, token));
    for amx in amx::Amx::model_and_own() {
        let mut shrunk = [Band::default(); 3];
        kernels.shrink_on_tiles(amx.tiles(), tile, &tokens, &mut shrunk);
        shrunk.iter().zip(tokens.chunks(columns)).for_each(|(band, token)| check(band, token));
    }

    let (mut rounded, mut addends) = (shrunk, [Addends::default()]);
    rounded.iter_mut().for_each(|band| kernels.round_band(band));
    kernels.expand::<1>(&tile[..3 * TILE_ROWS / 2], &rounded, 1, 1, &mut addends);
    check(&addends[0].0[1], shrunk.as_flattened());
}
