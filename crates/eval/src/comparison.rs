//! From logits to divergence and perplexity.

use rayon::prelude::*;

use crate::{Error, Figures, Precision, Predictor, Sequence};

struct Position {
    divergence: f64,
    loss: f64,
    reference_loss: f64,
    has_same_top: bool,
}

pub fn compare(
    sequences: &[Sequence],
    model: &mut dyn Predictor,
    reference: &mut dyn Predictor,
    precision: Precision,
) -> Result<Figures, Error> {
    let mut positions = Vec::new();
    for (index, sequence) in sequences.iter().enumerate() {
        let pairs = model.predict(index, sequence)?.into_par_iter().zip(reference.predict(index, sequence)?);
        positions.par_extend(pairs.zip(next_tokens(sequence)).map(|((ours, theirs), &next)| {
            let ours = Distribution::of(&ours);
            let theirs = Distribution::of(&theirs);
            Position {
                divergence: theirs.logprobs.iter().zip(&ours.logprobs).map(|(p, q)| p.exp() * (p - q)).sum(),
                loss: ours.loss(next),
                reference_loss: theirs.loss(next),
                has_same_top: ours.top == theirs.top,
            }
        }));
    }
    let mean = |figure: fn(&Position) -> f64| positions.iter().map(figure).sum::<f64>() / positions.len() as f64;
    Ok(Figures {
        kld: Some(finite(mean(|position| position.divergence))),
        reference_perplexity: Some(finite(mean(|position| position.reference_loss).exp())),
        same_top: Some(mean(|position| position.has_same_top.into())),
        reference_precision: Some(precision),
        ..Figures::alone(finite(mean(|position| position.loss).exp()), positions.len())
    })
}

/// Also gives the number of scored tokens.
pub fn perplexity(sequences: &[Sequence], model: &mut dyn Predictor) -> Result<(f64, usize), Error> {
    let mut losses = Vec::new();
    for (index, sequence) in sequences.iter().enumerate() {
        let rows = model.predict(index, sequence)?.into_par_iter().zip(next_tokens(sequence));
        losses.par_extend(rows.map(|(logits, &next)| Distribution::of(&logits).loss(next)));
    }
    Ok((finite((losses.iter().sum::<f64>() / losses.len() as f64).exp()), losses.len()))
}

/// A broken model's figure may be infinite or NaN, which JSON cannot hold and a threshold would let pass.
fn finite(figure: f64) -> f64 {
    figure.min(f64::MAX)
}

fn next_tokens(sequence: &Sequence) -> &[u32] {
    &sequence.tokens[sequence.scored().start + 1..]
}

struct Distribution {
    logprobs: Vec<f64>,
    /// The likeliest token.
    top: usize,
}

impl Distribution {
    fn of(logits: &[f32]) -> Self {
        let top = (0..logits.len()).fold(0, |top, token| if logits[token] > logits[top] { token } else { top });
        let shifted = logits.iter().map(|logit| f64::from(logit - logits[top]));
        let log_total = shifted.clone().map(f64::exp).sum::<f64>().ln();
        Self { logprobs: shifted.map(|logit| logit - log_total).collect(), top }
    }

    fn loss(&self, token: u32) -> f64 {
        -self.logprobs[token as usize]
    }
}
