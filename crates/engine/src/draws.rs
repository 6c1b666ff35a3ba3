//! Turns a request's sampling parameters into the draws that a device understands.

use std::collections::BTreeMap;

use mkml_model::{LogitBias, Noise, Penalties, SampleParams, Span, Step, TokenId};

use crate::candidate::Candidate;
use crate::tokens::{Tokens, allow};
use crate::{Request, Sampling};

/// An id that no model has, whose noise decides whether XTC acts.
const XTC_COIN: TokenId = TokenId::MAX - 1;

/// What a request's draws have in common.
pub(crate) struct Draws {
    params: SampleParams,
    seed: u64,
    biases: Vec<LogitBias>,
    /// Until a reply has `min_tokens`, these biases hold instead. They ban its stop tokens too.
    early_biases: Vec<LogitBias>,
    min_tokens: usize,
    /// Each of the prompt's tokens once, if they are penalized.
    prompt: Vec<TokenId>,
    penalizes_reply: bool,
    xtc_probability: f32,
    /// A mask of the newlines and the stop tokens, without which XTC would make replies run on.
    spared: Vec<u32>,
}

impl Draws {
    pub fn new(request: &Request, tokens: &Tokens) -> Self {
        let Request { sampling, stop, .. } = request;
        let banning = |others: &[TokenId]| {
            let mut biases: BTreeMap<_, _> = sampling.logit_bias.clone();
            biases.extend(tokens.unknown.iter().chain(others).map(|&token| (token, f32::NEG_INFINITY)));
            biases.into_iter().map(|(token, bias)| LogitBias { token, bias }).collect()
        };
        let penalizes_prompt = sampling.repetition_penalty != 1.0;
        let mut prompt = if penalizes_prompt { request.prompt.clone() } else { Vec::new() };
        prompt.sort_unstable();
        prompt.dedup();
        let mut spared = Vec::new();
        if sampling.xtc_probability > 0.0 {
            spared.clone_from(&tokens.newlines);
            stop.tokens.iter().for_each(|&token| allow(&mut spared, token));
        }
        Self {
            xtc_probability: sampling.xtc_probability,
            spared,
            params: params(sampling, request.top_logprobs),
            seed: request.seed,
            biases: banning(&[]),
            early_biases: if stop.min_tokens > 0 { banning(&stop.tokens) } else { Vec::new() },
            min_tokens: stop.min_tokens,
            prompt,
            penalizes_reply: penalizes_prompt || sampling.presence_penalty != 0.0 || sampling.frequency_penalty != 0.0,
        }
    }

    /// Gives a step the lists that the candidates share.
    pub fn begin(&self, step: &mut Step) -> StepDraws<'_> {
        StepDraws {
            draws: self,
            biases: step.push_biases(&self.biases),
            early_biases: step.push_biases(&self.early_biases),
            prompt: step.push_penalized(&self.prompt),
            spared: step.push_mask(&self.spared),
        }
    }
}

pub(crate) struct StepDraws<'a> {
    draws: &'a Draws,
    biases: Span,
    early_biases: Span,
    prompt: Span,
    spared: Span,
}

impl StepDraws<'_> {
    /// Draws the token that follows the first `length` of a candidate's tokens.
    pub fn push(&self, step: &mut Step, output: u32, index: usize, candidate: &mut Candidate, length: usize) {
        let Draws { params, seed, min_tokens, penalizes_reply, xtc_probability, .. } = *self.draws;
        let reply = &candidate.tokens[..length];
        let noise = Noise::new(seed, index, length | (candidate.rewinds as usize) << 32);
        let edits = candidate.processors.edits(reply);
        let mask = step.push_mask(&edits.mask);
        let edits = step.push_biases(&edits.biases);
        let penalized = step.push_penalized(if penalizes_reply { reply } else { &[] });
        step.draws.push(SampleParams {
            output,
            noise,
            edits,
            mask,
            xtc_threshold: if noise.uniform(XTC_COIN) < xtc_probability { params.xtc_threshold } else { 1.0 },
            spared: self.spared,
            biases: if reply.len() < min_tokens { self.early_biases } else { self.biases },
            penalties: Penalties { prompt: self.prompt, reply: penalized, ..params.penalties },
            ..params
        });
    }
}

/// A draw without its row, noise or lists.
fn params(sampling: &Sampling, top_logprobs: usize) -> SampleParams {
    let plain = SampleParams::unfiltered(0, Noise::default());
    SampleParams {
        inverse_temperature: sampling.temperature.abs().recip().clamp(1e-30, 1e30),
        min_p: sampling.min_p,
        top_k: match sampling.top_k {
            _ if sampling.temperature == 0.0 => 1,
            ..=0 => u32::MAX,
            top_k => top_k.try_into().unwrap_or(u32::MAX),
        },
        top_p: sampling.top_p,
        top_n_sigma: sampling.top_n_sigma,
        // Above a half, no two tokens can reach it.
        xtc_threshold: if sampling.xtc_threshold > 0.5 { 1.0 } else { sampling.xtc_threshold },
        top_logprobs: top_logprobs as u32,
        penalties: Penalties {
            repetition: sampling.repetition_penalty.clamp(1e-30, 1e30),
            presence: sampling.presence_penalty,
            frequency: sampling.frequency_penalty,
            ..plain.penalties
        },
        ..plain
    }
}
