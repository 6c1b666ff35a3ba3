//! The GEMM kernel for VNNI: two tiles by up to twelve tokens, with all sums in registers.

use bytemuck::cast_slice_mut;
use mkml_flywheel::layout::TILE_ROWS;

use super::stream::{NextPanel, STREAM_BYTES, distance};
use super::tokens::{Strip, Sums, Tokens};
use super::weights::{Headers, PREFETCH_BYTES, Pair, Quad, decode_headers, split_nibbles};
use crate::memory::{prefetch, prefetch_to_l2};
use crate::simd::Simd;

pub(super) const GROUP_TOKENS: usize = 12;
/// Expanding nibbles on the way takes registers too.
pub(super) const NIBBLE_GROUP_TOKENS: usize = 8;

#[inline(always)]
pub(super) fn multiply<S: Simd>(simd: S, pair: Pair, tokens: &Tokens, next: NextPanel, sums: &mut [Sums]) {
    macro_rules! with_token_count {
        ($($count:literal)*) => {
            match tokens.len() {
                $($count => simd.enter(#[inline(always)] || tile::<S, $count>(simd, pair, tokens.strips, next, sums)),)*
                _ => unreachable!("a group has at most {GROUP_TOKENS} tokens"),
            }
        };
    }
    with_token_count!(1 2 3 4 5 6 7 8 9 10 11 12)
}

#[inline(always)]
fn tile<S: Simd, const TOKENS: usize>(simd: S, pair: Pair, strips: &[Strip], mut next: NextPanel, out: &mut [Sums]) {
    let strips = strips.as_chunks::<TOKENS>().0;
    for row in (0..TILE_ROWS).step_by(S::LANES) {
        let mut sums = [[simd.splat_i32(0); 2]; TOKENS];
        match pair {
            Pair::Bytes([first_tile, second_tile]) => {
                for (block, (first, second)) in first_tile.iter().zip(second_tile).enumerate() {
                    let distance = distance(first_tile, block, STREAM_BYTES);
                    next.fetch(first.len());
                    for quad in 0..8 {
                        prefetch_weights::<TOKENS>([&first[quad], &second[quad]], distance);
                        // A prompt's activations outgrow L2.
                        if quad < TOKENS.div_ceil(2) {
                            prefetch(
                                &strips[block / 2][0],
                                PREFETCH_BYTES + (block % 2 * TOKENS.div_ceil(2) + quad) * size_of::<Strip>(),
                            );
                        }
                        let weights = [simd.load_int(&first[quad][4 * row..]), simd.load_int(&second[quad][4 * row..])];
                        accumulate(simd, &mut sums, weights, &strips[block / 2], block % 2, quad);
                    }
                }
            }
            Pair::Nibbles(_) if TOKENS > NIBBLE_GROUP_TOKENS => unreachable!("these would have been expanded"),
            Pair::Nibbles([(first_tile, first_headers), (second_tile, second_headers)]) => {
                for (block, (first, second)) in first_tile.iter().zip(second_tile).enumerate() {
                    let [far, near] = [STREAM_BYTES, PREFETCH_BYTES].map(|lead| distance(first_tile, block, lead));
                    next.fetch(first.len());
                    let expanders = [
                        Expander::new(simd, &first_headers[block][row..]),
                        Expander::new(simd, &second_headers[block][row..]),
                    ];
                    for quad in 0..4 {
                        prefetch_weights::<TOKENS>([&first[quad], &second[quad]], far);
                        // Expanding leaves no time to wait for L2.
                        prefetch(&first[quad], near);
                        prefetch(&second[quad], near);
                        let a = expanders[0].expand(&first[quad][4 * row..]);
                        let b = expanders[1].expand(&second[quad][4 * row..]);
                        accumulate(simd, &mut sums, [a[0], b[0]], &strips[block / 2], block % 2, quad);
                        accumulate(simd, &mut sums, [a[1], b[1]], &strips[block / 2], block % 2, quad + 4);
                    }
                }
            }
        }
        let out = &mut out[..TOKENS];
        for token in 0..TOKENS {
            simd.store_int(sums[token][0], &mut out[token].0[0][row..]);
            simd.store_int(sums[token][1], &mut out[token].0[1][row..]);
        }
    }
}

/// A decode step's weights come from main memory, and a prompt's from the panel in L2.
#[inline(always)]
fn prefetch_weights<const TOKENS: usize>(quads: [&Quad; 2], stream_distance: usize) {
    for quad in quads {
        if TOKENS <= NIBBLE_GROUP_TOKENS {
            prefetch_to_l2(quad, stream_distance)
        } else {
            prefetch(quad, PREFETCH_BYTES)
        }
    }
}

#[inline(always)]
fn accumulate<S: Simd, const TOKENS: usize>(
    simd: S,
    sums: &mut [[S::I; 2]; TOKENS],
    weights: [S::I; 2],
    strips: &[Strip; TOKENS],
    block: usize,
    quad: usize,
) {
    for (sums, strip) in sums.iter_mut().zip(strips) {
        let input = simd.splat_i32(strip[block][quad]);
        *sums = [simd.dot(sums[0], weights[0], input), simd.dot(sums[1], weights[1], input)];
    }
}

/// Writes a 4-bit pair as the 8-bit pair of the same weights. Leaves an 8-bit pair alone.
#[inline(always)]
pub(super) fn expand<S: Simd>(simd: S, pair: Pair, to: &mut [u8]) {
    let Pair::Nibbles(tiles) = pair else { return };
    let to: &mut [[Quad; 8]] = cast_slice_mut(to);
    for ((blocks, headers), to) in tiles.into_iter().zip(to.chunks_exact_mut(tiles[0].0.len())) {
        for ((block, headers), to) in blocks.iter().zip(headers).zip(to) {
            prefetch(block, PREFETCH_BYTES);
            expand_block(simd, block, headers, to);
        }
    }
}

#[inline(always)]
pub(super) fn expand_block<S: Simd>(simd: S, block: &[Quad; 4], headers: &Headers, to: &mut [Quad; 8]) {
    for row in (0..TILE_ROWS).step_by(S::LANES) {
        let expander = Expander::new(simd, &headers[row..]);
        for quad in 0..4 {
            let [low, high] = expander.expand(&block[quad][4 * row..]);
            simd.store_int(low, &mut to[quad][4 * row..]);
            simd.store_int(high, &mut to[quad + 4][4 * row..]);
        }
    }
}

/// Turns nibbles into biased bytes. No legal header carries from one byte to the next, so 16-bit arithmetic serves.
struct Expander<S: Simd> {
    simd: S,
    step: S::I,
    base: S::I,
}

impl<S: Simd> Expander<S> {
    #[inline(always)]
    fn new(simd: S, headers: &[u8]) -> Self {
        prefetch(&headers[0], PREFETCH_BYTES);
        let (step, base) = decode_headers(simd, headers);
        Self { simd, step, base: simd.mul_i16(base, simd.splat_i16(0x0101)) }
    }

    #[inline(always)]
    fn expand(&self, packed: &[u8]) -> [S::I; 2] {
        let Self { simd, step, base } = *self;
        let [low, high] = split_nibbles(simd, packed);
        [simd.add_i16(simd.mul_i16(low, step), base), simd.add_i16(simd.mul_i16(high, step), base)]
    }
}
