//! `/generate`, as MK1's Flywheel had it.

use axum::body::Bytes;
use axum::response::Response;
use mkml_core::{CutReplies, Model, Options};
use mkml_engine::{Reply, Request, Sampling};
use mkml_loader::PromptText;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::dialects;
use crate::call::Provenance;
use crate::error::ErrorBody;
use crate::json::{Body, ModelChoice, Salted, Seed, Words};
use crate::{ApiError, Call, now};

/// Only for the schema.
#[derive(Deserialize, ToSchema)]
#[expect(dead_code)]
pub(crate) struct GenerateRequest {
    #[serde(flatten)]
    #[schema(inline)]
    settings: Settings,
    #[serde(flatten)]
    #[schema(inline)]
    choice: ModelChoice,
    #[serde(flatten)]
    #[schema(inline)]
    salted: Salted,
}

#[derive(Deserialize, ToSchema)]
struct Settings {
    /// Special tokens spelled in it are special.
    text: String,
    #[schema(default = 64)]
    max_tokens: Option<usize>,
    #[schema(default = 1)]
    num_samples: Option<usize>,
    /// A longer text loses its start. 0 means no cut.
    #[serde(default)]
    max_input_tokens: usize,
    /// Only these tokens end a sample: the model's own do not.
    #[serde(default)]
    eos_token_ids: Vec<u32>,
    stop: Option<Words>,
    #[schema(default = 1.0)]
    temperature: Option<f32>,
    #[schema(default = 50)]
    top_k: Option<i64>,
    #[schema(default = 1.0)]
    top_p: Option<f32>,
    #[serde(default)]
    presence_penalty: f32,
    #[serde(default)]
    frequency_penalty: f32,
    #[schema(value_type = Option<i64>)]
    seed: Option<Seed>,
}

/// Times are in seconds since 1970.
#[derive(Serialize, ToSchema)]
pub(crate) struct GenerateResponse {
    created: f64,
    finished: f64,
    num_samples: usize,
    prompt: String,
    prompt_tokens: usize,
    responses: Vec<Sample>,
    model_name: String,
    #[serde(flatten)]
    #[schema(inline)]
    provenance: Provenance,
}

#[derive(Serialize, ToSchema)]
struct Sample {
    text: String,
    generated_tokens: usize,
    finished: f64,
    finish_reason: &'static str,
}

/// Continues a text, and returns every sample.
#[utoipa::path(
    post, path = "/generate", request_body = GenerateRequest,
    responses((status = 200, body = GenerateResponse), (status = "default", body = ErrorBody))
)]
pub(crate) async fn generate(call: Call, body: Bytes) -> Result<Response, ApiError> {
    let response =
        call.prepare(body, |call, body| GenerateInput::read(call, body)?.tokenize(call)).await?.run(&call).await?;
    call.answer(0, |_| Ok(response)).await
}

/// A body whose parameters have been checked.
pub(crate) struct GenerateInput {
    text: String,
    max_input_tokens: usize,
    options: Options,
    created: f64,
}

pub(crate) struct Generate {
    request: Request,
    /// The answer repeats it.
    text: String,
    created: f64,
}

impl GenerateInput {
    /// Those of OpenAI's parameters that it has. The model's end tokens are always ignored here.
    const PARAMETERS: [&str; 8] =
        ["max_tokens", "stop", "temperature", "top_k", "top_p", "presence_penalty", "frequency_penalty", "ignore_eos"];

    pub fn read(call: &Call, body: Body) -> Result<Self, ApiError> {
        let created = now();
        dialects::refuse_all_but(&Self::PARAMETERS, call.model(), &body, "Use /v1/completions")?;
        let asked: Settings = body.read()?;
        let options = Options {
            candidates: asked.num_samples.unwrap_or(1),
            max_tokens: asked.max_tokens.unwrap_or(64),
            sampling: Sampling {
                temperature: asked.temperature.unwrap_or(1.0),
                top_k: asked.top_k.unwrap_or(50),
                top_p: asked.top_p.unwrap_or(1.0),
                presence_penalty: asked.presence_penalty,
                frequency_penalty: asked.frequency_penalty,
                ..Sampling::default()
            },
            stop: Words::list(asked.stop),
            stop_tokens: asked.eos_token_ids,
            ignore_eos: true,
            seed: asked.seed.and_then(Seed::fixed),
            cache_salt: body.cache_salt()?,
            ..Options::default()
        };
        call.model().check_early(&options).map_err(renamed)?;
        Ok(Self { text: asked.text, max_input_tokens: asked.max_input_tokens, options, created })
    }

    pub fn tokenize(self, call: &Call) -> Result<Generate, ApiError> {
        let prompt = encode(call.model(), &self.text, self.max_input_tokens).map_err(renamed)?;
        let request = call.accept(call.model().request(prompt, self.options)?).map_err(renamed)?;
        call.hold(self.text.len())?;
        Ok(Generate { request, text: self.text, created: self.created })
    }
}

impl Generate {
    pub async fn run(self, call: &Call) -> Result<GenerateResponse, ApiError> {
        let submitted = now();
        let completion = call.generate(self.request).await.map_err(renamed)?;
        let replies = call.model().finish(CutReplies::Stand, completion.replies).await?;
        let finished = now();
        let sample = |Reply { text, scores, finish, time }| Sample {
            text,
            generated_tokens: scores.tokens.len(),
            finished: finished.min(submitted + time.as_secs_f64()),
            finish_reason: finish.name(),
        };
        Ok(GenerateResponse {
            created: self.created,
            finished,
            num_samples: replies.len(),
            prompt: self.text,
            prompt_tokens: completion.prompt_tokens,
            responses: replies.into_iter().map(sample).collect(),
            model_name: call.model().name().into(),
            provenance: Provenance::of(call),
        })
    }
}

/// Keeps the BOS and the text's end.
fn encode(model: &Model, text: &str, max_tokens: usize) -> Result<Vec<u32>, mkml_core::Error> {
    let tokenizer = model.tokenizer();
    if !(1..=model.engine().limits().context_tokens).contains(&max_tokens) {
        return model.encode(&PromptText::template(text), true);
    }
    let mut ids = tokenizer.encode(&PromptText::template(tokenizer.end_holding(text, max_tokens)?), true)?;
    let first = usize::from(tokenizer.bos().is_some());
    ids.drain(first..first + ids.len().saturating_sub(max_tokens));
    ids.shrink_to_fit();
    Ok(ids)
}

fn renamed(error: impl Into<ApiError>) -> ApiError {
    error.into().renamed(|field| field.replace("prompt", "text").replace("best_of", "num_samples"))
}
