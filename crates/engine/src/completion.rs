//! What a request gets back.

use std::time::Duration;

use mkml_model::{Sample, TokenId, TokenLogprob};

#[derive(Debug)]
pub struct Completion {
    /// From the prompt's second token on, if they were asked for.
    pub prompt_scores: Scores,
    /// In the order of their random streams.
    pub replies: Vec<Reply>,
    pub queue_time: Duration,
    pub prefill_time: Duration,
    pub decode_time: Duration,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Reply {
    /// Without special tokens, and cut before a stop word.
    pub text: String,
    /// Every token that was generated, the ending one included.
    pub scores: Scores,
    pub finish: Finish,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Finish {
    Stop,
    Length,
}

impl Finish {
    pub fn name(self) -> &'static str {
        if self == Self::Stop { "stop" } else { "length" }
    }
}

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum Failure {
    #[error("the model's logits are not finite")]
    NotFinite,
    #[error("the device failed: {0}")]
    Device(String),
}

/// Tokens with their raw log-probabilities.
#[derive(Clone, Debug, PartialEq)]
pub struct Scores {
    pub tokens: Vec<TokenId>,
    pub logprobs: Vec<f32>,
    top: Vec<TokenLogprob>,
    top_width: usize,
}

impl Scores {
    pub(crate) fn with_capacity(tokens: usize, top_width: usize) -> Self {
        let top = Vec::with_capacity(tokens * top_width);
        Self { tokens: Vec::with_capacity(tokens), logprobs: Vec::with_capacity(tokens), top, top_width }
    }

    pub(crate) fn push(&mut self, sample: &Sample) {
        self.tokens.push(sample.chosen.token);
        self.logprobs.push(sample.chosen.logprob);
        self.top.extend(&sample.top[..self.top_width]);
    }

    /// The likeliest tokens at one position.
    pub fn top(&self, index: usize) -> &[TokenLogprob] {
        &self.top[index * self.top_width..][..self.top_width]
    }
}

impl Reply {
    pub fn mean_logprob(&self) -> f32 {
        self.scores.logprobs.iter().sum::<f32>() / self.scores.logprobs.len().max(1) as f32
    }
}

impl Completion {
    /// Puts the best reply first, by mean log-probability. A blank reply never beats another.
    pub fn rank(&mut self) {
        let blank = |reply: &Reply| reply.text.trim().is_empty();
        self.replies.sort_by(|a, b| blank(a).cmp(&blank(b)).then(b.mean_logprob().total_cmp(&a.mean_logprob())));
    }
}
