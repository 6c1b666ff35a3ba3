//! Rounds transformed rows to 8 or 4 bits, and packs them into tiles.

use mkml_flywheel::Matrix;
use mkml_flywheel::layout::{self, BIAS, BLOCK_COLUMNS, Header, TILE_ROWS};
use rayon::prelude::*;

use crate::rows::Rows;
use crate::transform::{Transform, rotate};

/// A 4-bit row's largest magnitude, in int8 units. The widest header spans -120 to 120.
const FOUR_BIT_RANGE: f32 = 120.0;

type Block = [f32; BLOCK_COLUMNS];

pub(crate) fn matrix(rows: &Rows, transform: &Transform, four_bit_rows: usize, is_table: bool) -> Matrix<'static> {
    let (columns, tile_weights) = (rows.columns, TILE_ROWS * rows.columns);
    let mut scales = vec![0.0; rows.count];
    let mut nibbles = vec![0; four_bit_rows * columns / 2];
    let mut headers = vec![0; four_bit_rows * columns / BLOCK_COLUMNS];
    let mut bytes = vec![0; (rows.count - four_bit_rows) * columns];
    let (narrow_scales, wide_scales) = scales.split_at_mut(four_bit_rows);
    let read_scaled = |row: usize, range: f32, values: &mut [f32]| {
        rows.read(row, values);
        rotate(values, &transform.weight_gains);
        scale_to(values, range)
    };

    let narrow_tiles =
        nibbles.par_chunks_mut(tile_weights / 2).zip(headers.par_chunks_mut(tile_weights / BLOCK_COLUMNS));
    narrow_tiles.zip(narrow_scales.par_chunks_mut(TILE_ROWS)).enumerate().for_each(
        |(tile, ((nibbles, headers), scales))| {
            let mut values = vec![0.0; columns];
            for (row, scale) in scales.iter_mut().enumerate() {
                *scale = read_scaled(tile * TILE_ROWS + row, FOUR_BIT_RANGE, &mut values);
                pack_nibbles(&values, &transform.importance, row, nibbles, headers);
            }
        },
    );

    bytes.par_chunks_mut(tile_weights).zip(wide_scales.par_chunks_mut(TILE_ROWS)).enumerate().for_each(
        |(tile, (bytes, scales))| {
            let mut values = vec![0.0; columns];
            for (row, scale) in scales.iter_mut().enumerate() {
                *scale = read_scaled(four_bit_rows + tile * TILE_ROWS + row, 127.0, &mut values);
                for (column, &value) in values.iter().enumerate() {
                    bytes[layout::byte_offset(row, column)] = (round(value) as i32 + BIAS) as u8;
                }
            }
        },
    );

    Matrix {
        gains: transform.input_gains.clone().into(),
        lookup_gains: if is_table { transform.smoothing.clone() } else { Vec::new() }.into(),
        scales: scales.into(),
        nibbles: nibbles.into(),
        headers: headers.into(),
        bytes: bytes.into(),
    }
}

/// Brings the largest magnitude to `range`, and returns the scale that undoes it.
fn scale_to(values: &mut [f32], range: f32) -> f32 {
    // Magnitudes order as their bits do, and integer maxima are vectorized.
    let largest = f32::from_bits(values.iter().map(|value| value.abs().to_bits()).max().unwrap_or(0));
    // A zero scale keeps a pruned row at exactly zero, which few headers can express.
    let (scale, inverse) = if largest < 1e-30 { (0.0, 0.0) } else { (largest / range, range / largest) };
    values.iter_mut().for_each(|value| *value *= inverse);
    scale
}

fn pack_nibbles(values: &[f32], importance: &[f32], row: usize, nibbles: &mut [u8], headers: &mut [u8]) {
    for (index, (block, importance)) in values.as_chunks().0.iter().zip(importance.as_chunks().0).enumerate() {
        let header = best_header(block, importance);
        headers[layout::header_offset(row, index * BLOCK_COLUMNS)] = header.0;
        for (column, nibble) in Grid::of(header).nearest(block).into_iter().enumerate() {
            let (offset, shift) = layout::nibble_offset(row, index * BLOCK_COLUMNS + column);
            nibbles[offset] |= (nibble as u8) << shift;
        }
    }
}

/// Tries three steps around the one that spans the block, and four zero points around its middle.
fn best_header(block: &Block, importance: &Block) -> Header {
    let (low, high) = block.iter().fold((f32::MAX, f32::MIN), |(low, high), &value| (low.min(value), high.max(value)));
    // Headers shift by two steps at most, so a lopsided block needs a wider step than its spread suggests.
    let spanning = ((high - low) / 15.0).max(high.max(-low) / 9.5);
    let middle_step = (round(spanning * 0.97) as i32).clamp(2, 15);
    let mut best = (f32::INFINITY, Header(0));
    for step in middle_step - 1..=middle_step + 1 {
        let centred = (30.0 - 2.0 * (low + high) / step as f32) as i32;
        let legal = Header::zero_points(step);
        let first = (centred - 1).clamp(*legal.start(), legal.end() - 3);
        for header in (first..first + 4).filter_map(|zero| Header::new(step, zero)) {
            let error = Grid::of(header).error(block, importance);
            if error < best.0 {
                best = (error, header);
            }
        }
    }
    best.1
}

/// The 16 values of a header.
struct Grid {
    lowest: f32,
    step: f32,
}

impl Grid {
    fn of(header: Header) -> Self {
        Self { lowest: header.weight(0) as f32, step: header.step() as f32 }
    }

    #[inline]
    fn nearest(&self, block: &Block) -> Block {
        let inverse = self.step.recip();
        block.map(|value| round(((value - self.lowest) * inverse).clamp(0.0, 15.0)))
    }

    #[inline]
    fn error(&self, block: &Block, importance: &Block) -> f32 {
        let mut lanes = [0.0; 8];
        for (index, nibble) in self.nearest(block).into_iter().enumerate() {
            lanes[index % 8] += importance[index] * (block[index] - self.lowest - nibble * self.step).powi(2);
        }
        lanes.iter().sum()
    }
}

/// Rounds a small value to the nearest integer. Unlike `round_ties_even`, it needs no SSE4 to be vectorized.
#[inline]
fn round(value: f32) -> f32 {
    const SHIFTER: f32 = 12_582_912.0;
    (value + SHIFTER) - SHIFTER
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_header_search_comes_within_three_percent_of_trying_all() {
        let (mut rng, importance) = (fastrand::Rng::with_seed(3), [1.0; BLOCK_COLUMNS]);
        let legal: Vec<Header> =
            (1..=16).flat_map(|step| (23..39).filter_map(move |zero| Header::new(step, zero))).collect();
        for spread in [2.0, 12.0, 35.0, 60.0] {
            let (mut found, mut best) = (0.0, 0.0);
            for _ in 0..200 {
                let mut normal = || (0..12).map(|_| rng.f32()).sum::<f32>() - 6.0;
                let block = [(); BLOCK_COLUMNS].map(|()| (normal() * spread).clamp(-FOUR_BIT_RANGE, FOUR_BIT_RANGE));
                let error = |header| Grid::of(header).error(&block, &importance);
                found += error(best_header(&block, &importance));
                best += legal.iter().copied().map(error).fold(f32::MAX, f32::min);
            }
            assert!(found < 1.03 * best, "{found} against {best} at spread {spread}");
        }
    }
}
