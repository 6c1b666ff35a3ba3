//! Opens the small model that drafts for a large one.

use std::num::NonZeroU8;

use anyhow::{Context, Result, bail, ensure};
use mkml_engine::Drafter;
use mkml_loader::Tokenizer;
use mkml_model::ModelRunner;

use crate::matrices::Matrices;

#[derive(Clone, Default)]
#[non_exhaustive]
pub struct DraftOptions {
    /// A small model with the same tokens: whatever names a model.
    pub model: Option<String>,
    /// Always so many tokens, while rows allow. By default the scheduler chooses for each step, down to none.
    pub tokens: Option<NonZeroU8>,
    /// For timing random weights, which accept nothing: the share of drafted tokens that are accepted.
    pub forced_acceptance: Option<f32>,
}

impl DraftOptions {
    /// Refuses what could not take effect.
    pub(crate) fn check(&self, has_random_weights: bool) -> Result<()> {
        ensure!(self.tokens.is_none() || self.model.is_some(), "--draft-tokens needs --draft-model");
        let Some(share) = self.forced_acceptance else { return Ok(()) };
        ensure!(
            self.model.is_some() && has_random_weights,
            "--draft-acceptance needs --draft-model and --random-weights"
        );
        ensure!((0.0..=1.0).contains(&share), "--draft-acceptance must be from 0 to 1");
        Ok(())
    }

    pub(crate) fn drafter(&self, matrices: &Matrices, runner: Box<dyn ModelRunner>) -> Drafter {
        let vocabulary_size = matrices.shape().vocabulary;
        Drafter { runner, vocabulary_size, depth: self.tokens, forced_acceptance: self.forced_acceptance }
    }
}

/// A drafter may lack the tokens that a fine-tune added, and then only guesses worse around those.
pub(crate) fn check_tokens(drafter: &Matrices, model: &Tokenizer) -> Result<()> {
    let (own, _) = drafter.tokenizer_and_config().context("cannot read its tokenizer")?;
    let Some(id) = model.first_difference(&own) else { return Ok(()) };
    let [expected, found] = [model, &own].map(|tokenizer| match tokenizer.piece(id) {
        Some(piece) => format!("{:?}", String::from_utf8_lossy(piece)),
        None => "missing".into(),
    });
    bail!("its tokenizer is not the model's: token {id} is {expected} in the model, and {found} in the drafter")
}
