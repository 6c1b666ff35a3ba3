//! The adapters' inner loops in f32, for any processor.

use std::array;

use mkml_flywheel::layout::TILE_ROWS;
use mkml_model::Pairs;

use super::{Addends, Band, PREFETCH_BYTES};
use crate::memory::prefetch;
use crate::simd::Simd;

/// A tile of A times the tokens, which lie one after another.
#[inline(always)]
pub(super) fn shrink<S: Simd, const TOKENS: usize>(simd: S, tile: &[Pairs], tokens: &[f32], out: &mut [Band]) {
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
pub(super) fn expand<S: Simd, const TOKENS: usize>(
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
