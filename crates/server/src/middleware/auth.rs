//! `--api-key`.

use std::sync::Arc;

use axum::extract::{Request, State};
use axum::http::StatusCode;
use axum::middleware::Next;
use axum::response::Response;
use sha2::{Digest, Sha256};
use subtle::ConstantTimeEq;

use crate::{ApiError, Server};

pub(crate) async fn require_key(
    State(server): State<Arc<Server>>,
    request: Request,
    next: Next,
) -> Result<Response, ApiError> {
    let [authorization, api_key] =
        ["authorization", "x-api-key"].map(|name| Some(request.headers().get(name)?.as_bytes()));
    let bearer = authorization.and_then(|value| value.split_at_checked("bearer ".len()));
    let bearer = bearer.filter(|(scheme, _)| scheme.eq_ignore_ascii_case(b"bearer ")).map(|(_, key)| key);
    // The second header is for a proxy that takes the first for itself, as the Kubernetes API server does.
    let offers = [bearer, api_key];
    // Comparing digests keeps even the key's length out of the timing.
    let matches = |key: &String| {
        offers.iter().flatten().any(|offered| Sha256::digest(offered)[..].ct_eq(&Sha256::digest(key)[..]).into())
    };
    if server.config.api_key.as_ref().is_none_or(matches) {
        return Ok(next.run(request).await);
    }
    Err(ApiError::new(
        StatusCode::UNAUTHORIZED,
        "the API key is missing or wrong. Send it as `Authorization: Bearer KEY`",
    ))
}
