//! Looks for a low-rank update that, merged and rounded, gives the checkpoint.
//!
//! The norm of what an SVD leaves over cannot decide that. A small full fine-tune leaves less than rounding would, since
//! most of its weights round back to where they were. So each weight is held to its own rounding interval.

use half::bf16;
use mkml_flywheel::LowRank;
use rayon::prelude::*;

use super::change::{Change, Sums};
use super::dense::{BAND_ROWS, Dense, Svd};
use crate::host::{View, add_product};
use crate::{Error, Result};

/// Further columns in the SVD's sketch.
const OVERSAMPLING: usize = 8;
/// The squared distance to the intervals that may remain, as a share of the squares of the rounding or of the change,
/// whichever is less. A dense change stays at a quarter or more.
const TOLERANCE: f64 = 0.02;
const MAX_STEPS: usize = 60;
/// A rank is given up when this many more steps at the latest pace would not be enough.
const STEPS_AHEAD: i32 = 30;

/// `left × rightᵀ`.
#[derive(Clone)]
struct Factors {
    left: Dense,
    right: Dense,
}

pub(super) fn low_rank(change: &Change, max_rank: usize) -> Result<LowRank> {
    let Dense { rows, columns, .. } = change.difference;
    let svd = change.difference.randomized_svd((max_rank + OVERSAMPLING).min(rows).min(columns));
    let ceiling = change.noise_ceiling();
    let evident_rank = svd.values.iter().filter(|&&value| value > ceiling).count();
    if evident_rank > max_rank {
        return Err(refusal(change, &svd, max_rank));
    }

    // Rounding may hide further directions. With too many unknowns for the weights that changed, anything would fit.
    let is_determined = |&rank: &usize| 2 * rank * (rows + columns - rank) <= change.sums.changed_weights;
    let highest = (1..=max_rank.min(svd.values.len())).take_while(is_determined).last().unwrap_or(0);
    let hidden = (evident_rank + 1..=highest).filter(|&rank| rank.is_power_of_two() || rank == highest);
    let mut nearest = Dense::zeros(rows, columns);
    for rank in [evident_rank].into_iter().filter(|&rank| rank > 0).chain(hidden) {
        let start = Factors { left: svd.left.first_columns(rank), right: svd.right.first_columns(rank) };
        if let Some(Factors { left, right }) = refine(change, start, &mut nearest) {
            return Ok(LowRank::new(rank, rounded(&right.transposed()), rounded(&left)));
        }
    }
    Err(refusal(change, &svd, max_rank))
}

/// Projects onto the intervals and onto the matrices of this rank in turn, with Nesterov's momentum. An update that is
/// well above the rounding needs no step. `nearest` is scratch space.
fn refine(change: &Change, mut factors: Factors, nearest: &mut Dense) -> Option<Factors> {
    let allowed = TOLERANCE * change.sums.rounding.min(change.sums.change);
    let mut previous = factors.clone();
    let mut previous_distance = f64::INFINITY;
    let mut steps_with_momentum = 0.0f32;
    for step in 0..MAX_STEPS {
        let momentum = (steps_with_momentum - 1.0).max(0.0) / (steps_with_momentum + 2.0);
        let distance = project(change, &factors, &previous, momentum, nearest);
        if distance > allowed {
            if step >= 2 && distance * (distance / previous_distance).powi(STEPS_AHEAD) > allowed {
                return None;
            }
            steps_with_momentum += 1.0;
            previous_distance = distance;
        } else if momentum == 0.0 {
            return Some(factors);
        } else {
            // What fits is a mix of two steps, of twice the rank. The next is judged alone.
            steps_with_momentum = 0.0;
            previous_distance = f64::INFINITY;
        }
        let right = nearest.transposed_times(&factors.left).orthonormalized();
        previous = factors;
        factors = Factors { left: nearest.times(&right), right };
    }
    None
}

/// Sets `nearest` to the point within the intervals that is nearest to the extrapolated product, and returns the squared
/// distance between the two.
fn project(change: &Change, factors: &Factors, previous: &Factors, momentum: f32, nearest: &mut Dense) -> f64 {
    let of_band = |(band, out): (usize, &mut [f32])| {
        out.fill(0.0);
        factors.add_band(band, 1.0 + momentum, out);
        if momentum > 0.0 {
            previous.add_band(band, -momentum, out);
        }
        let differences = change.difference.rows_from(band * BAND_ROWS);
        let slacks = change.slack.rows_from(band * BAND_ROWS);
        let mut distance = 0.0;
        for ((value, difference), slack) in out.iter_mut().zip(differences).zip(slacks) {
            let within = value.max(difference - slack).min(difference + slack);
            distance += f64::from(within - *value).powi(2);
            *value = within;
        }
        distance
    };
    let distances: Vec<f64> = nearest.bands_mut().enumerate().map(of_band).collect();
    distances.iter().sum()
}

impl Factors {
    /// Adds a multiple of one band of their product.
    fn add_band(&self, band: usize, multiple: f32, out: &mut [f32]) {
        let rank = self.left.columns;
        let columns = self.right.rows;
        let rows = out.len() / columns;
        let left = &self.left.rows_from(band * BAND_ROWS)[..rows * rank];
        let left: Vec<_> = left.iter().map(|value| value * multiple).collect();
        add_product(
            out,
            [columns, 1],
            [rows, columns, rank],
            View(&left, [rank, 1]),
            View(&self.right.values, [1, rank]),
        );
    }
}

fn rounded(matrix: &Dense) -> Vec<bf16> {
    matrix.values.iter().copied().map(bf16::from_f32).collect()
}

fn refusal(change: &Change, svd: &Svd, max_rank: usize) -> Error {
    let Sums { weights, change: squares, rounding, .. } = change.sums;
    let percent = |squares: f64| 100.0 * (squares / weights).sqrt();
    let tensor = change.tensor.clone();
    let precision = change.precision.to_string();
    if squares < rounding {
        return Error::FaintChange { tensor, percent: percent(squares), precision };
    }
    let explained: f64 = svd.values.iter().take(max_rank).map(|&value| f64::from(value).powi(2)).sum();
    let left_percent = percent((squares - explained).max(0.0));
    Error::HighRank { tensor, max_rank, left_percent, precision }
}
