//! `/v1/models`. KServe's V1 protocol shares these routes with OpenAI's, so the answers have the keys of both.

use std::collections::BTreeMap;

use axum::Json;
use axum::extract::Path;
use axum::extract::rejection::PathRejection;
use serde::Serialize;
use utoipa::ToSchema;

use crate::error::ErrorBody;
use crate::{ApiError, Blend, Call, Service};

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
    /// A fine-tune's base. Null for the base itself.
    parent: Option<String>,
    /// That of its record. Requests may give it in place of the name.
    submission_id: Option<String>,
    /// Only in a blend or a promoted name: its models' weights.
    #[serde(skip_serializing_if = "Option::is_none")]
    blend: Option<BTreeMap<String, f64>>,
}

#[derive(Serialize, ToSchema)]
pub(crate) struct Models {
    models: Vec<String>,
    object: &'static str,
    data: Vec<Model>,
}

fn model(call: &Call, service: &Service) -> Model {
    let engine = service.model().engine();
    let name = service.model().name();
    let base = call.catalog.base().model().name();
    Model {
        name: name.into(),
        ready: true,
        id: name.into(),
        object: "model",
        created: 0,
        owned_by: "mkml",
        max_model_len: engine.limits().context_tokens,
        vocab_size: engine.vocabulary_size(),
        parent: (name != base).then(|| base.into()),
        submission_id: service.submission_id.clone(),
        blend: None,
    }
}

fn blended(call: &Call, blend: &Blend) -> Model {
    let base = model(call, call.catalog.base());
    Model {
        name: blend.name.clone(),
        id: blend.name.clone(),
        parent: Some(base.name.clone()),
        submission_id: None,
        blend: Some(blend.weights.clone()),
        ..base
    }
}

/// Lists the base, then its fine-tunes, and then the blends.
#[utoipa::path(get, path = "/v1/models", responses((status = 200, body = Models), (status = "default", body = ErrorBody)))]
pub(crate) async fn list(call: Call) -> Json<Models> {
    let mut data = vec![model(&call, call.catalog.base())];
    data.extend(call.catalog.fine_tunes().iter().map(|service| model(&call, service)));
    data.extend(call.catalog.blends().iter().map(|blend| blended(&call, blend)));
    Json(Models { models: data.iter().map(|model| model.name.clone()).collect(), object: "list", data })
}

/// Describes a model, if it is ready.
#[utoipa::path(
    get, path = "/v1/models/{name}", params(("name" = String, Path)),
    responses((status = 200, body = Model), (status = "default", body = ErrorBody))
)]
pub(crate) async fn describe(
    mut call: Call,
    path: Result<Path<String>, PathRejection>,
) -> Result<Json<Model>, ApiError> {
    let choice = call.name_by_path(path, "")?;
    Ok(Json(choice.blend.map_or_else(|| model(&call, &choice.service), |blend| blended(&call, &blend))))
}
