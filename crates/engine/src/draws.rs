//! Turns a request's sampling parameters into the draws that a device understands.

use std::collections::BTreeMap;

use mkml_model::{LogitBias, Noise, Penalties, SampleParams, Span, Step, TokenId};

use crate::{Request, Sampling};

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
}

impl Draws {
    /// The `unknown` tokens are never drawn.
    pub fn new(request: &Request, unknown: &[TokenId]) -> Self {
        let Request { sampling, stop, .. } = request;
        let banning = |others: &[TokenId]| {
            let mut biases: BTreeMap<_, _> = sampling.logit_bias.clone();
            biases.extend(unknown.iter().chain(others).map(|&token| (token, f32::NEG_INFINITY)));
            biases.into_iter().map(|(token, bias)| LogitBias { token, bias }).collect()
        };
        let penalizes_prompt = sampling.repetition_penalty != 1.0;
        let mut prompt = if penalizes_prompt { request.prompt.clone() } else { Vec::new() };
        prompt.sort_unstable();
        prompt.dedup();
        Self {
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
        }
    }
}

pub(crate) struct StepDraws<'a> {
    draws: &'a Draws,
    biases: Span,
    early_biases: Span,
    prompt: Span,
}

impl StepDraws<'_> {
    /// Draws the token that follows a candidate's `reply`.
    pub fn push(&self, step: &mut Step, output: u32, candidate: usize, reply: &[TokenId]) {
        let Draws { params, seed, min_tokens, penalizes_reply, .. } = *self.draws;
        let penalized = step.push_penalized(if penalizes_reply { reply } else { &[] });
        step.draws.push(SampleParams {
            output,
            noise: Noise::new(seed, candidate, reply.len()),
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
