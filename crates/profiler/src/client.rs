//! Sends the requests.

use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Instant;

use futures_util::future::try_join_all;
use reqwest::{Method, RequestBuilder};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::conversation::Conversation;
use crate::{Error, Level};

#[derive(Clone, Copy, Debug, Serialize)]
pub struct Workload {
    pub input_tokens: usize,
    pub output_tokens: usize,
    pub best_of: usize,
    /// Whether the server ranks the candidates, and returns only the best.
    pub ranked: bool,
    /// Whether each client carries one conversation on, in a window of `input_tokens`.
    pub conversation: bool,
}

pub(crate) struct Sample {
    pub latency: f64,
    pub usage: Usage,
}

#[derive(Deserialize)]
pub(crate) struct Usage {
    pub prompt_tokens: usize,
    completion_tokens: usize,
    prompt_tokens_details: Option<PromptDetails>,
}

#[derive(Deserialize)]
struct PromptDetails {
    cached_tokens: Option<usize>,
}

pub struct Client {
    http: reqwest::Client,
    base_url: String,
    api_key: Option<String>,
    model: String,
    /// Ordinary tokens of every model that we know: above the special ids, and within the smallest vocabulary.
    token_ids: Range<u32>,
    /// Numbers the prompts, from a random start.
    serial: AtomicUsize,
}

impl Client {
    /// Asks the server for its model's name.
    pub async fn connect(url: &str, api_key: Option<String>) -> Result<Self, Error> {
        #[derive(Deserialize)]
        struct Models {
            data: Vec<Model>,
        }
        #[derive(Deserialize)]
        struct Model {
            id: String,
            vocab_size: Option<u32>,
        }
        let url = url.trim_end_matches('/');
        let base_url = url.strip_suffix("/v1").unwrap_or(url).to_owned();
        let is_local = ["http://127.0.0.1:", "http://localhost:"].iter().any(|prefix| url.starts_with(prefix));
        let http = if is_local { reqwest::Client::builder().no_proxy() } else { reqwest::Client::builder() }.build()?;
        let serial = AtomicUsize::new(fastrand::usize(..1 << 20));
        let mut client = Self { http, base_url, api_key, model: String::new(), token_ids: 0..1, serial };
        let models: Models = send(client.request(Method::GET, "v1/models")).await?;
        let model = models.data.into_iter().next().ok_or(Error::NoModel)?;
        let end = model.vocab_size.unwrap_or(u32::MAX).clamp(1, 30_000);
        (client.model, client.token_ids) = (model.id, (end / 4).min(1000)..end);
        Ok(client)
    }

    pub fn model(&self) -> &str {
        &self.model
    }

    /// Runs `clients` at once, each sending its next request when the last returns, until `requests` are done.
    pub async fn measure(&self, workload: Workload, clients: usize, requests: usize) -> Result<Level, Error> {
        let begin = async |index| {
            if workload.conversation {
                Conversation::begin(self, workload, index as u64).await.map(Some)
            } else {
                Ok(None)
            }
        };
        let conversations = try_join_all((0..clients).map(begin)).await?;
        let (sent, start) = (AtomicUsize::new(0), Instant::now());
        let client = async |mut conversation: Option<Conversation>| {
            let mut samples = Vec::new();
            while sent.fetch_add(1, Ordering::Relaxed) < requests.max(clients) {
                samples.push(match &mut conversation {
                    Some(conversation) => conversation.turn(self).await?,
                    None => self.complete(workload).await?,
                });
            }
            Ok::<_, Error>(samples)
        };
        let samples: Vec<_> =
            try_join_all(conversations.into_iter().map(client)).await?.into_iter().flatten().collect();
        let level =
            Level::new(clients, samples.iter().map(|sample| sample.latency).collect(), start.elapsed().as_secs_f64());

        let prompt_tokens = samples.iter().map(|sample| sample.usage.prompt_tokens).sum::<usize>() as f64;
        let cached_tokens: usize =
            samples.iter().filter_map(|sample| sample.usage.prompt_tokens_details.as_ref()?.cached_tokens).sum();
        let window_fill = prompt_tokens / (samples.len() * workload.input_tokens) as f64;
        Ok(Level { cached_share: cached_tokens as f64 / prompt_tokens, window_fill, ..level })
    }

    async fn complete(&self, workload: Workload) -> Result<Sample, Error> {
        #[derive(Deserialize)]
        struct Response {
            usage: Usage,
        }
        // Each prompt starts with a token of its own, so no cache can find a shared prefix.
        let first = self.token_ids.start + (self.serial.fetch_add(1, Ordering::Relaxed) % self.token_ids.len()) as u32;
        let rest = std::iter::repeat_with(|| fastrand::u32(self.token_ids.clone()));
        let prompt: Vec<_> = [first].into_iter().chain(rest).take(workload.input_tokens).collect();
        // Not every server takes `best_of`, so it is sent only if ranking is to be measured.
        let count = if workload.ranked { "best_of" } else { "n" };
        let body = json!({
            "model": self.model,
            "prompt": prompt,
            count: workload.best_of,
            "max_tokens": workload.output_tokens,
            "temperature": 1.0,
            "top_k": 40,
            "ignore_eos": true,
        });
        let start = Instant::now();
        let Response { usage } = send(self.request(Method::POST, "v1/completions").json(&body)).await?;
        let latency = start.elapsed().as_secs_f64();
        let counts = [
            ("prompt", workload.input_tokens, usage.prompt_tokens),
            ("completion", workload.best_of * workload.output_tokens, usage.completion_tokens),
        ];
        match counts.into_iter().find(|(_, asked, reported)| reported < asked) {
            Some((kind, asked, reported)) => Err(Error::Shortfall { kind, asked, reported }),
            None => Ok(Sample { latency, usage }),
        }
    }

    pub(crate) fn request(&self, method: Method, route: &str) -> RequestBuilder {
        let request = self.http.request(method, format!("{}/{route}", self.base_url));
        self.api_key.iter().fold(request, RequestBuilder::bearer_auth)
    }
}

pub(crate) async fn send<T: DeserializeOwned>(request: RequestBuilder) -> Result<T, Error> {
    let response = request.send().await?;
    let (url, status) = (response.url().to_string(), response.status());
    if status.is_success() {
        Ok(response.json().await?)
    } else {
        Err(Error::Refused { url, status, body: response.text().await? })
    }
}
