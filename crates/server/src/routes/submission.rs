//! `/v1/submissions/{name}`: the settings that a model is served with, as a submission file.

use axum::body::Bytes;
use axum::extract::Path;
use axum::extract::rejection::PathRejection;
use axum::response::Response;
use mkml_chat::{Formatter, GenerationParams};
use serde::Serialize;
use serde_json::{Map, Value};
use utoipa::ToSchema;

use super::chat::{ChatInput, ChatRequest};
use crate::error::ErrorBody;
use crate::fine_tunes::catalog::Choice;
use crate::{ApiError, Call, Service};

#[derive(Serialize, ToSchema)]
pub(crate) struct SubmissionFile<'a> {
    /// `model_repo`, and the other keys that say what the model is made from.
    #[serde(flatten)]
    #[schema(ignore)]
    sources: Map<String, Value>,
    model_name: &'a str,
    generation_params: &'a GenerationParams,
    formatter: &'a Formatter,
    /// Null unless the submission has one, since it would take the place of a reward model's chat template.
    reward_formatter: Option<&'a Formatter>,
}

/// A file that `mkml submit` takes, with every default spelled out that does not depend on the reward model.
#[utoipa::path(
    get, path = "/v1/submissions/{name}", params(("name" = String, Path)),
    responses((status = 200, body = SubmissionFile), (status = "default", body = ErrorBody))
)]
pub(crate) async fn show(mut call: Call, path: Result<Path<String>, PathRejection>) -> Result<Response, ApiError> {
    let choice = one_model(call.name_by_path(path, "")?)?;
    let submission = choice.service.submission();
    call.respond(&file(&choice.service, &submission.generation_params, &submission.formatter))
}

/// The same, with the settings of a `/chat` body. It refuses what `/chat` would, and generates nothing.
#[utoipa::path(
    post, path = "/v1/submissions/{name}", params(("name" = String, Path)), request_body = ChatRequest,
    responses((status = 200, body = SubmissionFile), (status = "default", body = ErrorBody))
)]
pub(crate) async fn amend(
    mut call: Call,
    path: Result<Path<String>, PathRejection>,
    body: Bytes,
) -> Result<Response, ApiError> {
    one_model(call.name_by_path(path, "")?)?;
    call.prepare(body, |call, body| {
        let ChatInput(turn) = ChatInput::read(call, body)?;
        call.service().chat.prepare(&turn)?;
        call.respond(&file(call.service(), &turn.params, &turn.formatter))
    })
    .await
}

fn one_model(choice: Choice) -> Result<Choice, ApiError> {
    match choice.blend.as_ref().filter(|blend| blend.weights.len() > 1) {
        Some(blend) => Err(ApiError::not_found(format!(
            "{} is a blend, and each of its models has its own submission",
            blend.name
        ))),
        None => Ok(choice),
    }
}

fn file<'a>(
    service: &'a Service,
    generation_params: &'a GenerationParams,
    formatter: &'a Formatter,
) -> SubmissionFile<'a> {
    let mut sources = service.sources.clone();
    for value in sources.values_mut() {
        if let Value::String(text) = value {
            *text = mkml_store::redact(text);
        }
    }
    let reward_formatter = service.submission().reward_formatter.as_ref();
    SubmissionFile { sources, model_name: service.model().name(), generation_params, formatter, reward_formatter }
}
