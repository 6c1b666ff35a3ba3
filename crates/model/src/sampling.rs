//! What to sample from a row of logits, and what comes back.

use bytemuck::{Pod, Zeroable};

use crate::{Noise, Span, TokenId};

pub const MAX_TOP_LOGPROBS: usize = 20;

/// A request for one token. The order is the mask, biases, penalties, edits, top-n-sigma, temperature, `min_p`, `top_k`,
/// `top_p`, XTC.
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
    /// Among the step's biases, in rising order of token.
    pub biases: Span,
    pub penalties: Penalties,
    /// Further biases, which come after the penalties.
    pub edits: Span,
    /// Among the step's masks, a bit for each token that may be drawn. Empty allows all.
    pub mask: Span,
    /// Drops the logits that are more than so many standard deviations below the highest. Off unless positive.
    pub top_n_sigma: f32,
    /// Of the kept tokens that are at least this likely, drops all but the least likely. Off from 1.
    pub xtc_threshold: f32,
    /// Among the masks, the tokens that XTC never drops.
    pub spared: Span,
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
            biases: Span::default(),
            penalties: Penalties::zeroed(),
            edits: Span::default(),
            mask: Span::default(),
            top_n_sigma: 0.0,
            xtc_threshold: 1.0,
            spared: Span::default(),
        }
    }
}

/// Added to one token's logit. Negative infinity bans the token.
#[derive(Clone, Copy, Debug, PartialEq, Pod, Zeroable)]
#[repr(C)]
pub struct LogitBias {
    pub token: TokenId,
    pub bias: f32,
}

/// The device counts the tokens, so that a draw can be queued before the reply's last token is known.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Penalties {
    /// Divides a positive logit and multiplies a negative one, for a token of the prompt or the reply.
    pub repetition: f32,
    pub presence: f32,
    pub frequency: f32,
    /// Among the step's penalized tokens. Each comes once.
    pub prompt: Span,
    /// Likewise, with repeats. The last may be [`Row::DRAWN`](crate::Row::DRAWN), if the draw's row has that token.
    pub reply: Span,
}

impl Penalties {
    /// For a token that the reply has `count` times. It saturates, so that only a ban gives an infinite logit.
    pub fn apply(&self, logit: f32, count: u32) -> f32 {
        if logit == f32::NEG_INFINITY {
            return logit;
        }
        let scaled = if logit > 0.0 { logit / self.repetition } else { logit * self.repetition };
        let penalty = if count > 0 { self.presence + count as f32 * self.frequency } else { 0.0 };
        (scaled - penalty).clamp(-1e30, 1e30)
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
