//! The GEMM kernel for AMX: two tiles by up to 32 tokens. Sixteen stored quads are one tile register as they are.

use super::stream::{NextPanel, STREAM_BYTES, distance};
use super::tokens::{Sums, Tokens};
use super::vnni::expand_block;
use super::weights::{Pair, Quad};
use crate::memory::prefetch_to_l2;
use crate::simd::Simd;
use crate::simd::amx::{self, Tiles};

const TILE_TOKENS: usize = amx::ROWS;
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

/// `sums` has room for a whole group. The sums beyond the last token's mean nothing.
#[inline(always)]
pub(super) fn multiply<S: Simd>(
    simd: S,
    unit: Tiles,
    pair: Pair,
    tokens: &Tokens,
    mut next: NextPanel,
    ring: &mut Ring,
    sums: &mut [Sums],
) {
    unit.zero::<0>();
    unit.zero::<1>();
    unit.zero::<2>();
    unit.zero::<3>();
    match pair {
        Pair::Bytes(tiles) => {
            for strip in 0..tiles[0].len() / 2 {
                let weights = tiles.map(|blocks| blocks[2 * strip..][..2].as_flattened());
                next.fetch(weights[0].len());
                if next.is_for_single_group() {
                    weights
                        .into_iter()
                        .for_each(|tile| prefetch_to_l2(tile, distance(tiles[0], 2 * strip, STREAM_BYTES)));
                }
                accumulate(unit, tokens, strip, weights);
            }
        }
        Pair::Nibbles(tiles) => {
            let strips = tiles[0].0.len() / 2;
            for ahead in 0..strips + LEAD {
                if ahead < strips {
                    for ((blocks, headers), expanded) in tiles.into_iter().zip(&mut ring.0[ahead % (2 * LEAD)]) {
                        for (block, expanded) in (2 * ahead..).zip(expanded) {
                            prefetch_to_l2(&blocks[block], distance(blocks, block, STREAM_BYTES));
                            expand_block(simd, &blocks[block], &headers[block], expanded);
                        }
                    }
                }
                if let Some(strip) = ahead.checked_sub(LEAD) {
                    let weights = ring.0[strip % (2 * LEAD)].each_ref().map(|blocks| blocks.as_flattened());
                    accumulate(unit, tokens, strip, weights);
                }
            }
        }
    }
    unit.store::<0>(sums, 0);
    unit.store::<1>(sums, size_of::<Sums>() / 2);
    if tokens.len() > TILE_TOKENS {
        unit.store::<2>(&mut sums[TILE_TOKENS..], 0);
        unit.store::<3>(&mut sums[TILE_TOKENS..], size_of::<Sums>() / 2);
    }
}

/// Tiles 0 to 3 hold the sums, 4 and 5 the tokens, and 6 and 7 the weights.
#[inline(always)]
fn accumulate(unit: Tiles, tokens: &Tokens, strip: usize, weights: [&[Quad]; 2]) {
    let inputs = &tokens.strips[strip * tokens.len()..];
    unit.load::<4>(inputs, 0);
    unit.load::<6>(weights[0], 0);
    unit.dot_signed_unsigned::<0, 4, 6>();
    unit.load::<7>(weights[1], 0);
    unit.dot_signed_unsigned::<1, 4, 7>();
    if tokens.len() > TILE_TOKENS {
        unit.load::<5>(&inputs[TILE_TOKENS..], 0);
        unit.dot_signed_unsigned::<2, 5, 6>();
        unit.dot_signed_unsigned::<3, 5, 7>();
    }
}
