//! Replies in order of merit.

use std::time::Duration;

use mkml_engine::Reply;

pub struct Ranked {
    /// The reward model's, or else the mean log-probability of the reply's tokens.
    pub score: f32,
    pub reply: Reply,
}

pub struct Ranking {
    /// Best first.
    pub candidates: Vec<Ranked>,
    pub time: Duration,
}

/// A request's ranked candidates, and what they cost.
pub struct Answer {
    /// Best first.
    pub candidates: Vec<Ranked>,
    pub prompt_tokens: usize,
    /// Those of the prompt's tokens that came from the cache.
    pub cached_tokens: usize,
    pub queue_time: Duration,
    pub prefill_time: Duration,
    pub decode_time: Duration,
    pub ranking_time: Duration,
}

/// A blank reply never beats another.
pub(crate) fn best_first(replies: Vec<Reply>, scores: Vec<f32>) -> Vec<Ranked> {
    let mut candidates: Vec<_> =
        scores.into_iter().zip(replies).map(|(score, reply)| Ranked { score, reply }).collect();
    let is_blank = |ranked: &Ranked| ranked.reply.text.trim().is_empty();
    candidates.sort_by(|a, b| is_blank(a).cmp(&is_blank(b)).then(b.score.total_cmp(&a.score)));
    candidates
}
