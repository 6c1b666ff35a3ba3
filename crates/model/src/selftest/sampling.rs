//! Checks of sampling, with every filter and penalty.

use fastrand::Rng;

use super::harness::{Check, Pair, plain_step};
use crate::{
    Buffer, Device, LogitBias, MAX_TOP_LOGPROBS, Noise, Penalties, Result, Sample, SampleParams, Step, TokenLogprob,
    random,
};

const ROWS: usize = 3;
/// A device's rounding may swap two tokens whose arrivals are within this share of each other.
const DEAD_HEAT: f32 = 2e-5;

fn draws(rng: &mut Rng, step: &mut Step, vocabulary: u32) {
    let biases = [(3, f32::NEG_INFINITY), (vocabulary - 1, 9.0)].map(|(token, bias)| LogitBias { token, bias });
    let biases = step.push_biases(&biases);
    let prompt = step.push_penalized(&[8, vocabulary - 1]);
    let reply = step.push_penalized(&[20, 3, 8, 20]);
    let penalties = Penalties { repetition: 1.3, presence: 0.4, frequency: 0.3, prompt, reply };
    let edits = step.push_biases(&[(8, -2.5), (20, f32::NEG_INFINITY)].map(|(token, bias)| LogitBias { token, bias }));
    // It stops short of a long vocabulary's end.
    let mask = step.push_mask(&Vec::from_iter((0..vocabulary.div_ceil(33)).map(|_| rng.u32(..) & !8)));
    let spared = step.push_mask(&[1 << 8]);
    let plain = SampleParams::unfiltered(0, Noise::default());
    let settings = [
        plain,
        SampleParams { top_k: 1, top_logprobs: MAX_TOP_LOGPROBS as u32, ..plain },
        SampleParams { top_k: 40, ..plain },
        SampleParams { top_k: 700, inverse_temperature: 0.2, ..plain },
        SampleParams { top_p: 0.6, ..plain },
        SampleParams { top_p: 1e-9, top_logprobs: 2, ..plain },
        SampleParams { min_p: 0.05, ..plain },
        SampleParams { top_k: 80, top_p: 0.93, min_p: 0.025, inverse_temperature: 1.4, biases, penalties, ..plain },
        SampleParams { inverse_temperature: 1e30, biases, penalties, ..plain },
        // A token's count decides the winner: once is too few to pass the bias.
        SampleParams {
            top_k: 1,
            biases,
            penalties: Penalties { frequency: -6.0, repetition: 1.0, ..penalties },
            ..plain
        },
        SampleParams { top_k: 2, mask, edits, biases, penalties, ..plain },
        SampleParams { top_n_sigma: 0.37, inverse_temperature: 0.01, top_p: 0.9, mask, ..plain },
        SampleParams { top_k: 5, xtc_threshold: 0.07, spared, ..plain },
        SampleParams { xtc_threshold: 0.3, inverse_temperature: 50.0, ..plain },
        SampleParams { forced: 17, top_logprobs: 1, ..plain },
    ];
    for output in 0..ROWS as u32 {
        step.draws.extend(settings.map(|draw| SampleParams { output, noise: Noise::new(rng.u64(..), 0, 0), ..draw }));
    }
}

/// A peaked row, a flat one, and one full of ties. Padding is large, and must never be drawn.
fn logits(rng: &mut Rng, vocabulary: usize, width: usize) -> Vec<f32> {
    let mut logits = random::floats(rng, ROWS * width, 1.0);
    for (index, row) in logits.chunks_mut(width).enumerate() {
        match index {
            0 => row.iter_mut().for_each(|logit| *logit = -2.0 * logit.abs().max(1e-9).ln() - 20.0),
            1 => row.iter_mut().for_each(|logit| *logit *= 3.0),
            _ => row.iter_mut().for_each(|logit| *logit = (*logit * 4.0).round()),
        }
        let largest = row.iter().copied().fold(f32::MIN, f32::max);
        [3, 8, 20].into_iter().for_each(|token| row[token] = largest);
        row[vocabulary..].fill(100.0);
    }
    logits
}

fn is_dead_heat(draw: &SampleParams, a: TokenLogprob, b: TokenLogprob) -> bool {
    let lead = (draw.noise.delay(b.token) / draw.noise.delay(a.token)).ln();
    a.token == b.token || (lead + (a.logprob - b.logprob) * draw.inverse_temperature).abs() < DEAD_HEAT
}

pub(super) fn checks<D: Device>(pair: &mut Pair<D>) -> Result<Vec<Check>> {
    fn sample<D: Device>(device: &mut D, step: &Step, logits: &[f32]) -> Result<Vec<Sample>> {
        device.write(Buffer::Logits, logits)?;
        device.execute(step, false, |device| device.sample(step))?;
        Ok(device.samples()?.into())
    }

    let width = Buffer::Logits.width(&pair.shape);
    let logits = logits(&mut pair.rng, pair.shape.vocabulary, width);
    let mut step = plain_step(&[0; ROWS]);
    draws(&mut pair.rng, &mut step, pair.shape.vocabulary as u32);
    if pair.is_quick {
        step.draws.retain(|draw| draw.output == 0);
    }
    let actual = sample(pair.device, &step, &logits)?;
    let expected = sample(&mut pair.reference, &step, &logits)?;

    let mut wrong_tokens = step.draws.len().abs_diff(actual.len());
    let mut logprob_error = 0.0f32;
    for ((draw, actual), expected) in step.draws.iter().zip(&actual).zip(&expected) {
        let row = &logits[draw.output as usize * width..][..width];
        let log_total = row[expected.chosen.token as usize] - expected.chosen.logprob;
        let top = &actual.top[..draw.top_logprobs as usize];
        wrong_tokens += usize::from(!is_dead_heat(draw, actual.chosen, expected.chosen));
        wrong_tokens += top.iter().zip(&expected.top).filter(|(ours, theirs)| ours.token != theirs.token).count();
        for scored in top.iter().chain([&actual.chosen]) {
            let gap = row.get(scored.token as usize).map_or(f32::NAN, |logit| scored.logprob - (logit - log_total));
            logprob_error = if gap.is_nan() { f32::INFINITY } else { logprob_error.max(gap.abs()) };
        }
    }
    Ok(vec![
        Check { name: "sampled tokens that differ".into(), error: wrong_tokens as f32, tolerance: 0.0 },
        Check { name: "log-probabilities".into(), error: logprob_error, tolerance: 1e-4 },
    ])
}
