//! Rounds 64 rows with error feedback, and packs them into tiles.

use std::array;

use mkml_flywheel::layout::{BLOCK_COLUMNS, ROW_MULTIPLE as ROWS, TILE_ROWS};
use mkml_model::encode::FEEDBACK_COLUMNS;

use super::feedback::{Feedback, View, add_product, vectorized};
use super::grid::{Block, Grid, Lanes, lanes, low_byte};

const TILES: usize = ROWS / TILE_ROWS;

/// One column of all the rows.
type Column = [Lanes; TILES];

/// Where the rows' weights go.
pub(super) enum Packed<'a> {
    Nibbles(&'a mut [u8], &'a mut [u8]),
    Bytes(&'a mut [u8]),
}

/// `values` has the rows one after another, in int8 units. Without `spans`, errors are not fed back.
pub(super) fn encode(values: &[f32], spans: Option<&[Feedback]>, mut out: Packed) {
    let columns = values.len() / ROWS;
    // A column holds its weights until it is rounded, and then how far each fell short.
    let mut errors = vec![Column::default(); FEEDBACK_COLUMNS];
    for column in (0..columns).step_by(BLOCK_COLUMNS) {
        let span = spans.map(|spans| &spans[column / FEEDBACK_COLUMNS]);
        let start = column % FEEDBACK_COLUMNS;
        let mut aims = [Column::default(); BLOCK_COLUMNS];
        for (row, values) in values.chunks_exact(columns).enumerate() {
            aims.iter_mut()
                .zip(&values[column..][..BLOCK_COLUMNS])
                .for_each(|(aims, &value)| aims.as_flattened_mut()[row] = value);
        }
        errors[start..][..BLOCK_COLUMNS].copy_from_slice(&aims);
        if let Some(span) = span {
            let aims = aims.as_flattened_mut().as_flattened_mut();
            let earlier = View(errors.as_flattened().as_flattened(), [1, ROWS]);
            add_product(aims, [1, ROWS], [ROWS, BLOCK_COLUMNS, start], earlier, span.shares_from(start));
        }
        let importance = array::from_fn(|index| span.map_or(1.0, |span| span.importance(start + index)));

        vectorized(
            #[inline(always)]
            || {
                let mut grids = [Grid::of_bytes(); TILES];
                if matches!(out, Packed::Nibbles(..)) {
                    for (tile, grid) in grids.iter_mut().enumerate() {
                        *grid = Grid::of_nibbles(&array::from_fn(|index| aims[index][tile]), &importance);
                    }
                }
                let shares = |index: usize| span.map_or(&[][..], |span| &span.shares(start + index)[start..]);
                let codes = round_block(&aims, &grids, shares, &mut errors[start..][..BLOCK_COLUMNS]);
                for tile in 0..TILES {
                    out.put((tile * columns + column) / BLOCK_COLUMNS, &grids[tile], &codes[tile]);
                }
            },
        );
    }
}

/// Feeds each column's error to the block's later ones. The tiles go side by side, since each sum waits on itself.
#[inline(always)]
fn round_block<'a>(
    aims: &[Column; BLOCK_COLUMNS],
    grids: &[Grid; TILES],
    shares: impl Fn(usize) -> &'a [f32],
    errors: &mut [Column],
) -> [Block; TILES] {
    let mut codes = [Block::default(); TILES];
    for (index, mut sums) in aims.iter().copied().enumerate() {
        for (errors, share) in errors.iter().zip(shares(index)) {
            for tile in 0..TILES {
                sums[tile] = lanes(|row| errors[tile][row].mul_add(*share, sums[tile][row]));
            }
        }
        for tile in 0..TILES {
            let rounded;
            (codes[tile][index], rounded) = grids[tile].round(&sums[tile]);
            errors[index][tile] = lanes(|row| errors[index][tile][row] - rounded[row]);
        }
    }
    codes
}

impl Packed<'_> {
    #[inline(always)]
    fn put(&mut self, block: usize, grid: &Grid, codes: &Block) {
        const HALF: usize = BLOCK_COLUMNS / 2;
        match self {
            Self::Bytes(bytes) => pack(codes, &mut bytes[block * TILE_ROWS * BLOCK_COLUMNS..]),
            Self::Nibbles(nibbles, headers) => {
                let pairs: [Lanes; HALF] =
                    array::from_fn(|index| lanes(|row| codes[index][row] + 16.0 * codes[index + HALF][row]));
                pack(&pairs, &mut nibbles[block * TILE_ROWS * HALF..]);
                headers[block * TILE_ROWS..][..TILE_ROWS].copy_from_slice(&grid.headers());
            }
        }
    }
}

/// Writes columns of bytes as quads.
#[inline(always)]
fn pack(columns: &[Lanes], out: &mut [u8]) {
    for (quad, out) in columns.as_chunks::<4>().0.iter().zip(out.as_chunks_mut::<4>().0.as_chunks_mut::<TILE_ROWS>().0)
    {
        for (row, out) in out.iter_mut().enumerate() {
            *out = (0..4).fold(0, |word, byte| word | low_byte(quad[byte][row]) << (8 * byte)).to_le_bytes();
        }
    }
}
