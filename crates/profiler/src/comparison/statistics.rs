//! Means with their intervals, and the best of a random subset.

use serde::Serialize;

/// Standard errors either side of a 95% interval, for a large sample.
const Z: f64 = 1.959_964;
/// Student's quantiles from one degree of freedom on, as far as the series is too coarse.
const FIRST_QUANTILES: [f64; 4] = [12.706, 4.303, 3.182, 2.776];

/// A mean, and its 95% interval by Student's t. One value has none.
#[derive(Clone, Copy, Serialize)]
pub(super) struct Estimate {
    pub mean: f64,
    pub low: Option<f64>,
    pub high: Option<f64>,
}

impl Estimate {
    pub fn of(values: &[f64]) -> Self {
        let mean = mean(values);
        let margin = values.len().checked_sub(1).filter(|&freedom| freedom > 0).map(|freedom| {
            let variance = values.iter().map(|value| (value - mean).powi(2)).sum::<f64>() / freedom as f64;
            quantile(freedom) * (variance / values.len() as f64).sqrt()
        });
        Self { mean, low: margin.map(|margin| mean - margin), high: margin.map(|margin| mean + margin) }
    }

    /// Of the differences, conversation by conversation. That takes out how much the conversations differ.
    pub fn paired(values: &[f64], baseline: &[f64]) -> Self {
        Self::of(&Vec::from_iter(values.iter().zip(baseline).map(|(value, baseline)| value - baseline)))
    }

    pub fn margin(self) -> Option<f64> {
        Some(self.high? - self.mean)
    }
}

pub(super) fn mean(values: &[f64]) -> f64 {
    values.iter().sum::<f64>() / values.len() as f64
}

/// By Fisher's series in the inverse degrees of freedom.
fn quantile(freedom: usize) -> f64 {
    let inverse = 1.0 / freedom as f64;
    let terms = [
        (Z.powi(3) + Z) / 4.0,
        (5.0 * Z.powi(5) + 16.0 * Z.powi(3) + 3.0 * Z) / 96.0,
        (3.0 * Z.powi(7) + 19.0 * Z.powi(5) + 17.0 * Z.powi(3) - 15.0 * Z) / 384.0,
    ];
    let series = Z + terms.iter().rev().fold(0.0, |sum, term| (sum + term) * inverse);
    FIRST_QUANTILES.get(freedom - 1).copied().unwrap_or(series)
}

/// For each of `candidates`, from the best, the chance that it wins among `best_of` that are drawn from them.
pub(super) fn chances(candidates: usize, best_of: usize) -> impl Iterator<Item = f64> {
    (0..candidates).scan(1.0, move |none_better, rank| {
        let drawn = (best_of as f64 / (candidates - rank) as f64).min(1.0);
        let chance = *none_better * drawn;
        *none_better -= chance;
        Some(chance)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_quantiles_are_those_of_the_tables() {
        for (freedom, expected) in [(1, 12.706), (4, 2.776), (5, 2.571), (9, 2.262), (23, 2.069), (1000, 1.962)] {
            assert!((quantile(freedom) - expected).abs() < 0.005, "{freedom}: {}", quantile(freedom));
        }
        let Estimate { mean, low, .. } = Estimate::paired(&[11.0, 52.0, -7.0], &[10.0, 50.0, -10.0]);
        assert!(mean == 2.0 && (low.unwrap() - (2.0 - 4.303 / 3f64.sqrt())).abs() < 1e-9);
    }

    #[test]
    fn the_chances_are_those_of_counting_every_subset() {
        for best_of in 1..=8 {
            let subsets = Vec::from_iter((1..=u8::MAX).filter(|subset| subset.count_ones() == best_of));
            for (rank, chance) in (0..).zip(chances(8, best_of as usize)) {
                let won = subsets.iter().filter(|subset| subset.trailing_zeros() == rank).count();
                assert!((chance - won as f64 / subsets.len() as f64).abs() < 1e-12);
            }
        }
    }
}
