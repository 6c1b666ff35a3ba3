//! Sampling without sorting the vocabulary: vector scans find the few tokens that matter.

use std::cmp::Ordering;
use std::{iter, mem};

use bytemuck::Zeroable;
use mkml_model::{Noise, Result, Sample, SampleParams, Step, TokenId, TokenLogprob};

use crate::memory::Pages;
use crate::simd::Simd;

#[derive(Clone, Copy)]
struct Token {
    id: TokenId,
    /// A logit, and later a weight.
    value: f32,
}

/// One thread's scratch space.
pub(crate) struct Sampler {
    /// Padded with negative infinity to whole vectors.
    logits: Pages<f32>,
    kept: Vec<Token>,
    /// 1 for a token of the prompt, and 2 for each time that the reply has it. Zero between draws.
    counts: Pages<u32>,
}

impl Sampler {
    pub fn new(padded_vocabulary: usize) -> Result<Self> {
        let mut logits = Pages::zeroed(padded_vocabulary)?;
        logits.fill(f32::NEG_INFINITY);
        Ok(Self { logits, kept: Vec::with_capacity(padded_vocabulary), counts: Pages::zeroed(padded_vocabulary)? })
    }

    #[inline(always)]
    pub fn sample<S: Simd>(&mut self, simd: S, raw: &[f32], draw: &SampleParams, step: &Step) -> Sample {
        self.logits[..raw.len()].copy_from_slice(raw);
        let mut best = largest(simd, &self.logits);
        let log_total = mass(simd, &self.logits, best, 1.0).ln();
        let scored = move |token: TokenId| TokenLogprob { token, logprob: raw[token as usize] - best - log_total };

        let mut sample = Sample::zeroed();
        if draw.top_logprobs > 0 {
            self.keep_highest(simd, draw.top_logprobs as usize, f32::NEG_INFINITY);
            self.kept.sort_unstable_by(highest_first);
            sample.top.iter_mut().zip(&self.kept).for_each(|(top, token)| *top = scored(token.id));
        }
        if self.edit(draw, step) {
            best = largest(simd, &self.logits);
        }
        if draw.top_n_sigma > 0.0 {
            drop_outliers(&mut self.logits, best, draw.top_n_sigma);
        }
        let filtered =
            (draw.top_k as usize) < raw.len() || draw.top_p < 1.0 || draw.min_p > 0.0 || draw.xtc_threshold < 1.0;
        sample.chosen = scored(match draw.forced {
            SampleParams::FREE if filtered => self.choose_among_kept(simd, draw, step, best, raw.len()),
            SampleParams::FREE => choose_among_all(simd, &self.logits, draw, best),
            forced => forced,
        });
        sample
    }

    /// Applies the mask, biases, penalties and edits. Returns whether there were any.
    #[inline(always)]
    fn edit(&mut self, draw: &SampleParams, step: &Step) -> bool {
        let mask = &step.masks[draw.mask.range()];
        if !mask.is_empty() {
            for (logits, word) in
                self.logits.as_chunks_mut::<32>().0.iter_mut().zip(mask.iter().chain(iter::repeat(&0)))
            {
                for (bit, logit) in logits.iter_mut().enumerate() {
                    *logit = if word >> bit & 1 != 0 { *logit } else { f32::NEG_INFINITY };
                }
            }
        }
        let biases = &step.biases[draw.biases.range()];
        biases.iter().for_each(|bias| self.logits[bias.token as usize] += bias.bias);
        let [prompt, reply] = step.penalized_by(draw);
        prompt.iter().for_each(|&token| self.counts[token as usize] = 1);
        reply.iter().for_each(|&token| self.counts[token as usize] += 2);
        for token in prompt.iter().chain(reply).map(|&token| token as usize) {
            if let count @ 1.. = mem::take(&mut self.counts[token]) {
                self.logits[token] = draw.penalties.apply(self.logits[token], count / 2);
            }
        }
        let edits = &step.biases[draw.edits.range()];
        edits.iter().for_each(|edit| self.logits[edit.token as usize] += edit.bias);
        mask.len() + biases.len() + prompt.len() + reply.len() + edits.len() > 0
    }

    #[inline(always)]
    fn choose_among_kept<S: Simd>(
        &mut self,
        simd: S,
        draw: &SampleParams,
        step: &Step,
        best: f32,
        vocabulary: usize,
    ) -> TokenId {
        // With top_p alone, the tokens below this weight are together too light to hold the one that crosses it.
        let nucleus_only = draw.top_k as usize >= vocabulary && draw.min_p == 0.0;
        let lightest = if nucleus_only { (1.0 - draw.top_p) / vocabulary as f32 } else { draw.min_p };
        let floor = best + (lightest.ln() - 0.01) / draw.inverse_temperature;
        self.keep_highest(simd, (draw.top_k as usize).min(vocabulary), floor.next_down());

        if draw.top_p < 1.0 || draw.xtc_threshold < 1.0 {
            self.kept.sort_unstable_by(highest_first);
        }
        self.kept.retain_mut(|token| {
            token.value = ((token.value - best) * draw.inverse_temperature).exp();
            token.value >= draw.min_p
        });
        if draw.top_p < 1.0 {
            let total = match nucleus_only {
                true => mass(simd, &self.logits, best, draw.inverse_temperature).into(),
                false => total(&self.kept),
            };
            let last = crossing(&self.kept, (f64::from(draw.top_p) * total).next_down());
            self.kept.truncate(last.map_or(usize::MAX, |last| last + 1));
        }
        let likely = (f64::from(draw.xtc_threshold) * total(&self.kept)).max(f64::MIN_POSITIVE);
        let is_likely = |token: &&Token| draw.xtc_threshold < 1.0 && f64::from(token.value) >= likely;
        let (top_choices, rest) = self.kept.split_at(self.kept.iter().take_while(is_likely).count().saturating_sub(1));
        let spared = top_choices.iter().filter(|token| step.mask_has(draw.spared, token.id));
        let mut race = Race::new(draw.noise);
        spared.chain(rest).for_each(|&token| race.enter(token));
        race.leader
    }

    /// Keeps the `count` highest logits above `floor`, in no order. The floor rises as better tokens turn up.
    #[inline(always)]
    fn keep_highest<S: Simd>(&mut self, simd: S, count: usize, mut floor: f32) {
        let kept = &mut self.kept;
        let prune = |kept: &mut Vec<Token>| {
            let lowest = kept.select_nth_unstable_by(count - 1, highest_first).1.value;
            kept.truncate(count);
            lowest
        };
        kept.clear();
        for (index, logits) in self.logits.chunks_exact(S::LANES).enumerate() {
            let mut above = simd.greater(simd.load(logits), simd.splat(floor));
            while above != 0 {
                let lane = above.trailing_zeros() as usize;
                // Adding zero makes -0 equal to +0.
                kept.push(Token { id: (index * S::LANES + lane) as TokenId, value: logits[lane] + 0.0 });
                above &= above - 1;
            }
            if kept.len() >= 2 * count + 64 {
                floor = prune(kept);
            }
        }
        if kept.len() > count {
            prune(kept);
        }
    }
}

/// Bans the logits that are more than so many standard deviations below the best. Banned ones do not count.
fn drop_outliers(logits: &mut [f32], best: f32, deviations: f32) {
    let gaps = logits.iter().filter(|logit| logit.is_finite()).map(|&logit| f64::from(best - logit));
    let [count, sum, squares] =
        gaps.fold([0.0; 3], |[count, sum, squares], gap| [count + 1.0, sum + gap, squares + gap * gap]);
    let reach = deviations * (squares / count - (sum / count).powi(2)).sqrt() as f32;
    logits.iter_mut().filter(|logit| best - **logit > reach).for_each(|logit| *logit = f32::NEG_INFINITY);
}

/// The first of the tokens to arrive, whatever their order.
struct Race {
    noise: Noise,
    /// Stays 0 if the logits were not finite, which the log-probability will show.
    leader: TokenId,
    arrival: f32,
}

impl Race {
    fn new(noise: Noise) -> Self {
        Self { noise, leader: 0, arrival: f32::MAX }
    }

    fn enter(&mut self, Token { id, value: weight }: Token) {
        let arrival = self.noise.delay(id) / weight;
        if (arrival, id) < (self.arrival, self.leader) {
            self.arrival = arrival;
            self.leader = id;
        }
    }
}

/// Takes a logarithm only for the few tokens that may beat the leader.
#[inline(always)]
fn choose_among_all<S: Simd>(simd: S, logits: &[f32], draw: &SampleParams, best: f32) -> TokenId {
    const CHUNK: usize = 64;
    let mut race = Race::new(draw.noise);
    let mut uniforms = [0.0; CHUNK];
    let mut weights = [0.0; CHUNK];
    for (index, logits) in logits.as_chunks::<CHUNK>().0.iter().enumerate() {
        let id = |offset: usize| (index * CHUNK + offset) as TokenId;
        for (offset, uniform) in uniforms.iter_mut().enumerate() {
            *uniform = draw.noise.uniform(id(offset));
        }
        for first in (0..CHUNK).step_by(S::LANES) {
            let weight = weigh(simd, &logits[first..], best, draw.inverse_temperature);
            let mut rivals = simd.greater(simd.mul(weight, simd.splat(race.arrival)), simd.load(&uniforms[first..]));
            simd.store(weight, &mut weights[first..]);
            while rivals != 0 {
                let offset = first + rivals.trailing_zeros() as usize;
                race.enter(Token { id: id(offset), value: weights[offset] });
                rivals &= rivals - 1;
            }
        }
    }
    race.leader
}

fn highest_first(a: &Token, b: &Token) -> Ordering {
    b.value.total_cmp(&a.value).then(a.id.cmp(&b.id))
}

fn total(tokens: &[Token]) -> f64 {
    tokens.iter().map(|token| f64::from(token.value)).sum()
}

/// The first token at which the weights add up to more than `threshold`.
fn crossing(tokens: &[Token], threshold: f64) -> Option<usize> {
    let mut sum = 0.0;
    tokens.iter().position(|token| {
        sum += f64::from(token.value);
        sum > threshold
    })
}

#[inline(always)]
fn largest<S: Simd>(simd: S, logits: &[f32]) -> f32 {
    let mut largest = [simd.splat(f32::NEG_INFINITY); 4];
    for logits in logits.chunks_exact(4 * S::LANES) {
        for (index, largest) in largest.iter_mut().enumerate() {
            *largest = simd.max(*largest, simd.load(&logits[index * S::LANES..]));
        }
    }
    simd.max_lane(simd.max(simd.max(largest[0], largest[1]), simd.max(largest[2], largest[3])))
}

#[inline(always)]
fn weigh<S: Simd>(simd: S, logits: &[f32], best: f32, scale: f32) -> S::F {
    simd.exp(simd.mul(simd.sub(simd.load(logits), simd.splat(best)), simd.splat(scale)))
}

/// The sum of the weights. Short runs are summed apart, so that light tokens are not rounded away.
#[inline(always)]
fn mass<S: Simd>(simd: S, logits: &[f32], best: f32, scale: f32) -> f32 {
    let mut total = 0.0;
    for run in logits.chunks(32 * S::LANES) {
        let mut sum = simd.splat(0.0);
        for logits in run.chunks_exact(S::LANES) {
            sum = simd.add(sum, weigh(simd, logits, best, scale));
        }
        total += f64::from(simd.sum_lanes(sum));
    }
    total as f32
}
