//! What `mkml compare` reports of several runs over the same conversations.

mod display;
mod statistics;

use serde::{Deserialize, Deserializer, Serialize};

use self::statistics::{Estimate, chances, mean};
use crate::Error;

/// With fewer, one odd conversation can decide.
const FEWEST_TO_DECIDE: usize = 10;
/// A difference of zero would ask for infinitely many.
const MOST_TO_SUGGEST: usize = 1_000_000;

/// One submission under one set of settings.
pub struct Arm {
    pub name: String,
    /// By conversation, unless it was refused.
    pub turns: Vec<Option<Turn>>,
    pub seconds: f64,
}

/// Of an answer of `/chat`.
#[derive(Deserialize)]
pub struct Turn {
    /// Best first.
    candidates: Vec<Candidate>,
    usage: Usage,
}

#[derive(Deserialize)]
struct Candidate {
    score: f64,
    #[serde(rename = "text", deserialize_with = "count_characters")]
    characters: usize,
    finish_reason: String,
}

#[derive(Deserialize)]
struct Usage {
    completion_tokens: usize,
}

fn count_characters<'de, D: Deserializer<'de>>(deserializer: D) -> Result<usize, D::Error> {
    Ok(String::deserialize(deserializer)?.chars().count())
}

#[derive(Serialize)]
pub struct Comparison {
    reward_model: String,
    /// Those that every arm answered.
    conversations: usize,
    arms: Vec<Summary>,
}

#[derive(Serialize)]
struct Summary {
    name: String,
    /// At its own `best_of`.
    #[serde(flatten)]
    point: Point,
    /// Of the server's time, with several requests in flight.
    seconds_per_request: f64,
    cost_per_thousand: Option<f64>,
    /// Absent in the first arm.
    against_first: Option<Difference>,
    /// From best of 1 on.
    curve: Vec<Point>,
}

/// Of the winner, among so many candidates.
#[derive(Clone, Serialize)]
struct Point {
    best_of: usize,
    reward: Estimate,
    /// In reward, over best of 1.
    gain: Estimate,
    characters: f64,
    cut_share: f64,
    /// In a request, by all of its candidates.
    generated_tokens: f64,
}

#[derive(Serialize)]
struct Difference {
    reward: Estimate,
    verdict: Verdict,
    /// About how many would tell a difference of this size from none. Only if that is undecided.
    conversations_needed: Option<usize>,
}

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
enum Verdict {
    Better,
    Worse,
    /// In every conversation.
    Same,
    Undecided,
}

impl Comparison {
    pub fn new(reward_model: String, arms: &[Arm]) -> Result<Self, Error> {
        let common =
            Vec::from_iter((0..arms[0].turns.len()).filter(|&at| arms.iter().all(|arm| arm.turns[at].is_some())));
        if common.is_empty() {
            return Err(Error::NothingInCommon);
        }
        let mut first_rewards = None;
        let mut summaries = Vec::new();
        for arm in arms {
            let turns = Vec::from_iter(common.iter().filter_map(|&at| arm.turns[at].as_ref()));
            let curve = Vec::from_iter((1..=turns[0].candidates.len()).map(|best_of| Point::of(&turns, best_of)));
            let rewards = winners(&turns, curve.len(), |candidate| candidate.score);
            summaries.push(Summary {
                name: arm.name.clone(),
                point: curve[curve.len() - 1].clone(),
                seconds_per_request: arm.seconds / arm.turns.iter().flatten().count() as f64,
                cost_per_thousand: None,
                against_first: first_rewards.as_deref().map(|first| Difference::of(&rewards, first)),
                curve,
            });
            first_rewards.get_or_insert(rewards);
        }
        Ok(Self { reward_model, conversations: common.len(), arms: summaries })
    }

    /// For a server that costs so much an hour.
    pub fn set_price(&mut self, hourly: f64) {
        self.arms.iter_mut().for_each(|arm| arm.cost_per_thousand = Some(hourly / 3.6 * arm.seconds_per_request));
    }
}

/// In each turn, the winner's value on average over all subsets of `best_of` candidates.
fn winners(turns: &[&Turn], best_of: usize, value: fn(&Candidate) -> f64) -> Vec<f64> {
    let expected = |Turn { candidates, .. }: &Turn| {
        chances(candidates.len(), best_of).zip(candidates).map(|(chance, candidate)| chance * value(candidate)).sum()
    };
    turns.iter().copied().map(expected).collect()
}

impl Point {
    fn of(turns: &[&Turn], best_of: usize) -> Self {
        let rewards = |best_of| winners(turns, best_of, |candidate| candidate.score);
        let tokens = |turn: &&Turn| (best_of * turn.usage.completion_tokens) as f64 / turn.candidates.len() as f64;
        Self {
            best_of,
            reward: Estimate::of(&rewards(best_of)),
            gain: Estimate::paired(&rewards(best_of), &rewards(1)),
            characters: mean(&winners(turns, best_of, |candidate| candidate.characters as f64)),
            cut_share: mean(&winners(turns, best_of, |candidate| f64::from(candidate.finish_reason == "length"))),
            generated_tokens: mean(&Vec::from_iter(turns.iter().map(tokens))),
        }
    }
}

impl Difference {
    fn of(rewards: &[f64], first: &[f64]) -> Self {
        let reward = Estimate::paired(rewards, first);
        let verdict = match reward.low.zip(reward.high) {
            _ if rewards == first => Verdict::Same,
            Some((low, _)) if low > 0.0 && rewards.len() >= FEWEST_TO_DECIDE => Verdict::Better,
            Some((_, high)) if high < 0.0 && rewards.len() >= FEWEST_TO_DECIDE => Verdict::Worse,
            _ => Verdict::Undecided,
        };
        // An interval shrinks with the root of the count.
        let needed = reward.margin().map_or(0.0, |margin| rewards.len() as f64 * (margin / reward.mean).powi(2));
        let needed = (needed.ceil() as usize).clamp(FEWEST_TO_DECIDE, MOST_TO_SUGGEST);
        Self { reward, verdict, conversations_needed: Some(needed).filter(|_| verdict == Verdict::Undecided) }
    }
}
