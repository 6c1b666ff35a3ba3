//! A server's address and key.

use std::time::{Duration, Instant};

use reqwest::header::AUTHORIZATION;
use reqwest::{Method, RequestBuilder, Response, StatusCode};
use serde::Deserialize;
use serde::de::{DeserializeOwned, IgnoredAny};
use serde_json::Value;

use crate::Error;
use crate::level::{Sample, Usage};

/// An error page is quoted no further.
const QUOTED_BYTES: usize = 500;
const BUSY_RETRIES: u32 = 6;
const KEY_CHECK_TIMEOUT: Duration = Duration::from_secs(30);

/// Of an answer of `/chat`.
#[derive(Deserialize)]
pub struct BestReply {
    pub model_output: String,
}

#[derive(Clone)]
pub struct Endpoint {
    http: reqwest::Client,
    base_url: String,
    api_key: Option<String>,
    pub(crate) model: Option<String>,
}

impl Endpoint {
    pub fn new(url: &str, api_key: Option<String>) -> Result<Self, Error> {
        let url = url.trim_end_matches('/');
        let base_url = url.strip_suffix("/v1").unwrap_or(url).to_owned();
        let is_local = ["http://127.0.0.1:", "http://localhost:"].iter().any(|prefix| url.starts_with(prefix));
        let http = if is_local { reqwest::Client::builder().no_proxy() } else { reqwest::Client::builder() }.build()?;
        Ok(Self { http, base_url, api_key, model: None })
    }

    /// Has every request name this model, which may be a fine-tune.
    pub fn with_model(self, model: String) -> Self {
        Self { model: Some(model), ..self }
    }

    /// Confirms that a request without a key gets 401, and that this endpoint's key, if any, is taken.
    pub async fn check_key(&self) -> Result<(), Error> {
        let list_models = async |api_key| {
            let endpoint = Self { api_key, ..self.clone() };
            match successful(endpoint.request(Method::GET, "v1/models").timeout(KEY_CHECK_TIMEOUT)).await {
                Err(Error::Refused { status: StatusCode::UNAUTHORIZED, .. }) => Ok(false),
                answer => answer.map(|_| true),
            }
        };
        if list_models(None).await? {
            return Err(Error::Open);
        }
        if self.api_key.is_some() && !list_models(self.api_key.clone()).await? {
            return Err(Error::WrongKey);
        }
        Ok(())
    }

    /// Returns the answer to a `/chat` body.
    pub(crate) async fn chat<T: DeserializeOwned>(&self, body: &Value, timeout: Duration) -> Result<T, Error> {
        let mut body = body.clone();
        if let Some((fields, model)) = body.as_object_mut().zip(self.model.clone()) {
            fields.insert("model".into(), model.into());
        }
        self.post("chat", &body, timeout).await
    }

    /// The same, but waits ever longer while the server's queue is full.
    pub async fn chat_retrying<T: DeserializeOwned>(&self, body: &Value, timeout: Duration) -> Result<T, Error> {
        for retry in 0..BUSY_RETRIES {
            match self.chat(body, timeout).await {
                Err(Error::Refused { status: StatusCode::TOO_MANY_REQUESTS, .. }) => {
                    tokio::time::sleep(Duration::from_millis(500 << retry)).await;
                }
                outcome => return outcome,
            }
        }
        self.chat(body, timeout).await
    }

    /// The answer of any route that takes JSON.
    pub async fn post<T: DeserializeOwned>(&self, route: &str, body: &Value, timeout: Duration) -> Result<T, Error> {
        send(self.request(Method::POST, route).json(body).timeout(timeout)).await
    }

    pub(crate) fn request(&self, method: Method, route: &str) -> RequestBuilder {
        let request = self.http.request(method, format!("{}/{route}", self.base_url));
        self.api_key.iter().fold(request, RequestBuilder::bearer_auth)
    }
}

pub(crate) async fn send<T: DeserializeOwned>(request: RequestBuilder) -> Result<T, Error> {
    Ok(successful(request).await?.json().await?)
}

/// Sends a request that generates. Its times count from when it was `due`.
pub(crate) async fn time(request: RequestBuilder, due: Instant) -> Result<Sample, Error> {
    #[derive(Deserialize)]
    struct ChatAnswer {
        usage: Usage,
        #[serde(default)]
        candidates: Vec<IgnoredAny>,
    }
    let late = due.elapsed().as_secs_f64();
    let response = successful(request).await?;
    let first_token = server_timing(&response, "first_token").map(|seconds| late + seconds);
    let has_reward_model = server_timing(&response, "reward").is_some();
    let ChatAnswer { usage, candidates } = response.json().await?;
    Ok(Sample {
        latency: due.elapsed().as_secs_f64(),
        first_token,
        has_reward_model,
        usage,
        candidates: candidates.len(),
    })
}

/// In seconds. Only mkml gives these.
fn server_timing(response: &Response, name: &str) -> Option<f64> {
    let headers = response.headers().get_all("server-timing").iter().filter_map(|value| value.to_str().ok());
    let mut timings = headers.flat_map(|header| header.split(','));
    let milliseconds = timings.find_map(|timing| timing.trim().strip_prefix(name)?.strip_prefix(";dur="))?;
    Some(milliseconds.parse::<f64>().ok()? / 1e3)
}

async fn successful(request: RequestBuilder) -> Result<Response, Error> {
    let (client, request) = request.build_split();
    let request = request?;
    let headers = request.headers().get_all(AUTHORIZATION).iter();
    let credentials: Vec<_> =
        headers.filter_map(|value| Some(value.to_str().ok()?.split_once(' ')?.1.to_owned())).collect();
    let response = client.execute(request).await?;
    let (route, status) = (response.url().path().to_owned(), response.status());
    if status.is_success() {
        return Ok(response);
    }
    // An error page may quote the request.
    let mut body = credentials.iter().fold(response.text().await?, |body, secret| body.replace(secret, "<hidden>"));
    body.truncate(body.floor_char_boundary(QUOTED_BYTES));
    Err(Error::Refused { route, status, body })
}
