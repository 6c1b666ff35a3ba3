//! The GEMM kernel for AMX: two tiles by up to 32 tokens. Sixteen stored quads are one tile register as they are.

use bytemuck::{cast_slice, cast_slice_mut};

use super::tokens::{Strip, Sums, Tokens};
use super::vnni::{expand_block, stream_distance};
use super::weights::{Pair, Quad};
use crate::memory::prefetch_to_l2;
use crate::simd::Simd;
use crate::simd::amx::{TileBytes, TileUnit};

const TILE_TOKENS: usize = 16;
pub(super) const GROUP_TOKENS: usize = 2 * TILE_TOKENS;
/// A tile costs the same for one token as for sixteen, so fewer than these go to VNNI.
pub(super) const FEWEST_TOKENS: usize = 5;
/// Nibbles are expanded so many strips ahead, since a tile cannot be loaded from stores that are still under way.
const LEAD: usize = 2;

/// A strip of 64 columns of two tiles, for each of the strips in flight.
#[repr(align(64))]
pub(super) struct Ring([[[[Quad; 8]; 2]; 2]; 2 * LEAD]);

impl Default for Ring {
    fn default() -> Self {
        Self(bytemuck::Zeroable::zeroed())
    }
}

/// `sums` has room for a whole group. Those past the tokens' get what follows them in memory, and mean nothing.
#[inline(always)]
pub(super) fn multiply<S: Simd>(
    simd: S,
    unit: impl TileUnit,
    pair: Pair,
    tokens: &Tokens,
    ring: &mut Ring,
    sums: &mut [Sums],
) {
    if tokens.len() <= TILE_TOKENS {
        tiles::<S, 1>(simd, unit, pair, tokens, ring, sums)
    } else {
        tiles::<S, 2>(simd, unit, pair, tokens, ring, sums)
    }
}

#[inline(always)]
fn tiles<S: Simd, const N: usize>(
    simd: S,
    mut unit: impl TileUnit,
    pair: Pair,
    tokens: &Tokens,
    ring: &mut Ring,
    sums: &mut [Sums],
) {
    let inputs = |strip: usize| -> [&TileBytes; N] {
        let tile = |half: usize| &tokens.strips[strip * tokens.len() + half * TILE_TOKENS..][..TILE_TOKENS];
        std::array::from_fn(|half| as_tile::<Strip>(tile(half)))
    };
    unit.clear();
    match pair {
        Pair::Bytes(tiles) => {
            for strip in 0..tiles[0].len() / 2 {
                let weights = tiles.map(|blocks| as_tile(&blocks[2 * strip..][..2]));
                // Only a panel's first group reads from main memory.
                if tokens.first == 0 {
                    weights.into_iter().for_each(|tile| prefetch_to_l2(tile, stream_distance(tiles[0], 2 * strip)));
                }
                unit.multiply(inputs(strip), weights);
            }
        }
        Pair::Nibbles(tiles) => {
            let strips = tiles[0].0.len() / 2;
            for ahead in 0..strips + LEAD {
                if ahead < strips {
                    for ((blocks, headers), expanded) in tiles.into_iter().zip(&mut ring.0[ahead % (2 * LEAD)]) {
                        for (block, expanded) in (2 * ahead..).zip(expanded) {
                            prefetch_to_l2(&blocks[block], stream_distance(blocks, block));
                            expand_block(simd, &blocks[block], &headers[block], expanded);
                        }
                    }
                }
                if let Some(strip) = ahead.checked_sub(LEAD) {
                    unit.multiply(inputs(strip), ring.0[strip % (2 * LEAD)].each_ref().map(|blocks| as_tile(blocks)));
                }
            }
        }
    }
    unit.store::<N>(cast_slice_mut(sums).first_chunk_mut().expect("it has room for a group"));
}

#[inline(always)]
fn as_tile<T: bytemuck::Pod>(rows: &[T]) -> &TileBytes {
    &cast_slice(rows)[0]
}
