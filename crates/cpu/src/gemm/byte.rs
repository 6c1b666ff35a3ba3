//! The GEMM kernel for 8-bit weights, on processors without VNNI.
//!
//! `pmaddubsw` can saturate only where two neighbouring activations add up to more than 128, which after the rotation
//! is about one quad in a hundred. So it runs on whole bytes, and those few quads are put right afterwards.

use mkml_flywheel::layout::TILE_ROWS;

use super::tokens::{STRIP_QUADS, Strip, Sums, Tokens};
use super::weights::Quad;
use crate::memory::prefetch;
use crate::simd::Simd;

/// So many strips of a tile stay in L1 while the tokens pass.
const CHUNK_STRIPS: usize = 4;
const PASS_TOKENS: usize = 4;

#[inline(always)]
pub(super) fn multiply<S: Simd>(simd: S, tiles: [&[[Quad; 8]]; 2], tokens: &Tokens, sums: &mut [Sums]) {
    let count = sums.len();
    sums.fill(Sums::default());
    for (tile, blocks) in tiles.into_iter().enumerate() {
        let chunks = blocks.as_chunks().0.chunks(CHUNK_STRIPS);
        for (weights, strips) in chunks.zip(tokens.strips.chunks(CHUNK_STRIPS * count)) {
            let chunk = Chunk { weights, strips, tile };
            let whole = count - count % PASS_TOKENS;
            for first in (0..whole).step_by(PASS_TOKENS) {
                chunk.multiply::<S, PASS_TOKENS>(simd, first, sums);
            }
            for token in whole..count {
                chunk.multiply::<S, 1>(simd, token, sums);
            }
        }
    }
    for (token, sums) in sums.iter_mut().enumerate() {
        for &quad in tokens.large_quads(token) {
            let quad = usize::from(quad);
            let input = tokens.strips[quad / STRIP_QUADS * count + token].as_flattened()[quad % STRIP_QUADS];
            for (blocks, sums) in tiles.into_iter().zip(&mut sums.0) {
                correct(simd, &blocks.as_flattened()[quad], input, sums);
            }
        }
    }
}

/// A few strips of one tile, and of every token.
struct Chunk<'a> {
    weights: &'a [[[Quad; 8]; 2]],
    strips: &'a [Strip],
    tile: usize,
}

impl Chunk<'_> {
    #[inline(always)]
    fn multiply<S: Simd, const TOKENS: usize>(&self, simd: S, first: usize, out: &mut [Sums]) {
        let count = out.len();
        let vectors = TILE_ROWS / S::LANES;
        let out = &mut out[first..][..TOKENS];
        let mut sums = [[simd.splat_i32(0); 2]; TOKENS];
        for (sums, out) in sums.iter_mut().zip(&*out) {
            for (vector, sum) in sums[..vectors].iter_mut().enumerate() {
                *sum = simd.load_int(&out.0[self.tile][vector * S::LANES..]);
            }
        }
        for (index, quads) in self.weights.iter().enumerate() {
            let strips = &self.strips[index * count + first..][..TOKENS];
            for (quad, weights) in quads.as_flattened().iter().enumerate() {
                prefetch(weights, CHUNK_STRIPS * size_of_val(quads));
                for token in 0..TOKENS {
                    let input = simd.splat_i32(strips[token].as_flattened()[quad]);
                    for vector in 0..vectors {
                        let weights = simd.load_int(&weights[4 * vector * S::LANES..]);
                        sums[token][vector] = simd.saturating_dot(sums[token][vector], weights, input);
                    }
                }
            }
        }
        for (sums, out) in sums.iter().zip(out) {
            for (vector, &sum) in sums[..vectors].iter().enumerate() {
                simd.store_int(sum, &mut out.0[self.tile][vector * S::LANES..]);
            }
        }
    }
}

/// Takes back a quad's products, which may have saturated, and adds the exact ones.
#[inline(always)]
fn correct<S: Simd>(simd: S, weights: &Quad, input: i32, sums: &mut [i32; TILE_ROWS]) {
    let input = simd.splat_i32(input);
    for row in (0..TILE_ROWS).step_by(S::LANES) {
        let weights = simd.load_int(&weights[4 * row..]);
        let saturated = simd.saturating_dot(simd.splat_i32(0), weights, input);
        let others = simd.sub_i32(simd.load_int(&sums[row..]), saturated);
        simd.store_int(simd.dot(others, weights, input), &mut sums[row..]);
    }
}
