//! The maximum-likelihood fit of the Bradley-Terry model, by Newton's method.

use nalgebra::DVector;

use crate::information::{Edge, Information};

/// A step that moves no log-strength further than this does not matter.
const TOLERANCE: f64 = 1e-7;
const MAX_HALVINGS: usize = 60;

/// How often one model beat another.
pub(crate) struct Wins {
    pub winner: usize,
    pub loser: usize,
    pub count: f64,
}

#[derive(Clone, Copy)]
pub(crate) struct Estimate {
    pub log_strength: f64,
    pub variance: f64,
}

/// The last model is the anchor, and is held at zero.
pub(crate) fn fit(models: usize, wins: &[Wins]) -> Vec<Estimate> {
    let Some(anchor) = models.checked_sub(1) else { return Vec::new() };
    let mut strengths = DVector::zeros(models);
    loop {
        let Derivatives { gradient, information } = derivatives(&strengths, anchor, wins);
        let step = information.solve(&gradient).push(0.0);
        if let Some(better) = line_search(&strengths, step, wins) {
            strengths = better;
            continue;
        }
        let variances = information.variances().into_iter().chain([0.0]);
        return strengths
            .iter()
            .zip(variances)
            .map(|(&log_strength, variance)| Estimate { log_strength, variance })
            .collect();
    }
}

/// Of the log-likelihood, by every model but the anchor.
struct Derivatives {
    gradient: DVector<f64>,
    information: Information,
}

fn derivatives(strengths: &DVector<f64>, anchor: usize, wins: &[Wins]) -> Derivatives {
    let mut gradient = DVector::zeros(anchor);
    let mut information = Information { diagonal: DVector::zeros(anchor), links: Vec::new() };
    for &Wins { winner, loser, count } in wins {
        let upset = 1.0 / (1.0 + (strengths[winner] - strengths[loser]).exp());
        let weight = count * upset * (1.0 - upset);
        if winner != anchor {
            gradient[winner] += count * upset;
            information.diagonal[winner] += weight;
        }
        if loser != anchor {
            gradient[loser] -= count * upset;
            information.diagonal[loser] += weight;
        }
        if winner != anchor && loser != anchor {
            information.links.push(Edge { row: winner.max(loser), column: winner.min(loser), weight });
        }
    }
    Derivatives { gradient, information }
}

/// Halves the step until it helps. `None` at the maximum.
fn line_search(strengths: &DVector<f64>, mut step: DVector<f64>, wins: &[Wins]) -> Option<DVector<f64>> {
    let before = log_likelihood(strengths, wins);
    for _ in 0..MAX_HALVINGS {
        if step.amax() <= TOLERANCE {
            break;
        }
        let moved = strengths + &step;
        if log_likelihood(&moved, wins) > before {
            return Some(moved);
        }
        step /= 2.0;
    }
    None
}

fn log_likelihood(strengths: &DVector<f64>, wins: &[Wins]) -> f64 {
    wins.iter().map(|wins| -wins.count * (strengths[wins.loser] - strengths[wins.winner]).exp().ln_1p()).sum()
}
