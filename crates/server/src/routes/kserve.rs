//! KServe's V1 `:predict`.

use axum::body::Bytes;
use axum::extract::Path;
use axum::extract::rejection::PathRejection;
use axum::response::Response;
use futures_util::future::try_join_all;
use serde::Serialize;
use serde_json::Value;
use utoipa::ToSchema;

use super::chat::{Chat, ChatInput, ChatResponse};
use super::generate::{Generate, GenerateInput, GenerateResponse};
use crate::error::ErrorBody;
use crate::json::Body;
use crate::{ApiError, Call};

/// Only for the schema.
#[derive(ToSchema)]
#[expect(dead_code)]
pub(crate) struct Instances {
    /// Bodies of `/generate`, if they have `text`, or else of `/chat`.
    #[schema(value_type = Vec<Object>)]
    instances: Vec<Value>,
}

#[derive(Serialize, ToSchema)]
pub(crate) struct Predictions {
    predictions: Vec<Prediction>,
}

#[derive(Serialize, ToSchema)]
#[serde(untagged)]
enum Prediction {
    Chat(Box<ChatResponse>),
    Generate(GenerateResponse),
}

/// Answers several requests at once. If one fails, all do.
#[utoipa::path(
    post, path = "/v1/models/{name}:predict", params(("name" = String, Path)), request_body = Instances,
    responses((status = 200, body = Predictions), (status = "default", body = ErrorBody))
)]
pub(crate) async fn predict(
    mut call: Call,
    path: Result<Path<String>, PathRejection>,
    body: Bytes,
) -> Result<Response, ApiError> {
    call.name_by_path(path, ":predict")?;
    let instances = call.prepare(body, instances).await?;
    let run = async |(index, instance): (usize, Instance)| instance.run(&call).await.map_err(within(index));
    let predictions = try_join_all(instances.into_iter().enumerate().map(run)).await?;
    call.answer(0, |_| Ok(Predictions { predictions })).await
}

fn instances(call: &Call, mut body: Body) -> Result<Vec<Instance>, ApiError> {
    let mut instances = match body.take("instances") {
        Some(Value::Array(instances)) => instances,
        Some(_) => return Err(ApiError::invalid("instances", "is not valid: expected a list")),
        None => return Err(ApiError::invalid("instances", "is required")),
    };
    call.check_batch("instances", instances.len())?;
    if let Some(index) = instances.iter().position(|instance| !instance.is_object()) {
        return Err(ApiError::invalid(&format!("instances[{index}]"), "is not valid: expected an object"));
    }
    if let Some(salt) = body.take("cache_salt") {
        call.hold(instances.len() * salt.to_string().len())?;
        for instance in instances.iter_mut().filter(|instance| instance.get("cache_salt").is_none()) {
            instance["cache_salt"] = salt.clone();
        }
    }
    // All are checked before any is tokenized.
    let read = |(index, instance)| Input::read(call, Body(instance)).map_err(within(index));
    let inputs: Vec<_> = instances.into_iter().enumerate().map(read).collect::<Result<_, _>>()?;
    inputs.into_iter().enumerate().map(|(index, input)| input.tokenize(call).map_err(within(index))).collect()
}

enum Input {
    Chat(Box<ChatInput>),
    Generate(Box<GenerateInput>),
}

impl Input {
    fn read(call: &Call, body: Body) -> Result<Self, ApiError> {
        call.choose_by_body(&body)?;
        if body.0.get("text").is_some() {
            Ok(Self::Generate(GenerateInput::read(call, body)?.into()))
        } else {
            Ok(Self::Chat(ChatInput::read(call, body)?.into()))
        }
    }

    fn tokenize(self, call: &Call) -> Result<Instance, ApiError> {
        match self {
            Self::Chat(input) => input.tokenize(call).map(Instance::Chat),
            Self::Generate(input) => input.tokenize(call).map(Instance::Generate),
        }
    }
}

enum Instance {
    Chat(Chat),
    Generate(Generate),
}

impl Instance {
    async fn run(self, call: &Call) -> Result<Prediction, ApiError> {
        match self {
            Self::Chat(chat) => Ok(Prediction::Chat(chat.run(call).await?.into())),
            Self::Generate(generate) => generate.run(call).await.map(Prediction::Generate),
        }
    }
}

fn within(index: usize) -> impl FnOnce(ApiError) -> ApiError {
    move |error| error.renamed(|field| format!("instances[{index}].{field}"))
}
