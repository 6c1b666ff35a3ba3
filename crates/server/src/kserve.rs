//! KServe's V1 protocol. It shares `/v1/models` with OpenAI's, so those answers have the keys of both.

use axum::Json;
use axum::extract::Path;
use axum::extract::rejection::PathRejection;
use futures_util::future::try_join_all;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use utoipa::ToSchema;

use crate::chat::{ChatResponse, chat};
use crate::error::ErrorBody;
use crate::generate::{GenerateResponse, generate};
use crate::json::Body;
use crate::{ApiError, Call, Service};

#[derive(Serialize, ToSchema)]
pub(crate) struct Model {
    name: String,
    ready: bool,
    id: String,
    object: &'static str,
    created: u64,
    owned_by: &'static str,
    max_model_len: usize,
    vocab_size: usize,
}

#[derive(Serialize, ToSchema)]
pub(crate) struct Models {
    models: Vec<String>,
    object: &'static str,
    data: Vec<Model>,
}

#[derive(Deserialize, ToSchema)]
pub(crate) struct Instances {
    /// Bodies of `/generate`, if they have `text`, or else of `/chat`.
    #[schema(value_type = Vec<Object>)]
    instances: Vec<Map<String, Value>>,
}

#[derive(Serialize, ToSchema)]
pub(crate) struct Predictions {
    predictions: Vec<Prediction>,
}

#[derive(Serialize, ToSchema)]
#[serde(untagged)]
enum Prediction {
    Chat(ChatResponse),
    Generate(GenerateResponse),
}

fn model(Service { name, engine, .. }: &Service) -> Model {
    let (max_model_len, vocab_size) = (engine.limits().context_tokens, engine.vocabulary_size());
    Model {
        name: name.clone(),
        ready: true,
        id: name.clone(),
        object: "model",
        created: 0,
        owned_by: "mkml",
        max_model_len,
        vocab_size,
    }
}

/// Lists the one model.
#[utoipa::path(get, path = "/v1/models", responses((status = 200, body = Models), (status = "default", body = ErrorBody)))]
pub(crate) async fn list(call: Call) -> Json<Models> {
    Json(Models { models: vec![call.service.name.clone()], object: "list", data: vec![model(&call.service)] })
}

/// Describes the model, if it is ready.
#[utoipa::path(
    get, path = "/v1/models/{name}", params(("name" = String, Path)),
    responses((status = 200, body = Model), (status = "default", body = ErrorBody))
)]
pub(crate) async fn describe(call: Call, path: Result<Path<String>, PathRejection>) -> Result<Json<Model>, ApiError> {
    call.check_path(path, "").map(|()| Json(model(&call.service)))
}

/// Answers several requests at once. If one fails, all do.
#[utoipa::path(
    post, path = "/v1/models/{name}:predict", params(("name" = String, Path)), request_body = Instances,
    responses((status = 200, body = Predictions), (status = "default", body = ErrorBody))
)]
pub(crate) async fn predict(
    call: Call,
    path: Result<Path<String>, PathRejection>,
    body: Body,
) -> Result<Json<Predictions>, ApiError> {
    call.check_path(path, ":predict")?;
    let Instances { instances } = body.read()?;
    call.check_batch("instances", instances.len())?;
    let answers = instances.into_iter().enumerate().map(|(index, instance)| {
        let call = call.clone();
        async move {
            let prediction = match instance.contains_key("text") {
                true => generate(call, Body(instance.into())).await.map(|Json(answer)| Prediction::Generate(answer)),
                false => chat(call, Body(instance.into())).await.map(|Json(answer)| Prediction::Chat(answer)),
            };
            prediction.map_err(|error| error.renamed(|field| format!("instances[{index}].{field}")))
        }
    });
    Ok(Json(Predictions { predictions: try_join_all(answers).await? }))
}
