//! Reads request bodies, within limits on their size, their sum and their time.

use std::sync::Arc;

use axum::body::HttpBody;
use axum::extract::{Request, State};
use axum::http::StatusCode;
use axum::middleware::Next;
use axum::response::Response;
use futures_util::StreamExt;

use crate::{ApiError, Server};

const MIB: usize = 1 << 20;
const MAX_BODY_BYTES: usize = 4 * MIB;
pub(crate) const MAX_HELD_BYTES: usize = 128 * MIB;
/// A client that is still sending does not hear its refusal, so this much of a body that is too large is read anyway.
const MAX_DISCARDED_BYTES: usize = 64 * MIB;

pub(crate) async fn read_body(
    State(server): State<Arc<Server>>,
    request: Request,
    next: Next,
) -> Result<Response, ApiError> {
    let too_large = || {
        ApiError::new(
            StatusCode::PAYLOAD_TOO_LARGE,
            format!("the body is over the limit of {} MiB", MAX_BODY_BYTES / MIB),
        )
    };
    let crowded = |_| {
        ApiError::new(
            StatusCode::TOO_MANY_REQUESTS,
            format!("the bodies in flight are at their limit of {} MiB", MAX_HELD_BYTES / MIB),
        )
    };
    let (parts, body) = request.into_parts();
    if body.size_hint().lower() > MAX_DISCARDED_BYTES as u64 {
        return Err(too_large());
    }
    // Bytes count as they come, so a client cannot reserve what it does not send.
    let mut share = server.body_bytes.try_acquire_many(0).map_err(crowded)?;
    let read = async {
        let (mut chunks, mut bytes, mut received) = (body.into_data_stream(), Vec::new(), 0);
        while let Some(chunk) = chunks.next().await.filter(|_| received <= MAX_DISCARDED_BYTES) {
            let chunk =
                chunk.map_err(|error| ApiError::new(StatusCode::BAD_REQUEST, format!("the body was cut: {error}")))?;
            received += chunk.len();
            if received <= MAX_BODY_BYTES {
                share.merge(server.body_bytes.try_acquire_many(chunk.len() as u32).map_err(crowded)?);
                bytes.extend_from_slice(&chunk);
            }
        }
        if received <= MAX_BODY_BYTES { Ok(bytes) } else { Err(too_large()) }
    };
    let late = |_| {
        ApiError::new(
            StatusCode::REQUEST_TIMEOUT,
            format!("the body took over {:?}, the server's --client-timeout", server.patience),
        )
    };
    let bytes = tokio::time::timeout(server.patience, read).await.map_err(late)??;
    Ok(next.run(Request::from_parts(parts, bytes.into())).await)
}
