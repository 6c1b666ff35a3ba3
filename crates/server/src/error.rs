//! Errors, in OpenAI's shape.

use std::fmt;

use axum::Json;
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use mkml_engine::{Failure, Rejection};
use serde_json::json;

#[derive(Debug)]
pub struct ApiError {
    status: StatusCode,
    message: String,
    field: Option<String>,
}

impl ApiError {
    pub(crate) fn new(status: StatusCode, message: impl ToString) -> Self {
        Self { status, message: message.to_string(), field: None }
    }

    pub(crate) fn invalid(field: &str, problem: impl fmt::Display) -> Self {
        Self { status: StatusCode::BAD_REQUEST, message: format!("{field} {problem}"), field: Some(field.into()) }
    }

    pub(crate) fn internal(cause: impl ToString) -> Self {
        Self::new(StatusCode::INTERNAL_SERVER_ERROR, cause)
    }
}

impl fmt::Display for ApiError {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for ApiError {}

impl From<Rejection> for ApiError {
    fn from(rejection: Rejection) -> Self {
        match rejection {
            Rejection::Invalid { field, problem } => Self::invalid(field, problem),
            Rejection::Busy => Self::new(StatusCode::TOO_MANY_REQUESTS, rejection),
            Rejection::Stopped => Self::new(StatusCode::SERVICE_UNAVAILABLE, rejection),
        }
    }
}

impl From<Failure> for ApiError {
    fn from(failure: Failure) -> Self {
        Self::internal(failure)
    }
}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        let busy = self.status == StatusCode::TOO_MANY_REQUESTS;
        let kind = match self.status.is_server_error() {
            true => "server_error",
            false if busy => "rate_limit_error",
            false => "invalid_request_error",
        };
        let body = json!({ "error": { "message": self.message, "type": kind, "param": self.field, "code": null } });
        (self.status, busy.then_some([(header::RETRY_AFTER, "1")]), Json(body)).into_response()
    }
}
