//! Sends the requests.

use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Instant;

use reqwest::Method;
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::endpoint::{send, time};
use crate::level::Sample;
use crate::{Endpoint, Error};

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Workload {
    pub input_tokens: usize,
    pub output_tokens: usize,
    pub best_of: usize,
    /// Whether the server ranks the candidates, and returns only the best.
    pub ranked: bool,
    /// Whether each client carries one conversation on, in a window of `input_tokens`.
    pub conversation: bool,
}

pub struct Client {
    pub(crate) endpoint: Endpoint,
    model: String,
    /// The model's fine-tunes, as the server lists them.
    fine_tunes: Vec<String>,
    /// How many of them the clients are spread over. With none, all ask the model itself.
    pub(crate) spread: usize,
    context_tokens: usize,
    /// Ordinary tokens of every model that we know: above the special ids, and within the smallest vocabulary.
    token_ids: Range<u32>,
    /// Numbers the prompts, from a random start.
    serial: AtomicUsize,
}

impl Client {
    /// Asks the server for its model's name.
    pub async fn connect(endpoint: Endpoint) -> Result<Self, Error> {
        #[derive(Deserialize)]
        struct Models {
            data: Vec<Model>,
        }
        #[derive(Deserialize)]
        struct Model {
            id: String,
            parent: Option<String>,
            vocab_size: Option<u32>,
            max_model_len: Option<usize>,
        }
        let models: Models = send(endpoint.request(Method::GET, "v1/models")).await?;
        let model = match &endpoint.model {
            Some(name) => {
                models.data.iter().find(|model| model.id == *name).ok_or(Error::UnknownModel(name.clone()))?
            }
            None => models.data.first().ok_or(Error::NoModel)?,
        };
        let fine_tunes = models.data.iter().filter(|other| other.parent.as_ref() == Some(&model.id));
        let end = model.vocab_size.unwrap_or(u32::MAX).clamp(1, 30_000);
        Ok(Self {
            endpoint,
            model: model.id.clone(),
            fine_tunes: fine_tunes.map(|fine_tune| fine_tune.id.clone()).collect(),
            spread: 0,
            context_tokens: model.max_model_len.unwrap_or(usize::MAX),
            token_ids: (end / 4).min(1000)..end,
            serial: AtomicUsize::new(fastrand::usize(..1 << 20)),
        })
    }

    /// Gives each client its own of the first `count` fine-tunes that the server lists. Further clients share them.
    pub fn with_fine_tunes(self, count: usize) -> Result<Self, Error> {
        if count > self.fine_tunes.len() {
            return Err(Error::TooFewFineTunes { asked: count, listed: self.fine_tunes.len() });
        }
        Ok(Self { spread: count, ..self })
    }

    pub(crate) fn model_for(&self, client: usize) -> &str {
        client.checked_rem(self.spread).map_or(&self.model, |index| &self.fine_tunes[index])
    }

    pub fn model(&self) -> &str {
        &self.model
    }

    pub fn context_tokens(&self) -> usize {
        self.context_tokens
    }

    pub(crate) fn fine_tunes(&self) -> Option<FineTunes> {
        (self.spread > 0).then(|| FineTunes { loaded: self.fine_tunes.len(), sources: Vec::new() })
    }

    /// Sends a prompt of random tokens.
    pub(crate) async fn complete(&self, workload: Workload, client: usize, due: Instant) -> Result<Sample, Error> {
        // Each prompt starts with a token of its own, so no cache can find a shared prefix.
        let first = self.token_ids.start + (self.serial.fetch_add(1, Ordering::Relaxed) % self.token_ids.len()) as u32;
        let rest = std::iter::repeat_with(|| fastrand::u32(self.token_ids.clone()));
        let prompt: Vec<_> = [first].into_iter().chain(rest).take(workload.input_tokens).collect();
        // Not every server takes `best_of`, so it is sent only if ranking is to be measured.
        let count = if workload.ranked { "best_of" } else { "n" };
        let body = json!({
            "model": self.model_for(client),
            "prompt": prompt,
            count: workload.best_of,
            "max_tokens": workload.output_tokens,
            "temperature": 1.0,
            "top_k": 40,
            "ignore_eos": true,
        });
        let sample = time(self.endpoint.request(Method::POST, "v1/completions").json(&body), due).await?;
        let counts = [
            ("prompt", workload.input_tokens, sample.usage.prompt_tokens),
            ("completion", workload.best_of * workload.output_tokens, sample.usage.completion_tokens),
        ];
        match counts.into_iter().find(|(_, asked, reported)| reported < asked) {
            Some((kind, asked, reported)) => Err(Error::Shortfall { kind, asked, reported }),
            None => Ok(sample),
        }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct FineTunes {
    pub loaded: usize,
    /// Each once. Another server's are not known.
    pub sources: Vec<String>,
}
