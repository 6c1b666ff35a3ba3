//! What a request gets back.

use std::time::Duration;

use mkml_model::{Sample, TokenId, TokenLogprob};

#[derive(Debug)]
pub enum Event {
    /// In a stream: the prompt has been read. With its scores, if they were asked for.
    Prefilled(Logprobs),
    /// In a stream: a candidate has a new token.
    Grew(Delta),
    Finished(Result<Completion, Failure>),
}

#[derive(Debug)]
pub struct Delta {
    pub candidate: usize,
    /// What is now sure to be in the reply. Text that may be the start of a stop word comes later, or never.
    pub text: String,
    pub scores: Logprobs,
    pub finish: Option<Finish>,
}

#[derive(Debug)]
pub struct Completion {
    pub prompt_tokens: usize,
    /// Those of them that were not computed again.
    pub cached_tokens: usize,
    /// From the prompt's second token on, if they were asked for.
    pub prompt_scores: Logprobs,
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
    pub scores: Logprobs,
    pub finish: Finish,
    /// From the request's submission to the reply's end.
    pub time: Duration,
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
pub struct Logprobs {
    pub tokens: Vec<TokenId>,
    pub logprobs: Vec<f32>,
    top: Vec<TokenLogprob>,
    top_width: usize,
}

impl Logprobs {
    pub(crate) fn with_capacity(tokens: usize, top_width: usize) -> Self {
        let top = Vec::with_capacity(tokens * top_width);
        Self { tokens: Vec::with_capacity(tokens), logprobs: Vec::with_capacity(tokens), top, top_width }
    }

    pub(crate) fn push(&mut self, sample: &Sample) {
        self.tokens.push(sample.chosen.token);
        self.logprobs.push(sample.chosen.logprob);
        self.top.extend(&sample.top[..self.top_width]);
    }

    /// Only the newest token, if there is one.
    pub(crate) fn last(&self) -> Self {
        let first = self.tokens.len().saturating_sub(1);
        let top = self.top[first * self.top_width..].into();
        Self { tokens: self.tokens[first..].into(), logprobs: self.logprobs[first..].into(), top, ..*self }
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
    /// Over all candidates.
    pub fn generated_tokens(&self) -> usize {
        self.replies.iter().map(|reply| reply.scores.tokens.len()).sum()
    }
}
