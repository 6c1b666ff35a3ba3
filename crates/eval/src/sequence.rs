//! The tokens that a model is measured on.

use std::ops::Range;

use mkml_loader::{PromptText, Tokenizer};
use mkml_model::Capacity;

use crate::Error;

pub struct Sequence {
    pub(crate) tokens: Vec<u32>,
}

impl Sequence {
    /// Consecutive windows from a text's start, each with the BOS in place of its first token.
    pub fn windows(tokenizer: &Tokenizer, text: &str, windows: usize) -> Result<Vec<Self>, Error> {
        let mut tokens = tokenizer.encode(&PromptText::template(text), true)?;
        if tokens.len() / WINDOW < windows {
            return Err(Error::ShortText { tokens: tokens.len(), windows, window_tokens: WINDOW });
        }
        if let Some(bos) = tokenizer.bos() {
            tokens.iter_mut().step_by(WINDOW).for_each(|first| *first = bos);
        }
        Ok(tokens.chunks(WINDOW).take(windows).map(|window| Self { tokens: window.into() }).collect())
    }

    /// The first prompts, until they have as many tokens as so many windows. Those too short to score are passed over.
    pub fn prompts<E>(prompts: impl Iterator<Item = Result<Vec<u32>, E>>, windows: usize) -> Result<Vec<Self>, E> {
        let mut sequences = Vec::new();
        let mut total = 0;
        for tokens in prompts {
            let sequence = Self { tokens: tokens? };
            if !sequence.scored().is_empty() {
                total += sequence.tokens.len();
                sequences.push(sequence);
            }
            if total / WINDOW >= windows {
                break;
            }
        }
        Ok(sequences)
    }

    pub fn tokens(&self) -> &[u32] {
        &self.tokens
    }

    /// The rows whose predictions count: the second half, up to half a window. The last row has no next token.
    pub(crate) fn scored(&self) -> Range<usize> {
        let length = self.tokens.len();
        (length / 2).max(length.saturating_sub(WINDOW / 2))..length.saturating_sub(1)
    }
}

pub(crate) const WINDOW: usize = 512;

/// What the model's device must be built for.
pub const CAPACITY: Capacity = Capacity { rows: WINDOW, outputs: WINDOW / 2, context: WINDOW };
