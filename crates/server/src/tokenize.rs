//! `/tokenize` and `/detokenize`.

use axum::Json;
use serde_json::{Value, json};

use crate::json::Fields;
use crate::routes::Ready;
use crate::{ApiError, Prompt};

pub(crate) async fn encode(Ready(service): Ready, mut body: Fields) -> Result<Json<Value>, ApiError> {
    let tokens = service.encode(Prompt::Text(body.required("prompt")?), body.or("add_special_tokens", true)?).await?;
    Ok(Json(json!({ "count": tokens.len(), "tokens": tokens })))
}

pub(crate) async fn decode(Ready(service): Ready, mut body: Fields) -> Result<Json<Value>, ApiError> {
    let tokens: Vec<u32> = body.required("tokens")?;
    if let Some(token) = tokens.iter().find(|&&token| service.tokenizer.piece(token).is_none()) {
        return Err(ApiError::invalid("tokens", format!("has {token}, which the tokenizer lacks")));
    }
    Ok(Json(json!({ "prompt": service.tokenizer.decode(&tokens).map_err(ApiError::internal)? })))
}
