//! Bradley-Terry ratings: the strengths under which the battles are likeliest.

use std::collections::HashMap;
use std::f64::consts::LN_10;

use serde::Serialize;

use crate::battles::Totals;
use crate::fit::{Estimate, Wins, fit};
use crate::{Battles, Error};

/// The intervals take memory by the square of this, and time by its cube.
const MOST_MODELS: usize = 10_000;
/// A lead of 400 points is odds of ten to one.
const POINTS: f64 = 400.0 / LN_10;
/// Standard errors either side of a 95% interval.
const SPREAD: f64 = 1.959_964;

#[derive(Debug)]
pub struct Standing {
    pub name: String,
    pub totals: Totals,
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
        let league = self.rated_league(anchor, &totals);
        if league.len() > MOST_MODELS {
            return Err(Error::TooManyModels { linked: league.len(), most: MOST_MODELS });
        }
        let estimates = self.estimates(&league);

        let standing = |(model, totals): (usize, &Totals)| {
            let rating = match estimates.get(&model) {
                Some(estimate) => Ok(Rating {
                    points: anchor_points + POINTS * estimate.log_strength,
                    margin: SPREAD * POINTS * estimate.variance.sqrt(),
                }),
                None if totals.wins == totals.battles() => Err(Unrated::Unbeaten),
                None if totals.losses == totals.battles() => Err(Unrated::Winless),
                None => Err(Unrated::Unconnected),
            };
            Standing { name: self.names[model].clone(), totals: *totals, rating }
        };
        Ok(totals.iter().enumerate().map(standing).collect())
    }

    /// The models that get a rating, with the anchor last.
    fn rated_league(&self, anchor: Option<usize>, totals: &[Totals]) -> Vec<usize> {
        let rank = |&model: &usize| (Some(model) == anchor, totals[model].battles(), &self.names[model]);
        let mut leagues = self.leagues();
        for league in &mut leagues {
            league.sort_by_key(rank);
        }
        let preference =
            |league: &Vec<usize>| (league.last() == anchor.as_ref(), league.len(), league.last().map(rank));
        leagues.into_iter().max_by_key(preference).filter(|league| league.len() > 1).unwrap_or_default()
    }

    /// By model, from the battles within the league.
    fn estimates(&self, league: &[usize]) -> HashMap<usize, Estimate> {
        let places: HashMap<_, _> = league.iter().enumerate().map(|(place, &model)| (model, place)).collect();
        let within = |([winner, loser], count): ([usize; 2], f64)| {
            Some(Wins { winner: *places.get(&winner)?, loser: *places.get(&loser)?, count })
        };
        let wins: Vec<_> = self.wins().into_iter().filter_map(within).collect();
        league.iter().copied().zip(fit(league.len(), &wins)).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::battles::Outcome;

    const WIN: Outcome = Outcome::Win { reward_agrees: None };

    fn battles(results: &[(&str, &str, u64)]) -> Battles {
        let mut battles = Battles::default();
        results.iter().for_each(|&(winner, loser, count)| battles.add([winner, loser], WIN, count));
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
    fn a_tie_is_half_a_win_for_each() {
        let mut tied = battles(&[("a", "b", 9)]);
        tied.add(["b", "a"], Outcome::Tie, 2);
        let standings = tied.standings(Some("b"), 0.0).unwrap();
        assert!((standings[0].rating.unwrap().points - 400.0).abs() < 1e-3 && standings[1].totals.battles() == 11);
    }

    #[test]
    fn known_strengths_are_recovered_and_the_intervals_cover_them() {
        let mut rng = fastrand::Rng::with_seed(1);
        let mut covered = 0;
        let mut rated = 0;
        for _ in 0..40 {
            let truth: Vec<f64> = (0..25).map(|_| 900.0 + 500.0 * rng.f64()).collect();
            let mut battles = Battles::default();
            for _ in 0..25_000 {
                let [a, b] = [(); 2].map(|()| rng.usize(..truth.len()));
                let a_wins = rng.f64() < 1.0 / (1.0 + 10f64.powf((truth[b] - truth[a]) / 400.0));
                let [winner, loser] = if a_wins { [a, b] } else { [b, a] }.map(|model| model.to_string());
                battles.add([&winner, &loser], WIN, 1);
            }
            for standing in battles.standings(Some("0"), truth[0]).unwrap().iter().filter(|row| row.name != "0") {
                let Rating { points, margin } = standing.rating.unwrap();
                let miss = (points - truth[standing.name.parse::<usize>().unwrap()]).abs();
                assert!(miss < 60.0 && margin < 35.0, "{standing:?} is {miss} off");
                covered += usize::from(miss <= margin);
                rated += 1;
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
        // The links are independent, so their variances add up.
        let margin = SPREAD * POINTS * (199.0 * (1.0 + 1.0 / 100.0_f64)).sqrt();
        assert!((standings[199].rating.unwrap().margin - margin).abs() < 0.1, "{:?}", standings[199]);
    }
}
