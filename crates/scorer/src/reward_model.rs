//! Opens a reward model of any supported type.

use mkml_loader::{Source, TextEncoder, model_types};
use serde_json::Value;

use crate::bert::CpuKernels;
use crate::causal::Blueprint;
use crate::classifier::{REWARD_LABELS, Reading};
use crate::error::{Error, Result};
use crate::scorer::{Duty, Scorer};
use crate::{bert, decoder, gpt2};

pub enum RewardModel {
    Ready(Scorer),
    NeedsDevice(Box<Blueprint>),
}

fn start_bert(source: &Source, kernels: Option<CpuKernels>) -> Result<Scorer> {
    let model = bert::Bert::open(source, REWARD_LABELS)?;
    let reading = Reading::of(source)?;
    Scorer::start(model.into_encoder(&reading.encoder, kernels)?, reading, Duty::Reward)
}

impl RewardModel {
    /// With `kernels`, a BERT runs on those in int8, and without them in f32.
    pub fn open(source: &Source, kernels: Option<CpuKernels>) -> Result<Self> {
        let config: Value = source.config()?;
        Ok(match config["model_type"].as_str().unwrap_or("absent") {
            "gpt2" => Self::NeedsDevice(gpt2::stored(source)?.into()),
            kind if model_types().any(|known| known == kind) => Self::NeedsDevice(decoder::open(source)?.into()),
            kind if bert::Bert::TYPES.contains(&kind) => Self::Ready(start_bert(source, kernels)?),
            other => {
                let known = Vec::from_iter(model_types().chain(["gpt2"]).chain(bert::Bert::TYPES)).join(", ");
                return Err(Error::Unsupported(format!(
                    "its model_type is {other}. Choose a sequence classifier of one of these types: {known}"
                )));
            }
        })
    }

    /// A GPT-2 classifier of the source's shape, for timing.
    pub fn random(source: &Source, encoder: TextEncoder) -> Result<Self> {
        if source.config::<Value>()?["model_type"] != "gpt2" {
            return Err(Error::Unsupported("only a gpt2 reward model can have random weights".into()));
        }
        Ok(Self::NeedsDevice(gpt2::random(source, Reading::of_text(encoder))?.into()))
    }
}
