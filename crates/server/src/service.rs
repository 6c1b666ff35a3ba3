//! A model with its tokenizer: text in, ranked replies out.

use std::sync::Arc;

use mkml_engine::{Completion, Engine, Request, Sampling, Stop, Vocabulary};
use mkml_loader::Tokenizer;
use serde::Deserialize;
use tokio::sync::oneshot;

use crate::ApiError;

#[derive(Clone, Deserialize)]
#[serde(untagged)]
pub enum Prompt {
    /// Special tokens spelled in it are special.
    Text(String),
    Tokens(Vec<u32>),
}

#[derive(Clone, Default)]
pub struct Options {
    pub candidates: usize,
    pub max_tokens: usize,
    pub min_tokens: usize,
    pub sampling: Sampling,
    pub stop: Vec<String>,
    pub ignore_eos: bool,
    /// Random if absent.
    pub seed: Option<u64>,
    pub top_logprobs: usize,
    pub score_prompt: bool,
}

pub struct Service {
    pub(crate) name: String,
    pub(crate) tokenizer: Tokenizer,
    pub(crate) engine: Engine,
}

impl Service {
    pub fn new(name: String, tokenizer: Tokenizer, engine: Engine) -> Arc<Self> {
        Arc::new(Self { name, tokenizer, engine })
    }

    /// What the engine needs to know of a model's `size` ids. Special tokens add nothing to a reply's text.
    pub fn vocabulary(tokenizer: &Tokenizer, size: usize) -> Vocabulary {
        let mut vocabulary: Vocabulary = (0..size as u32).map(|id| tokenizer.piece(id).map(Box::from)).collect();
        for &id in tokenizer.special_tokens().values().filter(|&&id| (id as usize) < size) {
            vocabulary[id as usize] = Some(Box::default());
        }
        vocabulary
    }

    /// Tokenizes on a blocking thread, since a long text would hold up the probes.
    pub async fn encode(self: &Arc<Self>, prompt: Prompt, add_bos: bool) -> Result<Vec<u32>, ApiError> {
        let (service, text) = match prompt {
            Prompt::Tokens(tokens) => return Ok(tokens),
            Prompt::Text(text) => (self.clone(), text),
        };
        let encoded = tokio::task::spawn_blocking(move || service.tokenizer.encode(&text, add_bos)).await;
        encoded.map_err(ApiError::internal)?.map_err(|e| ApiError::invalid("prompt", format!("is not valid: {e}")))
    }

    /// Dropping the future cancels the request.
    pub async fn complete(&self, prompt: Vec<u32>, options: Options) -> Result<Completion, ApiError> {
        let named = options.stop.iter().filter_map(|word| self.tokenizer.special_tokens().get(word));
        let ends = self.tokenizer.end_tokens().iter().filter(|_| !options.ignore_eos);
        let request = Request {
            prompt,
            candidates: options.candidates,
            max_tokens: options.max_tokens,
            sampling: options.sampling,
            stop: Stop {
                tokens: named.chain(ends).copied().collect(),
                words: options.stop,
                min_tokens: options.min_tokens,
            },
            seed: options.seed.unwrap_or_else(|| fastrand::u64(..)),
            top_logprobs: options.top_logprobs,
            score_prompt: options.score_prompt,
        };
        let (sender, answer) = oneshot::channel();
        let _ticket = self.engine.submit(request, move |answer| drop(sender.send(answer)))?;
        Ok(answer.await.map_err(|_| ApiError::internal("the engine has stopped"))??)
    }
}
