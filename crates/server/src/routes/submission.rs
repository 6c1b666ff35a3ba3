//! `/v1/submissions/{name}`: the settings that a model is served with, as a submission file.

use axum::extract::Path;
use axum::extract::rejection::PathRejection;
use axum::response::Response;
use mkml_chat::{Formatter, GenerationParams};
use serde::Serialize;
use serde_json::{Map, Value};
use utoipa::ToSchema;

use crate::error::ErrorBody;
use crate::{ApiError, Call};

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
    let choice = call.name_by_path(path, "")?;
    if let Some(blend) = choice.blend {
        return Err(ApiError::not_found(format!("{blend} is a blend, and each of its models has its own submission")));
    }
    let mut sources = choice.service.sources.clone();
    for value in sources.values_mut() {
        if let Value::String(text) = value {
            *text = mkml_store::redact(text);
        }
    }
    let submission = choice.service.submission();
    call.respond(&SubmissionFile {
        sources,
        model_name: choice.service.model().name(),
        generation_params: &submission.generation_params,
        formatter: &submission.formatter,
        reward_formatter: submission.reward_formatter.as_ref(),
    })
}
