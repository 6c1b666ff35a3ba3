//! `/tokenize` and `/detokenize`.

use axum::Json;
use mkml_loader::Marked;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::error::ErrorBody;
use crate::json::Body;
use crate::{ApiError, Call};

#[derive(Serialize, Deserialize, ToSchema)]
pub(crate) struct Text {
    prompt: String,
    /// Whether the ids start with the model's BOS. True by default.
    #[serde(skip_serializing_if = "Option::is_none")]
    add_special_tokens: Option<bool>,
}

#[derive(Serialize, Deserialize, ToSchema)]
pub(crate) struct Tokens {
    tokens: Vec<u32>,
    #[serde(default)]
    count: usize,
}

/// Text to token ids.
#[utoipa::path(post, path = "/tokenize", request_body = Text, responses((status = 200, body = Tokens), (status = "default", body = ErrorBody)))]
pub(crate) async fn encode(call: Call, body: Body) -> Result<Json<Tokens>, ApiError> {
    let Text { prompt, add_special_tokens } = body.read()?;
    let tokens = call.encode(Marked::template(prompt), add_special_tokens.unwrap_or(true)).await?;
    Ok(Json(Tokens { count: tokens.len(), tokens }))
}

/// Token ids to text.
#[utoipa::path(post, path = "/detokenize", request_body = Tokens, responses((status = 200, body = Text), (status = "default", body = ErrorBody)))]
pub(crate) async fn decode(call: Call, body: Body) -> Result<Json<Text>, ApiError> {
    let Tokens { tokens, .. } = body.read()?;
    if let Some(token) = tokens.iter().find(|&&token| call.service.tokenizer.piece(token).is_none()) {
        return Err(ApiError::invalid("tokens", format!("has {token}, which the tokenizer lacks")));
    }
    let prompt = call.off_thread(move |service| Ok(service.tokenizer.decode(&tokens)?)).await?;
    Ok(Json(Text { prompt, add_special_tokens: None }))
}
