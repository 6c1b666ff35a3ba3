//! Fine-tunes that share a running model's weights, engine and reward model.

use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use fastrand::Rng;
use mkml_engine::FineTune;
use mkml_flywheel::{Lora, MatrixId, Role, Shape};
use mkml_model::random;

use crate::adapter::Adapter;
use crate::matrices::Matrices;
use crate::model::Model;
use crate::prompt_config::PromptConfig;

/// How far a made-up fine-tune moves each product.
const RANDOM_CHANGE: f32 = 0.1;

/// What a fine-tune is checked against, and laid out for. It holds none of the base's files, which a user may rewrite.
pub(crate) struct Base {
    /// Absent for random weights.
    stored: Option<mkml_flywheel::Base>,
    shape: Shape,
    /// For each layer, by role.
    input_norms: Vec<Vec<Vec<f32>>>,
    max_rank: usize,
}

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
        let Adapter { lora, companions, .. } = Adapter::open(source, stored)?;
        base.check_rank(source, lora.max_rank())?;
        let config = PromptConfig::of(&companions, self.tokenizer())?;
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

impl Base {
    pub fn new(matrices: &Matrices, max_rank: usize) -> Result<Self> {
        let shape = matrices.shape().clone();
        let of_layer =
            |layer| Role::LAYER.iter().map(|&role| matrices.input_norm(MatrixId::Layer(layer, role))).collect();
        let input_norms = (0..shape.layers).map(of_layer).collect::<mkml_model::Result<_>>()?;
        let stored = if let Matrices::Stored(flywheel) = matrices { Some(flywheel.as_ref().into()) } else { None };
        Ok(Self { stored, shape, input_norms, max_rank })
    }

    fn check_rank(&self, source: &str, rank: usize) -> Result<()> {
        let most = self.max_rank;
        ensure!(rank <= most, "{source} does not fit: its rank is {rank}, and the server's --max-lora-rank is {most}");
        Ok(())
    }

    fn lay_out(&self, lora: &Lora) -> Result<Arc<FineTune>> {
        let input_norm = |layer: usize, role: Role| Ok(self.input_norms[layer][role as usize].clone());
        Ok(FineTune::new(mkml_model::Adapter::new(lora, &self.shape, input_norm)?).into())
    }
}
