//! Reads request bodies, within limits on their size, their sum and their time.

use std::sync::Arc;

use axum::body::{Body, Bytes, HttpBody};
use axum::extract::{Request, State};
use axum::http::StatusCode;
use axum::middleware::Next;
use axum::response::Response;
use futures_util::StreamExt;

use crate::memory::budget::{MIB, Reservation, Reserved};
use crate::{ApiError, Server};

const MAX_BODY_BYTES: usize = 4 * MIB;
/// A client that is still sending does not hear its refusal, so this much of a refused body is read anyway.
const MAX_DISCARDED_BYTES: usize = 64 * MIB;

pub(crate) async fn read_body(
    State(server): State<Arc<Server>>,
    request: Request,
    next: Next,
) -> Result<Response, ApiError> {
    let (parts, body) = request.into_parts();
    let Ok(bytes) =
        tokio::time::timeout(server.config.client_timeout, read(body, server.budget.bodies.reserve())).await
    else {
        let message = format!("the body took over {:?}, the server's --client-timeout", server.config.client_timeout);
        return Err(ApiError::new(StatusCode::REQUEST_TIMEOUT, message));
    };
    Ok(next.run(Request::from_parts(parts, bytes?.into())).await)
}

async fn read(body: Body, reservation: Reservation) -> Result<Bytes, ApiError> {
    if body.size_hint().lower() > MAX_DISCARDED_BYTES as u64 {
        return Err(too_large());
    }
    let mut chunks = body.into_data_stream();
    let mut kept = Ok(Reserved { bytes: Vec::new(), reservation });
    let mut received = 0;
    while let Some(chunk) = chunks.next().await.filter(|_| received <= MAX_DISCARDED_BYTES) {
        let chunk =
            chunk.map_err(|error| ApiError::new(StatusCode::BAD_REQUEST, format!("the body was cut: {error}")))?;
        received += chunk.len();
        if received > MAX_BODY_BYTES {
            kept = Err(too_large());
        }
        // Bytes count as they come, so a client cannot reserve what it does not send.
        kept = kept.and_then(|mut body| {
            body.reservation.resize(received)?;
            body.bytes.extend_from_slice(&chunk);
            Ok(body)
        });
    }
    kept.map(Bytes::from_owner)
}

fn too_large() -> ApiError {
    ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, format!("the body is over the limit of {} MiB", MAX_BODY_BYTES / MIB))
}
