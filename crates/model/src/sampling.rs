//! What to sample from a row of logits, and what comes back.

use bytemuck::{Pod, Zeroable};

use crate::{Noise, Span, TokenId};

pub const MAX_TOP_LOGPROBS: usize = 20;

/// A request for one token. The order is edits, temperature, `min_p`, `top_k`, `top_p`.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct SampleParams {
    /// Index into the step's outputs. Candidates' first tokens share one.
    pub output: u32,
    /// A token to score in place of sampling, or [`SampleParams::FREE`].
    pub forced: TokenId,
    /// Positive and finite. Argmax is `top_k` 1.
    pub inverse_temperature: f32,
    pub min_p: f32,
    /// At least 1. Ties go to the lower id.
    pub top_k: u32,
    pub top_p: f32,
    pub noise: Noise,
    /// How many of the likeliest tokens to report.
    pub top_logprobs: u32,
    /// The request's edits, then the candidate's. A token appears at most once in each.
    pub edits: [Span; 2],
}

impl SampleParams {
    pub const FREE: TokenId = TokenId::MAX;

    /// Samples from the model's own distribution.
    pub fn unfiltered(output: u32, noise: Noise) -> Self {
        Self {
            output,
            forced: Self::FREE,
            inverse_temperature: 1.0,
            min_p: 0.0,
            top_k: u32::MAX,
            top_p: 1.0,
            noise,
            top_logprobs: 0,
            edits: [Span::default(); 2],
        }
    }
}

/// A change to one token's logit. Bias, bans and all three penalties take this form.
#[derive(Clone, Copy, Debug, PartialEq, Pod, Zeroable)]
#[repr(C)]
pub struct LogitEdit {
    pub token: TokenId,
    /// Added first. Negative infinity bans the token.
    pub bias: f32,
    /// Then divides a positive logit, and multiplies a negative one.
    pub repetition: f32,
    /// Subtracted last.
    pub penalty: f32,
}

impl LogitEdit {
    pub fn none(token: TokenId) -> Self {
        Self { token, bias: 0.0, repetition: 1.0, penalty: 0.0 }
    }

    /// Saturates, so that only a ban gives an infinite logit.
    pub fn apply(&self, logit: f32) -> f32 {
        let biased = logit + self.bias;
        if biased == f32::NEG_INFINITY {
            return biased;
        }
        let scaled = if biased > 0.0 { biased / self.repetition } else { biased * self.repetition };
        (scaled - self.penalty).clamp(-1e30, 1e30)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Pod, Zeroable)]
#[repr(C)]
pub struct TokenLogprob {
    pub token: TokenId,
    /// Of the raw model, before any edit or filter. Not finite if the logits were not.
    pub logprob: f32,
}

#[derive(Clone, Copy, Debug, PartialEq, Pod, Zeroable)]
#[repr(C)]
pub struct Sample {
    pub chosen: TokenLogprob,
    /// The first [`SampleParams::top_logprobs`] are filled in, likeliest first.
    pub top: [TokenLogprob; MAX_TOP_LOGPROBS],
}
