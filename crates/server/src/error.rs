//! Errors, in OpenAI's shape.

use std::fmt;

use axum::Json;
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use mkml_chat::Invalid;
use mkml_engine::{Failure, Rejection};
use serde::Serialize;
use utoipa::ToSchema;

#[derive(Debug)]
pub struct ApiError {
    status: StatusCode,
    /// A path into the body. The message is then what is wrong with it.
    field: Option<String>,
    message: String,
    code: Option<&'static str>,
}

#[derive(Serialize, ToSchema)]
pub(crate) struct ErrorBody {
    #[schema(inline)]
    error: Details,
}

#[derive(Serialize, ToSchema)]
struct Details {
    message: String,
    r#type: &'static str,
    /// The key of the body that is at fault.
    param: Option<String>,
    /// The whole path to it, if it is nested, such as `generation_params.top_k`.
    #[serde(skip_serializing_if = "Option::is_none")]
    field: Option<String>,
    code: Option<&'static str>,
}

impl ApiError {
    pub(crate) fn new(status: StatusCode, message: impl ToString) -> Self {
        Self { status, field: None, message: message.to_string(), code: None }
    }

    pub(crate) fn invalid(field: &str, problem: impl ToString) -> Self {
        Self { field: Some(field.into()), ..Self::new(StatusCode::BAD_REQUEST, problem) }
    }

    pub(crate) fn not_found(message: impl ToString) -> Self {
        Self::new(StatusCode::NOT_FOUND, message)
    }

    /// With OpenAI's code for it.
    pub(crate) fn unknown_model(message: impl ToString) -> Self {
        Self { code: Some("model_not_found"), ..Self::not_found(message) }
    }

    pub(crate) fn busy(message: impl ToString) -> Self {
        Self::new(StatusCode::TOO_MANY_REQUESTS, message)
    }

    pub(crate) fn unavailable(message: impl ToString) -> Self {
        Self::new(StatusCode::SERVICE_UNAVAILABLE, message)
    }

    pub(crate) fn internal(cause: impl ToString) -> Self {
        Self::new(StatusCode::INTERNAL_SERVER_ERROR, cause)
    }

    /// Adds OpenAI's code and words, by which gateways such as LiteLLM know to try a model with a longer context.
    fn past_context(self, tokens: usize) -> Self {
        let message = format!("{}. This model's maximum context length is {tokens} tokens", self.message);
        Self { message, code: Some("context_length_exceeded"), ..self }
    }

    /// Gives the field at fault the name that a route has for it.
    pub(crate) fn renamed(self, name: impl FnOnce(&str) -> String) -> Self {
        Self { field: self.field.as_deref().map(name), ..self }
    }

    pub(crate) fn status(&self) -> StatusCode {
        self.status
    }

    pub(crate) fn body(&self) -> ErrorBody {
        let (r#type, code) = match self.status {
            StatusCode::UNAUTHORIZED => ("authentication_error", Some("invalid_api_key")),
            StatusCode::TOO_MANY_REQUESTS => ("rate_limit_error", None),
            status if status.is_server_error() => ("server_error", None),
            _ => ("invalid_request_error", self.code),
        };
        let param = self.field.as_ref().and_then(|path| path.split(['.', '[']).next()).map(String::from);
        let field = self.field.clone().filter(|_| self.field != param);
        ErrorBody { error: Details { message: self.to_string(), r#type, param, field, code } }
    }
}

impl fmt::Display for ApiError {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.field.iter().try_for_each(|field| write!(f, "{field} "))?;
        f.write_str(&self.message)
    }
}

impl std::error::Error for ApiError {}

impl From<Rejection> for ApiError {
    fn from(rejection: Rejection) -> Self {
        match rejection {
            Rejection::Invalid { field, problem } => Self::invalid(&field, problem),
            Rejection::PastContext { field, problem, context_tokens } => {
                Self::invalid(&field, problem).past_context(context_tokens)
            }
            Rejection::Busy => Self::busy(rejection),
            Rejection::Stopped => Self::unavailable(rejection),
        }
    }
}

impl From<mkml_core::Error> for ApiError {
    fn from(error: mkml_core::Error) -> Self {
        use mkml_core::Error;
        match error {
            Error::Rejected(rejection) => rejection.into(),
            Error::Failed(failure) => failure.into(),
            Error::RewardBacklog => Self::busy(error),
            Error::Tokenizer(error) => error.into(),
            Error::Template(error) => error.into(),
            other => Self::internal(other),
        }
    }
}

impl From<Failure> for ApiError {
    fn from(failure: Failure) -> Self {
        match failure {
            Failure::Grammar { field, problem } => Self::invalid(field, format!("cannot be enforced: {problem}")),
            other => Self::internal(other),
        }
    }
}

impl From<Invalid> for ApiError {
    fn from(Invalid { field, problem }: Invalid) -> Self {
        Self::invalid(&field, problem)
    }
}

/// At this stage, only the request's text can make the tokenizer fail.
impl From<mkml_loader::Error> for ApiError {
    fn from(error: mkml_loader::Error) -> Self {
        Self::new(StatusCode::BAD_REQUEST, error)
    }
}

impl From<mkml_chat::Error> for ApiError {
    fn from(error: mkml_chat::Error) -> Self {
        match error {
            mkml_chat::Error::Invalid(invalid) => invalid.into(),
            other => Self::new(StatusCode::BAD_REQUEST, other),
        }
    }
}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        let header = match self.status {
            StatusCode::TOO_MANY_REQUESTS => Some([(header::RETRY_AFTER, "1")]),
            StatusCode::UNAUTHORIZED => Some([(header::WWW_AUTHENTICATE, "Bearer")]),
            _ => None,
        };
        (self.status, header, Json(self.body())).into_response()
    }
}
