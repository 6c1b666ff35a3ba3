//! Bradley-Terry ratings: the strengths under which the battles are likeliest.

use std::collections::HashMap;
use std::f64::consts::LN_10;

use serde::Serialize;

use crate::cholesky::Cholesky;
use crate::{Battles, Error};

/// The fit takes memory by the square of this, and time by its cube.
pub(crate) const MOST_MODELS: usize = 10_000;
/// A lead of 400 points is odds of ten to one.
const POINTS: f64 = 400.0 / LN_10;
/// Standard errors either side of a 95% interval.
const SPREAD: f64 = 1.959_964;

#[derive(Debug)]
pub struct Standing {
    pub name: String,
    pub battles: u64,
    pub wins: u64,
    pub rating: Result<Rating, Unrated>,
}

#[derive(Clone, Copy, Debug)]
pub struct Rating {
    pub points: f64,
    /// Half the width of its 95% interval, which is relative to the anchor.
    pub margin: f64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Unrated {
    Unbeaten,
    Winless,
    /// No chain of wins leads both to the anchor and from it.
    Unconnected,
}

impl Battles {
    /// The anchor gets `anchor_points`. By default it has the most battles in the largest league.
    pub fn standings(&self, anchor: Option<&str>, anchor_points: f64) -> Result<Vec<Standing>, Error> {
        let totals = self.totals();
        let anchor = anchor.map(|name| self.find(name).ok_or_else(|| Error::UnknownAnchor(name.into()))).transpose()?;
        let rank = |&model: &usize| (Some(model) == anchor, totals[model][0] + totals[model][1], &self.names[model]);
        let mut leagues = self.leagues();
        leagues.iter_mut().for_each(|league| league.sort_by_key(rank));
        let preference =
            |league: &Vec<usize>| (league.last() == anchor.as_ref(), league.len(), league.last().map(rank));
        let league = leagues.into_iter().max_by_key(preference).filter(|league| league.len() > 1).unwrap_or_default();
        if league.len() > MOST_MODELS {
            return Err(Error::TooManyModels(league.len()));
        }

        let places: HashMap<_, _> = league.iter().enumerate().map(|(place, &model)| (model, place)).collect();
        let within =
            |(pair, &count): (&[usize; 2], &u64)| Some((*places.get(&pair[0])?, *places.get(&pair[1])?, count as f64));
        let fitted = fit(league.len(), &self.wins.iter().filter_map(within).collect::<Vec<_>>());
        let standing = |(model, [wins, losses]): (usize, [u64; 2])| {
            let rating = match places.get(&model).map(|&place| fitted[place]) {
                Some((strength, variance)) => {
                    Ok(Rating { points: anchor_points + POINTS * strength, margin: SPREAD * POINTS * variance.sqrt() })
                }
                None if losses == 0 => Err(Unrated::Unbeaten),
                None if wins == 0 => Err(Unrated::Winless),
                None => Err(Unrated::Unconnected),
            };
            Standing { name: self.names[model].clone(), battles: wins + losses, wins, rating }
        };
        Ok(totals.iter().copied().enumerate().map(standing).collect())
    }
}

/// Each model's log-strength and its variance, by Newton's method. The last model's is held at zero.
fn fit(models: usize, wins: &[(usize, usize, f64)]) -> Vec<(f64, f64)> {
    let likelihood = |strengths: &[f64]| -> f64 {
        wins.iter().map(|&(winner, loser, count)| -count * (strengths[loser] - strengths[winner]).exp().ln_1p()).sum()
    };
    let (mut strengths, free) = (vec![0.0_f64; models], models.saturating_sub(1));
    loop {
        let (mut step, mut information) = (vec![0.0; models], Vec::from_iter((1..=models).map(|len| vec![0.0; len])));
        for &(winner, loser, count) in wins {
            let upset = 1.0 / (1.0 + (strengths[winner] - strengths[loser]).exp());
            let weight = count * upset * (1.0 - upset);
            step[winner] += count * upset;
            step[loser] -= count * upset;
            information[winner][winner] += weight;
            information[loser][loser] += weight;
            information[winner.max(loser)][winner.min(loser)] -= weight;
        }
        information.truncate(free);
        let information = Cholesky::of(information);
        step[free..].fill(0.0);
        information.solve(&mut step[..free]);

        // The step is halved until it helps. Once none that matters does, this is the maximum.
        let (before, longest) = (likelihood(&strengths), step.iter().fold(0.0, |most, step| step.abs().max(most)));
        let shares = (0..60).map(|halvings| 0.5_f64.powi(halvings)).take_while(|share| share * longest > 1e-7);
        let moved = |share: f64| Vec::from_iter(strengths.iter().zip(&step).map(|(from, step)| from + share * step));
        match shares.map(moved).find(|moved| likelihood(moved) > before) {
            Some(better) => strengths = better,
            None => {
                let variances = (0..free).map(|model| information.diagonal_of_inverse(model)).chain([0.0]);
                return strengths.into_iter().zip(variances).collect();
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn battles(results: &[(&str, &str, usize)]) -> Battles {
        let mut battles = Battles::default();
        results.iter().for_each(|&(winner, loser, count)| (0..count).for_each(|_| battles.add(winner, loser)));
        battles
    }

    #[test]
    fn two_models_get_the_closed_form() {
        let standings = battles(&[("a", "b", 1000), ("b", "a", 100)]).standings(Some("b"), 1200.0).unwrap();
        let [a, b] = [0, 1].map(|model| standings[model].rating.unwrap());
        assert!((a.points - 1600.0).abs() < 1e-3 && b.points == 1200.0 && b.margin == 0.0, "{standings:?}");
        assert!((a.margin - 1.96 * 173.718 * (1.0 / 1000.0 + 1.0 / 100.0_f64).sqrt()).abs() < 0.01, "{a:?}");
    }

    #[test]
    fn known_strengths_are_recovered_and_the_intervals_cover_them() {
        let (mut rng, mut covered, mut rated) = (fastrand::Rng::with_seed(1), 0, 0);
        for _ in 0..40 {
            let truth: Vec<f64> = (0..25).map(|_| 900.0 + 500.0 * rng.f64()).collect();
            let mut battles = Battles::default();
            for _ in 0..25_000 {
                let [a, b] = [(); 2].map(|()| rng.usize(..truth.len()));
                let a_wins = rng.f64() < 1.0 / (1.0 + 10f64.powf((truth[b] - truth[a]) / 400.0));
                let [winner, loser] = if a_wins { [a, b] } else { [b, a] }.map(|model| model.to_string());
                battles.add(&winner, &loser);
            }
            for standing in battles.standings(Some("0"), truth[0]).unwrap().iter().filter(|row| row.name != "0") {
                let Rating { points, margin } = standing.rating.unwrap();
                let miss = (points - truth[standing.name.parse::<usize>().unwrap()]).abs();
                assert!(miss < 60.0 && margin < 35.0, "{standing:?} is {miss} off");
                (covered, rated) = (covered + usize::from(miss <= margin), rated + 1);
            }
        }
        assert!((0.91..0.985).contains(&(covered as f64 / rated as f64)), "{covered} of {rated}");
    }

    #[test]
    fn what_has_no_finite_rating_is_flagged() {
        let linked = [("a", "b", 3), ("b", "c", 2), ("c", "a", 1), ("top", "a", 5), ("b", "bottom", 5)];
        let apart = [("x", "y", 50), ("y", "x", 50), ("x", "c", 1)];
        let standings = battles(&[&linked[..], &apart].concat()).standings(None, 1000.0).unwrap();
        let flags: Vec<_> = standings.iter().map(|row| row.rating.err()).collect();
        let [unbeaten, winless, unconnected] = [Unrated::Unbeaten, Unrated::Winless, Unrated::Unconnected].map(Some);
        assert_eq!(flags, [None, None, None, unbeaten, winless, unconnected, unconnected]);
        assert!(Battles::default().standings(None, 1000.0).unwrap().is_empty());
    }

    #[test]
    fn a_long_chain_of_lopsided_results_converges() {
        let names: Vec<_> = (0..200).map(|model| model.to_string()).collect();
        let results: Vec<_> = names.array_windows().flat_map(|[a, b]| [(&**a, &**b, 1), (&**b, &**a, 100)]).collect();
        let standings = battles(&results).standings(Some("0"), 0.0).unwrap();
        assert!((standings[199].rating.unwrap().points - 199.0 * 800.0).abs() < 0.1, "{:?}", standings[199]);
    }
}
