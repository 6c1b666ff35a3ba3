//! Fine-tunes that share a running model's weights, engine and reward model.

use anyhow::{Context, Result};
use fastrand::Rng;
use mkml_engine::FineTune;
use mkml_model::random;

use crate::adapter::OpenedAdapter;
use crate::model::Model;
use crate::prompt_config::PromptConfig;

/// How far a made-up fine-tune moves each product.
const RANDOM_CHANGE: f32 = 0.1;

impl Model {
    /// A model that runs on this one's base, with an adapter: an adapter folder or `s3://` prefix, or a PEFT repo or
    /// folder. On random weights, `random:RANK` makes one up. It blocks, and holds up no request.
    ///
    /// Its requests share steps with the base's and other fine-tunes'. Its memory is freed after the last of them.
    pub fn fine_tune(&self, name: String, source: &str) -> Result<Self> {
        let base = self.base.as_ref().context("this model was started with no room for fine-tunes")?;
        let Some(stored) = &base.stored else {
            let rank = source.strip_prefix("random:").and_then(|rank| rank.parse().ok()).filter(|&rank| rank > 0);
            let rank = rank.context("on random weights, a fine-tune's source is random:RANK")?;
            base.check_rank(source, rank)?;
            let lora = random::lora(&mut Rng::new(), &base.shape, |_| rank, RANDOM_CHANGE);
            return Ok(self.with_fine_tune(name, base.lay_out(&lora)?, PromptConfig::absent()));
        };
        let OpenedAdapter { lora, tokenizer_files, .. } = OpenedAdapter::open(source, stored)?;
        base.check_rank(source, lora.max_rank())?;
        let config = PromptConfig::of(&tokenizer_files, self.tokenizer())?;
        let fine_tune = base.lay_out(&lora).with_context(|| format!("cannot load {source}"))?;
        Ok(self.with_fine_tune(name, fine_tune, config))
    }

    pub fn takes_fine_tunes(&self) -> bool {
        self.base.is_some()
    }

    /// How many fine-tunes the device holds at once.
    pub fn max_loras(&self) -> usize {
        self.engine().adapter_slots()
    }

    /// This fine-tune's. Zero for a base.
    pub fn running_requests(&self) -> usize {
        self.fine_tune.as_deref().map_or(0, FineTune::running_requests)
    }

    pub fn waiting_requests(&self) -> usize {
        self.fine_tune.as_deref().map_or(0, FineTune::waiting_requests)
    }
}
