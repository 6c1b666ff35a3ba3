//! The probes, and the version.

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use serde_json::{Value, json};

use crate::{ApiError, Call, Server};

/// The readiness probe.
#[utoipa::path(get, path = "/health", responses((status = 200, description = "Ready"), (status = 503, description = "Loading, draining or broken")))]
pub(crate) async fn ready(_: Call) -> Json<Value> {
    Json(json!({ "status": "ready" }))
}

/// The liveness probe.
#[utoipa::path(get, path = "/health/live", responses((status = 200, description = "Alive"), (status = 503, description = "Broken")))]
pub(crate) async fn live(State(server): State<Arc<Server>>) -> Result<Json<Value>, ApiError> {
    server.check_alive().map(|()| Json(json!({ "status": "alive" })))
}

/// The release, and the commit that it was built from.
#[utoipa::path(get, path = "/version", responses((status = 200, description = "`version` and `commit`")))]
pub(crate) async fn version(State(server): State<Arc<Server>>) -> Json<Value> {
    Json(json!({ "version": env!("CARGO_PKG_VERSION"), "commit": server.config.commit }))
}
