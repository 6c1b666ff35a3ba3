//! Measures what quantization cost: a model's predictions against those of its checkpoint in f32.
//!
//! The method is llama-perplexity's: consecutive windows of 512 tokens, of which the second half is scored.

mod reference;

use mkml_loader::{Checkpoint, Marked};
use mkml_model::{BLOCK_TOKENS, BlockId, Capacity, Runner, Step};
use rayon::prelude::*;
use serde::Serialize;

#[doc(hidden)]
pub use self::reference::Reference;

const WINDOW: usize = 512;
/// The rows that are scored. The last has no next token in its window.
const SCORED: std::ops::Range<usize> = WINDOW / 2..WINDOW - 1;

/// What the model's device must be built for.
pub const CAPACITY: Capacity = Capacity { rows: WINDOW, outputs: WINDOW / 2, context: WINDOW };

#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    #[error(transparent)]
    Load(#[from] mkml_loader::Error),
    #[error(transparent)]
    Device(#[from] mkml_model::Error),
    #[error("the reference failed: {0}")]
    Reference(#[from] candle_core::Error),
    #[error("the text has {tokens} tokens, and {windows} windows of {WINDOW} need more. Lower --windows")]
    ShortText { tokens: usize, windows: usize },
}

#[derive(Debug, Serialize)]
pub struct Report {
    /// Mean KL divergence of the model from the reference, in nats.
    pub kld: f64,
    pub perplexity: f64,
    pub reference_perplexity: f64,
    /// The share of positions at which both find the same token likeliest.
    pub same_top: f64,
    pub scored_tokens: usize,
}

/// `model` must have the shape of `checkpoint`. `finished` is told of each of the reference's layers.
pub fn evaluate(
    model: &mut dyn Runner,
    checkpoint: &Checkpoint,
    text: &str,
    windows: usize,
    finished: impl FnMut(),
) -> Result<Report, Error> {
    let mut tokens = checkpoint.tokenizer.encode(&Marked::template(text), true)?;
    if tokens.len() / WINDOW < windows {
        return Err(Error::ShortText { tokens: tokens.len(), windows });
    }
    if let Some(bos) = checkpoint.tokenizer.bos() {
        tokens.iter_mut().step_by(WINDOW).for_each(|first| *first = bos);
    }
    let windows: Vec<&[u32]> = tokens.chunks(WINDOW).take(windows).collect();
    let reference = Reference::run(checkpoint, &windows, finished)?;

    let table: Vec<_> = (0..(WINDOW / BLOCK_TOKENS) as u32).map(BlockId).collect();
    model.allocate_kv(table.len())?;
    let mut positions = Vec::new();
    for (index, window) in windows.iter().enumerate() {
        let mut step = Step { outputs: SCORED.map(|row| row as u32).collect(), ..Step::default() };
        step.push_prefill(window, 0..WINDOW, &table);
        let pairs = model.logits(&step)?.into_par_iter().zip(reference.logits(index, SCORED)?);
        let next_tokens = &window[SCORED.start + 1..];
        positions
            .par_extend(pairs.zip(next_tokens).map(|((ours, theirs), &next)| compare(&ours, &theirs, next as usize)));
    }
    let mean = |figure: usize| positions.iter().map(|figures| figures[figure]).sum::<f64>() / positions.len() as f64;
    let [kld, loss, reference_loss, same_top] = [0, 1, 2, 3].map(mean);
    Ok(Report {
        kld,
        perplexity: loss.exp(),
        reference_perplexity: reference_loss.exp(),
        same_top,
        scored_tokens: positions.len(),
    })
}

/// At one position: the divergence, both losses, and whether the likeliest tokens agree.
fn compare(ours: &[f32], theirs: &[f32], next: usize) -> [f64; 4] {
    let ((ours, our_top), (theirs, their_top)) = (log_softmax(ours), log_softmax(theirs));
    let divergence = theirs.iter().zip(&ours).map(|(p, q)| p.exp() * (p - q)).sum();
    [divergence, -ours[next], -theirs[next], f64::from(our_top == their_top)]
}

/// Also gives the likeliest token.
fn log_softmax(logits: &[f32]) -> (Vec<f64>, usize) {
    let top = (0..logits.len()).fold(0, |top, token| if logits[token] > logits[top] { token } else { top });
    let shifted = logits.iter().map(|logit| f64::from(logit - logits[top]));
    let log_total = shifted.clone().map(f64::exp).sum::<f64>().ln();
    (shifted.map(|logit| logit - log_total).collect(), top)
}
