//! vLLM's routes that load and unload a fine-tune, and the state of `--lora-store`.

use std::sync::Arc;

use axum::Json;
use axum::body::Bytes;
use axum::extract::State;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::error::ErrorBody;
use crate::fine_tunes::catalog::Owner;
use crate::fine_tunes::lora_store::StoreStatus;
use crate::fine_tunes::spec::{FineTuneSpec, LoadRequest, check_name};
use crate::{ApiError, Call, Server};

#[derive(Deserialize, ToSchema)]
pub(crate) struct UnloadRequest {
    pub lora_name: String,
}

#[derive(Serialize, ToSchema)]
pub(crate) struct Done {
    pub lora_name: String,
    /// `loaded` or `unloaded`.
    status: &'static str,
}

/// Loads a fine-tune, and answers once it can be used. 404 unless the server has `--enable-lora`.
#[utoipa::path(
    post, path = "/v1/load_lora_adapter", request_body = LoadRequest,
    responses((status = 200, body = Done), (status = "default", body = ErrorBody))
)]
pub(crate) async fn load(State(server): State<Arc<Server>>, call: Call, body: Bytes) -> Result<Json<Done>, ApiError> {
    check_enabled(&server)?;
    call.hold(body.len())?;
    let fine_tune = call.parse(body, |_, body| FineTuneSpec::read(&body)).await?;
    let lora_name = fine_tune.name.clone();
    call.catalog.load(fine_tune, Owner::Operator).await?;
    Ok(Json(Done { lora_name, status: "loaded" }))
}

/// Unloads a fine-tune. Its requests in flight finish. 404 unless the server has `--enable-lora`.
#[utoipa::path(
    post, path = "/v1/unload_lora_adapter", request_body = UnloadRequest,
    responses((status = 200, body = Done), (status = "default", body = ErrorBody))
)]
pub(crate) async fn unload(State(server): State<Arc<Server>>, call: Call, body: Bytes) -> Result<Json<Done>, ApiError> {
    check_enabled(&server)?;
    let UnloadRequest { lora_name } = call.parse(body, |_, body| body.read()).await?;
    check_name("lora_name", &lora_name)?;
    call.catalog.unload(&lora_name, Owner::Operator).await?;
    Ok(Json(Done { lora_name, status: "unloaded" }))
}

fn check_enabled(server: &Server) -> Result<(), ApiError> {
    if server.config.has_lora_routes {
        return Ok(());
    }
    Err(ApiError::not_found("this route is off. Start the server with --enable-lora"))
}

/// What this replica has made of its `--lora-store`. 404 without one.
#[utoipa::path(
    get, path = "/v1/lora_store", operation_id = "lora_store",
    responses((status = 200, body = StoreStatus), (status = "default", body = ErrorBody))
)]
pub(crate) async fn status(State(server): State<Arc<Server>>, _: Call) -> Result<Json<StoreStatus>, ApiError> {
    let store = server.lora_store.get().ok_or_else(|| ApiError::not_found("the server has no --lora-store"))?;
    Ok(Json(store.status()))
}
