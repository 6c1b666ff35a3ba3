//! The GEMM kernel for 4-bit weights, on processors without VNNI.
//!
//! `pmaddubsw` saturates on whole bytes, but a block's eight products of nibbles add up within i16
//! (8 × 2 × 15 × 127). So it multiplies raw nibbles and applies the step afterwards.
//! A block's weights stay in registers while the tokens pass.

use std::array;

use mkml_flywheel::layout::TILE_ROWS;

use super::tokens::{Strip, Sums, Tokens};
use super::weights::{Headers, PREFETCH_BYTES, Quad, decode_headers, split_nibbles};
use crate::memory::prefetch;
use crate::simd::Simd;

pub(super) const GROUP_TOKENS: usize = 32;
/// Their sums are independent, which keeps more of the vector ports busy.
const PASS_TOKENS: usize = 4;

#[inline(always)]
pub(super) fn multiply<S: Simd>(simd: S, tiles: [(&[[Quad; 4]], &[Headers]); 2], tokens: &Tokens, sums: &mut [Sums]) {
    sums.fill(Sums::default());
    for (tile, (blocks, headers)) in tiles.into_iter().enumerate() {
        multiply_tile(simd, blocks, headers, tokens, sums, tile);
    }
}

#[inline(always)]
fn multiply_tile<S: Simd>(
    simd: S,
    blocks: &[[Quad; 4]],
    headers: &[Headers],
    tokens: &Tokens,
    sums: &mut [Sums],
    tile: usize,
) {
    let weights = blocks.as_chunks::<2>().0.iter().zip(headers.as_chunks::<2>().0);
    let inputs = tokens.strips.chunks_exact(sums.len()).zip(tokens.block_sums.chunks_exact(sums.len()));
    for ((blocks, headers), (strips, block_sums)) in weights.zip(inputs) {
        prefetch(blocks, PREFETCH_BYTES);
        for row in (0..TILE_ROWS).step_by(S::LANES) {
            let (step, first_base) = decode_headers(simd, &headers[0][row..]);
            let first = Block::<S> { nibbles: unpack(simd, &blocks[0], row), step, bases: None, half: 0, tile, row };
            first.multiply(simd, strips, block_sums, sums);

            let (step, second_base) = decode_headers(simd, &headers[1][row..]);
            let bases =
                simd.add_i32(simd.and(first_base, simd.splat_i32(0xffff)), simd.shift_left_i32(second_base, 16));
            let second = Block { nibbles: unpack(simd, &blocks[1], row), step, bases: Some(bases), half: 1, ..first };
            second.multiply(simd, strips, block_sums, sums);
        }
    }
}

/// 32 columns of a vector of rows.
struct Block<S: Simd> {
    nibbles: [S::I; 8],
    step: S::I,
    /// In a strip's second block, the bases of both. They share a lane, so one instruction applies them.
    bases: Option<S::I>,
    /// Which of its strip's blocks it is.
    half: usize,
    tile: usize,
    row: usize,
}

impl<S: Simd> Block<S> {
    #[inline(always)]
    fn multiply(&self, simd: S, strips: &[Strip], block_sums: &[i32], sums: &mut [Sums]) {
        let (strips, last_strips) = strips.as_chunks::<PASS_TOKENS>();
        let (block_sums, last_block_sums) = block_sums.as_chunks();
        let (sums, last_sums) = sums.as_chunks_mut();
        for ((strips, block_sums), sums) in strips.iter().zip(block_sums).zip(sums) {
            self.multiply_tokens(simd, strips, block_sums, sums);
        }
        for ((strip, block_sums), sums) in last_strips.iter().zip(last_block_sums).zip(last_sums) {
            self.multiply_tokens(simd, array::from_ref(strip), array::from_ref(block_sums), array::from_mut(sums));
        }
    }

    #[inline(always)]
    fn multiply_tokens<const TOKENS: usize>(
        &self,
        simd: S,
        strips: &[Strip; TOKENS],
        block_sums: &[i32; TOKENS],
        sums: &mut [Sums; TOKENS],
    ) {
        let mut partial = [simd.splat_i32(0); TOKENS];
        for (quad, &nibbles) in self.nibbles.iter().enumerate() {
            for (partial, strip) in partial.iter_mut().zip(strips) {
                let products = simd.pair_sums_i8(nibbles, simd.splat_i32(strip[self.half][quad]));
                *partial = simd.pin(simd.add_i16(*partial, products));
            }
        }
        for token in 0..TOKENS {
            let mut product = simd.pair_sums_i16(partial[token], self.step);
            if let Some(bases) = self.bases {
                product = simd.add_i32(product, simd.pair_sums_i16(bases, simd.splat_i32(block_sums[token])));
            }
            let to = &mut sums[token].0[self.tile][self.row..];
            simd.store_int(simd.add_i32(simd.load_int(to), product), to);
        }
    }
}

#[inline(always)]
fn unpack<S: Simd>(simd: S, block: &[Quad; 4], row: usize) -> [S::I; 8] {
    let mut nibbles = [simd.splat_i32(0); 8];
    for (index, quad) in block.iter().enumerate() {
        [nibbles[index], nibbles[index + 4]] = split_nibbles(simd, &quad[4 * row..]);
    }
    nibbles
}
