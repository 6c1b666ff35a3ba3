//! Loads a reward model.

use anyhow::{Context, Result};
use mkml_loader::{SourceOptions, Tokenizer};
use mkml_scorer::{RewardModel, Scorer};

use crate::backend::{Backend, Quantizes, with_device};

/// With `random_vocabulary`, only its config is read, and it takes that many placeholder tokens.
pub fn load(
    name: &str,
    revision: Option<String>,
    backend: &Backend,
    random_vocabulary: Option<usize>,
) -> Result<Scorer> {
    let load = || -> Result<Scorer> {
        let source = crate::sources::open_source(name, &SourceOptions { revision, ..SourceOptions::default() })?;
        let model = match random_vocabulary {
            Some(size) => RewardModel::random(&source, Tokenizer::placeholder(size)?.into_encoder())?,
            None => RewardModel::open(&source, backend.host_kernels())?,
        };
        match model {
            RewardModel::Ready(scorer) => Ok(scorer),
            RewardModel::NeedsDevice(blueprint) => {
                backend.gpu().map_or(Ok(()), |gpu| mkml_cuda::checks::before_serving(gpu, &blueprint.architecture))?;
                // A finished request waits only for its scores, so they go before the engine's next step.
                with_device!(
                    backend,
                    mkml_cuda::Cuda::urgent,
                    &blueprint.architecture,
                    blueprint.capacity(),
                    |device| {
                        let encoder = device.encoder()?;
                        Ok(blueprint.load(device, encoder)?)
                    }
                )
            }
        }
    };
    load().with_context(|| format!("cannot load the reward model {name}"))
}
