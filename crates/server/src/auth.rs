//! `--api-key`.

use std::sync::Arc;

use axum::extract::{Request, State};
use axum::http::{StatusCode, header};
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
    let header = request.headers().get(header::AUTHORIZATION).map_or(&[][..], |value| value.as_bytes());
    let offered =
        header.split_at_checked("bearer ".len()).filter(|(scheme, _)| scheme.eq_ignore_ascii_case(b"bearer "));
    // Comparing digests keeps even the key's length out of the timing.
    let matches = |key: &String| {
        offered.is_some_and(|(_, offered)| Sha256::digest(offered)[..].ct_eq(&Sha256::digest(key)[..]).into())
    };
    if server.api_key.as_ref().is_none_or(matches) {
        return Ok(next.run(request).await);
    }
    Err(ApiError::new(
        StatusCode::UNAUTHORIZED,
        "the API key is missing or wrong. Send it as `Authorization: Bearer KEY`",
    ))
}
