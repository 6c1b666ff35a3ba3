//! What a request gets back.

use std::ops::Range;
use std::time::Duration;

use mkml_model::{Sample, TokenId, TokenLogprob};

#[derive(Debug)]
pub enum Event {
    /// In a stream: the prompt has been read. With its scores, if they were asked for.
    Prefilled(Logprobs),
    /// In a stream: a candidate has new tokens that will stay.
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
    /// Cut short: by its length, or at a dead end of its grammar or its banned strings.
    Length,
    /// A safety model has flagged it, and its text is withheld.
    Flagged,
}

impl Finish {
    pub fn name(self) -> &'static str {
        match self {
            Self::Stop => "stop",
            Self::Length => "length",
            Self::Flagged => "content_filter",
        }
    }
}

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum Failure {
    #[error("the model's logits are not finite")]
    NotFinite,
    #[error("{field} cannot be enforced: {problem}")]
    Grammar { field: &'static str, problem: String },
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

    pub fn truncate(&mut self, tokens: usize) {
        self.tokens.truncate(tokens);
        self.logprobs.truncate(tokens);
        self.top.truncate(tokens * self.top_width);
    }

    pub(crate) fn part(&self, range: Range<usize>) -> Self {
        let top = self.top[range.start * self.top_width..range.end * self.top_width].into();
        Self { tokens: self.tokens[range.clone()].into(), logprobs: self.logprobs[range].into(), top, ..*self }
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
