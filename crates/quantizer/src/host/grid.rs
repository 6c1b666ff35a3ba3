//! The values that a block of weights may take, for each row of a tile. Rows are the vector lanes.

use std::array;

use mkml_flywheel::layout::{BIAS, BLOCK_COLUMNS, Header, TILE_ROWS};

/// One column of a tile.
pub(super) type Lanes = [f32; TILE_ROWS];
pub(super) type Block = [Lanes; BLOCK_COLUMNS];

#[inline(always)]
pub(super) fn lanes(value: impl Fn(usize) -> f32) -> Lanes {
    let mut lanes = [0.0; TILE_ROWS];
    lanes.iter_mut().enumerate().for_each(|(row, lane)| *lane = value(row));
    lanes
}

/// `f32::clamp` and its kin spend instructions on NaN, which cannot occur here.
#[inline(always)]
fn within(value: f32, low: f32, high: f32) -> f32 {
    let value = if value > low { value } else { low };
    if value < high { value } else { high }
}

/// Takes a whole number from 0 to 255. Unlike a cast, this has no range checks to keep it from being vectorized.
#[inline(always)]
pub(super) fn low_byte(value: f32) -> u32 {
    const SHIFTER: f32 = 12_582_912.0;
    (value + SHIFTER).to_bits() & 0xff
}

/// Code c stands for `lowest + c × step`.
#[derive(Clone, Copy)]
pub(super) struct Grid {
    step: Lanes,
    /// In quarters of a step.
    zero: Lanes,
    lowest: Lanes,
    inverse: Lanes,
    offset: Lanes,
    last_code: f32,
}

impl Grid {
    #[inline(always)]
    fn new(step: Lanes, zero: Lanes, last_code: f32) -> Self {
        let lowest = lanes(|row| -(step[row] * zero[row] / 4.0).floor());
        let inverse = lanes(|row| step[row].recip());
        Self { step, zero, lowest, inverse, offset: lanes(|row| -lowest[row] * inverse[row]), last_code }
    }

    #[inline(always)]
    pub fn of_bytes() -> Self {
        Self::new([1.0; TILE_ROWS], [4.0 * BIAS as f32; TILE_ROWS], 255.0)
    }

    /// The best of twelve headers: three steps around the one that spans the block, and four zero points for each.
    #[inline(always)]
    pub fn of_nibbles(block: &Block, importance: &[f32; BLOCK_COLUMNS]) -> Self {
        let mut low = block[0];
        let mut high = block[0];
        for column in block {
            low = lanes(|row| within(column[row], f32::MIN, low[row]));
            high = lanes(|row| within(column[row], high[row], f32::MAX));
        }
        // Headers shift by two steps at most, so a lopsided block needs a wider step than its spread suggests.
        let spanning = lanes(|row| ((high[row] - low[row]) / 15.0).max(high[row].max(-low[row]) / 9.5));
        let middle_step = lanes(|row| within((spanning[row] * 0.97).round_ties_even(), 2.0, 15.0));
        let (mut best_step, mut best_zero, mut least) =
            ([1.0; TILE_ROWS], [30.0; TILE_ROWS], [f32::INFINITY; TILE_ROWS]);
        for step in [-1.0, 0.0, 1.0] {
            let step = lanes(|row| middle_step[row] + step);
            let first_zero = lanes(|row| {
                let legal = Header::zero_points(step[row] as i32);
                let centred = (30.0 - 2.0 * (low[row] + high[row]) / step[row]).floor();
                within(centred - 1.0, *legal.start() as f32, (legal.end() - 3) as f32)
            });
            for zero in [0.0, 1.0, 2.0, 3.0] {
                let zero = lanes(|row| first_zero[row] + zero);
                let cost = Self::new(step, zero, 15.0).cost(block, importance);
                best_step = lanes(|row| if cost[row] < least[row] { step[row] } else { best_step[row] });
                best_zero = lanes(|row| if cost[row] < least[row] { zero[row] } else { best_zero[row] });
                least = lanes(|row| within(cost[row], 0.0, least[row]));
            }
        }
        Self::new(best_step, best_zero, 15.0)
    }

    /// The nearest codes, and what they stand for.
    #[inline(always)]
    pub fn round(&self, column: &Lanes) -> (Lanes, Lanes) {
        let codes = lanes(|row| {
            within(column[row].mul_add(self.inverse[row], self.offset[row]), 0.0, self.last_code).round_ties_even()
        });
        (codes, lanes(|row| codes[row].mul_add(self.step[row], self.lowest[row])))
    }

    #[inline(always)]
    pub fn headers(&self) -> [u8; TILE_ROWS] {
        array::from_fn(|row| low_byte(self.step[row] - 1.0 + 16.0 * (self.zero[row] - Header::MIN_ZERO as f32)) as u8)
    }

    #[inline(always)]
    fn cost(&self, block: &Block, importance: &[f32; BLOCK_COLUMNS]) -> Lanes {
        let mut cost = [0.0; TILE_ROWS];
        for (column, &importance) in block.iter().zip(importance) {
            let (_, rounded) = self.round(column);
            cost = lanes(|row| (column[row] - rounded[row]).powi(2).mul_add(importance, cost[row]));
        }
        cost
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_header_search_is_legal_and_comes_within_three_percent_of_trying_all() {
        let mut rng = fastrand::Rng::with_seed(3);
        let legal: Vec<Header> =
            (1..=16).flat_map(|step| (23..39).filter_map(move |zero| Header::new(step, zero))).collect();
        for spread in [2.0, 12.0, 35.0, 60.0] {
            let mut found = 0.0;
            let mut best = 0.0;
            for _ in 0..12 {
                let mut normal = || (0..12).map(|_| rng.f32()).sum::<f32>() - 6.0;
                let block: Block = array::from_fn(|_| array::from_fn(|_| (normal() * spread).clamp(-120.0, 120.0)));
                for (row, chosen) in
                    Grid::of_nibbles(&block, &[1.0; BLOCK_COLUMNS]).headers().map(Header).into_iter().enumerate()
                {
                    let nearest = |header: Header, value: f32| {
                        (0..16).map(|code| (value - header.weight(code) as f32).powi(2)).fold(f32::MAX, f32::min)
                    };
                    let error = |header| block.iter().map(|column| nearest(header, column[row])).sum::<f32>();
                    assert!(legal.contains(&chosen), "{chosen:?}");
                    found += error(chosen);
                    best += legal.iter().copied().map(error).fold(f32::MAX, f32::min);
                }
            }
            assert!(found < 1.03 * best, "{found} against {best} at spread {spread}");
        }
    }
}
