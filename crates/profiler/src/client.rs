//! Sends the requests.

use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Instant;

use futures_util::future::try_join_all;
use reqwest::{Method, RequestBuilder};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::{Error, Level};

#[derive(Clone, Copy, Debug, Serialize)]
pub struct Workload {
    pub input_tokens: usize,
    pub output_tokens: usize,
    pub best_of: usize,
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
        let models: Models = send(client.request(Method::GET, "models")).await?;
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
        let (sent, start) = (AtomicUsize::new(0), Instant::now());
        let client = async || {
            let mut latencies = Vec::new();
            while sent.fetch_add(1, Ordering::Relaxed) < requests.max(clients) {
                latencies.push(self.time_request(workload).await?);
            }
            Ok::<_, Error>(latencies)
        };
        let latencies = try_join_all((0..clients).map(|_| client())).await?.concat();
        Ok(Level::new(clients, latencies, start.elapsed().as_secs_f64()))
    }

    async fn time_request(&self, workload: Workload) -> Result<f64, Error> {
        #[derive(Deserialize)]
        struct Response {
            usage: Usage,
        }
        #[derive(Deserialize)]
        struct Usage {
            prompt_tokens: usize,
            completion_tokens: usize,
        }
        // Each prompt starts with a token of its own, so no cache can find a shared prefix.
        let first = self.token_ids.start + (self.serial.fetch_add(1, Ordering::Relaxed) % self.token_ids.len()) as u32;
        let rest = std::iter::repeat_with(|| fastrand::u32(self.token_ids.clone()));
        let prompt: Vec<_> = [first].into_iter().chain(rest).take(workload.input_tokens).collect();
        // `n` rather than `best_of`: every server takes it, and counts all the candidates in `usage`.
        let body = json!({
            "model": self.model,
            "prompt": prompt,
            "n": workload.best_of,
            "max_tokens": workload.output_tokens,
            "temperature": 1.0,
            "top_k": 40,
            "ignore_eos": true,
        });
        let start = Instant::now();
        let Response { usage } = send(self.request(Method::POST, "completions").json(&body)).await?;
        let latency = start.elapsed().as_secs_f64();
        let counts = [
            ("prompt", workload.input_tokens, usage.prompt_tokens),
            ("completion", workload.best_of * workload.output_tokens, usage.completion_tokens),
        ];
        match counts.into_iter().find(|(_, asked, reported)| reported < asked) {
            Some((kind, asked, reported)) => Err(Error::Shortfall { kind, asked, reported }),
            None => Ok(latency),
        }
    }

    fn request(&self, method: Method, route: &str) -> RequestBuilder {
        let request = self.http.request(method, format!("{}/v1/{route}", self.base_url));
        self.api_key.iter().fold(request, RequestBuilder::bearer_auth)
    }
}

async fn send<T: DeserializeOwned>(request: RequestBuilder) -> Result<T, Error> {
    let response = request.send().await?;
    let (url, status) = (response.url().to_string(), response.status());
    if status.is_success() {
        Ok(response.json().await?)
    } else {
        Err(Error::Refused { url, status, body: response.text().await? })
    }
}
