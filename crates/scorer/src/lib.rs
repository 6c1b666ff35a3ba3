//! Hugging Face sequence classifiers: reward models that score replies to a context, and judges of their safety.
//!
//! Decoders, GPT-2 among them, run on a [`Device`](mkml_model::Device) at s0. BERT and its kin run on the CPU.

mod bert;
mod causal;
mod context;
mod decoder;
mod gpt2;
mod judge;
mod scorer;
mod utilization;

use mkml_chat::ChatTemplate;
use mkml_loader::{Companions, Source, TextEncoder, model_types};
use serde_json::Value;

pub use self::causal::Blueprint;
pub use self::context::Context;
pub use self::judge::Judge;
pub use self::scorer::Scorer;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Load(#[from] mkml_loader::Error),
    #[error(transparent)]
    Template(#[from] mkml_chat::Error),
    #[error(transparent)]
    Quantize(#[from] mkml_quantizer::Error),
    #[error(transparent)]
    Device(#[from] mkml_model::Error),
    #[error(transparent)]
    Candle(#[from] candle_core::Error),
    #[error("{0}")]
    Unsupported(String),
    #[error("the classifier's scores are not finite")]
    NotFinite,
    #[error("the reward model has stopped")]
    Stopped,
}

const REWARD_LABELS: usize = 2;

type Result<T> = std::result::Result<T, Error>;

trait Classifier: Send {
    /// In a context and a reply together.
    fn max_tokens(&self) -> usize;

    /// For each reply, a logit for each label.
    fn logits(&mut self, encoder: &TextEncoder, context: &Context, replies: &[String]) -> Result<Vec<Vec<f32>>>;
}

/// How a reward model's text becomes its ids.
struct Reading {
    encoder: TextEncoder,
    template: Option<ChatTemplate>,
    /// transformers reads a decoder's score at its last token that is not this one.
    pad_token: Option<u32>,
}

impl Reading {
    fn of(source: &Source) -> Result<Self> {
        let companions = Companions::of(source)?;
        let encoder = TextEncoder::new(&companions)?;
        let template = companions.chat_template()?.map(|_| ChatTemplate::of(&companions, &encoder)).transpose()?;
        let pad_token = source.config::<Value>()?["pad_token_id"].as_u64().and_then(|id| id.try_into().ok());
        Ok(Self { encoder, template, pad_token })
    }

    fn of_text(encoder: TextEncoder) -> Self {
        Self { encoder, template: None, pad_token: None }
    }
}

pub enum RewardModel {
    Ready(Scorer),
    NeedsDevice(Box<Blueprint>),
}

/// An instruction set, and a number of threads.
#[cfg(target_arch = "x86_64")]
pub type CpuKernels = (mkml_cpu::Isa, usize);
#[cfg(not(target_arch = "x86_64"))]
pub type CpuKernels = std::convert::Infallible;

fn start_bert(source: &Source, kernels: Option<CpuKernels>) -> Result<Scorer> {
    let model = bert::Bert::open(source, REWARD_LABELS)?;
    let reading = Reading::of(source)?;
    #[cfg(target_arch = "x86_64")]
    if let Some((isa, threads)) = kernels.filter(|_| bert::Int8Bert::suits(&model)) {
        return Scorer::start(bert::Int8Bert::new(model, &reading.encoder, isa, threads)?, reading);
    }
    if kernels.is_some() {
        tracing::warn!("the reward model runs in f32, which is slower: the int8 kernels lack its widths or activation");
    }
    Scorer::start(bert::FloatBert::new(model)?, reading)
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

/// The rows of a classifier's last matrix.
fn label_count(tensor: Option<&mkml_loader::Tensor>, name: &str, most: usize) -> Result<usize> {
    match tensor.map(mkml_loader::Tensor::dims) {
        Some(&[labels, _]) if (1..=most).contains(&labels) => Ok(labels),
        Some(dims) => {
            Err(Error::Unsupported(format!("tensor {name} is {dims:?}, and a reward model has one label or two")))
        }
        None => Err(Error::Unsupported(format!("it has no {name}, and so is not a sequence classifier"))),
    }
}
