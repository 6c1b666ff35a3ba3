//! Reads a JSON body field by field, so that every error names its field.

use axum::body::Bytes;
use axum::extract::{FromRequest, Request};
use axum::http::StatusCode;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use crate::ApiError;

/// A JSON object, whatever the content type says.
pub(crate) struct Fields(Map<String, Value>);

impl<S: Send + Sync> FromRequest<S> for Fields {
    type Rejection = ApiError;

    async fn from_request(request: Request, state: &S) -> Result<Self, ApiError> {
        let bytes = Bytes::from_request(request, state).await.map_err(|e| ApiError::new(e.status(), e.body_text()))?;
        let malformed = |e| ApiError::new(StatusCode::BAD_REQUEST, format!("the body is not a JSON object: {e}"));
        serde_json::from_slice(&bytes).map(Self).map_err(malformed)
    }
}

impl Fields {
    /// `null` counts as absent.
    pub fn optional<T: DeserializeOwned>(&mut self, name: &str) -> Result<Option<T>, ApiError> {
        let value = self.0.remove(name).unwrap_or_default();
        serde_json::from_value(value).map_err(|e| ApiError::invalid(name, format!("is not valid: {e}")))
    }

    pub fn or<T: DeserializeOwned>(&mut self, name: &str, default: T) -> Result<T, ApiError> {
        Ok(self.optional(name)?.unwrap_or(default))
    }

    pub fn required<T: DeserializeOwned>(&mut self, name: &str) -> Result<T, ApiError> {
        self.optional(name)?.ok_or_else(|| ApiError::invalid(name, "is required"))
    }

    /// Refuses any of these that is set, since ignoring it would change the answer.
    pub fn refuse(&self, names: &[&str]) -> Result<(), ApiError> {
        let is_set = |value: &Value| !(value.is_null() || value == false || value == "");
        match names.iter().find(|&&name| self.0.get(name).is_some_and(is_set)) {
            Some(name) => Err(ApiError::invalid(name, "is not supported")),
            None => Ok(()),
        }
    }
}
