//! What every kind of classifier has.

use mkml_chat::ChatTemplate;
use mkml_loader::{Source, TextEncoder, TokenizerFiles};
use serde_json::Value;

use crate::context::Context;
use crate::error::{Error, Result};

pub(crate) const REWARD_LABELS: usize = 2;

pub(crate) trait Classifier: Send {
    /// In a context and a reply together.
    fn max_tokens(&self) -> usize;

    /// For each reply, a logit for each label.
    fn logits(&mut self, encoder: &TextEncoder, context: &Context, replies: &[String]) -> Result<Vec<Vec<f32>>>;
}

/// How a reward model's text becomes its ids.
pub(crate) struct Reading {
    pub encoder: TextEncoder,
    pub template: Option<ChatTemplate>,
    /// transformers reads a decoder's score at its last token that is not this one.
    pub pad_token: Option<u32>,
}

impl Reading {
    pub fn of(source: &Source) -> Result<Self> {
        let tokenizer_files = TokenizerFiles::of(source)?;
        let encoder = TextEncoder::new(&tokenizer_files)?;
        let template =
            tokenizer_files.chat_template()?.map(|_| ChatTemplate::of(&tokenizer_files, &encoder)).transpose()?;
        let pad_token = source.config::<Value>()?["pad_token_id"].as_u64().and_then(|id| id.try_into().ok());
        Ok(Self { encoder, template, pad_token })
    }

    pub fn of_text(encoder: TextEncoder) -> Self {
        Self { encoder, template: None, pad_token: None }
    }
}

/// The rows of a classifier's last matrix.
pub(crate) fn label_count(tensor: Option<&mkml_loader::Tensor>, name: &str, most: usize) -> Result<usize> {
    match tensor.map(mkml_loader::Tensor::dims) {
        Some(&[labels, _]) if (1..=most).contains(&labels) => Ok(labels),
        Some(dims) => {
            Err(Error::Unsupported(format!("tensor {name} is {dims:?}, and a reward model has one label or two")))
        }
        None => Err(Error::Unsupported(format!("it has no {name}, and so is not a sequence classifier"))),
    }
}
