//! Sampling by a full sort.

use std::collections::BTreeSet;

use bytemuck::Zeroable;

use crate::{Sample, SampleParams, Step, TokenId, TokenLogprob};

pub(super) fn sample(logits: &[f32], draw: &SampleParams, step: &Step) -> Sample {
    let largest = f64::from(logits.iter().copied().fold(f32::NEG_INFINITY, f32::max));
    let log_total = largest + logits.iter().map(|&logit| (f64::from(logit) - largest).exp()).sum::<f64>().ln();
    let scored = |id: usize| TokenLogprob { token: id as TokenId, logprob: (f64::from(logits[id]) - log_total) as f32 };

    let token = if draw.forced == SampleParams::FREE { choose(logits, draw, step) } else { draw.forced as usize };
    let mut sample = Sample { chosen: scored(token), ..Sample::zeroed() };
    if draw.top_logprobs > 0 {
        let likeliest = ranking(logits).into_iter().take(draw.top_logprobs as usize);
        sample.top.iter_mut().zip(likeliest).for_each(|(top, token)| *top = scored(token));
    }
    sample
}

fn edited(logits: &[f32], draw: &SampleParams, step: &Step) -> Vec<f32> {
    let is_allowed = |token| draw.mask.range().is_empty() || step.mask_has(draw.mask, token);
    let mut logits = Vec::from_iter(
        (0..).zip(logits).map(|(token, &logit)| if is_allowed(token) { logit } else { f32::NEG_INFINITY }),
    );
    for bias in &step.biases[draw.biases.range()] {
        logits[bias.token as usize] += bias.bias;
    }
    let [prompt, reply] = step.penalized_by(draw);
    for token in BTreeSet::from_iter(prompt.iter().chain(reply)) {
        let count = reply.iter().filter(|&other| other == token).count();
        logits[*token as usize] = draw.penalties.apply(logits[*token as usize], count as u32);
    }
    for edit in &step.biases[draw.edits.range()] {
        logits[edit.token as usize] += edit.bias;
    }
    logits
}

/// Of the logits that are not banned.
fn standard_deviation(logits: &[f32]) -> f64 {
    let values = Vec::from_iter(logits.iter().filter(|logit| logit.is_finite()).map(|&logit| f64::from(logit)));
    let mean = values.iter().sum::<f64>() / values.len() as f64;
    (values.iter().map(|value| (value - mean).powi(2)).sum::<f64>() / values.len() as f64).sqrt()
}

fn choose(logits: &[f32], draw: &SampleParams, step: &Step) -> usize {
    let logits = edited(logits, draw, step);
    let mut kept = ranking(&logits);
    let best = kept[0];
    let weight = |token: usize| f64::from((logits[token] - logits[best]) * draw.inverse_temperature).exp();

    if draw.top_n_sigma > 0.0 {
        let reach = f64::from(draw.top_n_sigma) * standard_deviation(&logits);
        kept.retain(|&token| f64::from(logits[best] - logits[token]) <= reach);
    }
    kept.retain(|&token| weight(token) > 0.0 && weight(token) >= f64::from(draw.min_p));
    kept.truncate(draw.top_k as usize);
    let nucleus = f64::from(draw.top_p) * kept.iter().map(|&token| weight(token)).sum::<f64>();
    let mut sum = 0.0;
    let fills_nucleus = |&token: &usize| {
        sum += weight(token);
        sum >= nucleus
    };
    if let Some(last) = kept.iter().position(fills_nucleus) {
        kept.truncate(last + 1);
    }
    let likely = f64::from(draw.xtc_threshold) * kept.iter().map(|&token| weight(token)).sum::<f64>();
    let top_choices = kept.iter().take_while(|&&token| weight(token) >= likely).count().saturating_sub(1);
    let spared =
        Vec::from_iter(kept.drain(..top_choices).filter(|&token| step.mask_has(draw.spared, token as TokenId)));
    kept.extend(spared);
    let arrival = |token: usize| f64::from(draw.noise.delay(token as TokenId)) / weight(token);
    kept.into_iter().min_by(|&a, &b| arrival(a).total_cmp(&arrival(b))).unwrap_or(best)
}

/// Token ids from the highest logit down. The sort is stable, so ties go to the lower id.
fn ranking(logits: &[f32]) -> Vec<usize> {
    let mut tokens: Vec<usize> = (0..logits.len()).collect();
    // Adding zero makes -0 equal to +0.
    tokens.sort_by(|&a, &b| (logits[b] + 0.0).total_cmp(&(logits[a] + 0.0)));
    tokens
}
