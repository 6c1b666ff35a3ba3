//! `/tokenize` and `/detokenize`.

use axum::body::Bytes;
use axum::response::Response;
use mkml_loader::PromptText;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::error::ErrorBody;
use crate::json::{Body, ModelChoice};
use crate::memory::footprint;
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

/// Only for the schema.
#[derive(Deserialize, ToSchema)]
#[expect(dead_code)]
struct TokenizeRequest {
    #[serde(flatten)]
    text: Text,
    #[serde(flatten)]
    #[schema(inline)]
    choice: ModelChoice,
}

/// Only for the schema.
#[derive(Deserialize, ToSchema)]
#[expect(dead_code)]
struct DetokenizeRequest {
    #[serde(flatten)]
    tokens: Tokens,
    #[serde(flatten)]
    #[schema(inline)]
    choice: ModelChoice,
}

/// Text to token ids.
#[utoipa::path(post, path = "/tokenize", request_body = TokenizeRequest, responses((status = 200, body = Tokens), (status = "default", body = ErrorBody)))]
pub(crate) async fn encode(call: Call, body: Bytes) -> Result<Response, ApiError> {
    call.prepare(body, |call, body| {
        if body.0["return_token_strs"] == true {
            return Err(ApiError::invalid("return_token_strs", "is not supported"));
        }
        let Text { prompt, add_special_tokens } = body.read()?;
        let tokens =
            call.model().tokenizer().encode(&PromptText::template(prompt), add_special_tokens.unwrap_or(true))?;
        call.respond(&Tokens { count: tokens.len(), tokens })
    })
    .await
}

/// Token ids to text.
#[utoipa::path(post, path = "/detokenize", request_body = DetokenizeRequest, responses((status = 200, body = Text), (status = "default", body = ErrorBody)))]
pub(crate) async fn decode(call: Call, body: Bytes) -> Result<Response, ApiError> {
    let (tokens, text_bytes) = call.prepare(body, known_tokens).await?;
    call.answer(footprint::of_decoding(tokens.len(), text_bytes), move |call| {
        Ok(Text { prompt: call.model().tokenizer().decode(&tokens)?, add_special_tokens: None })
    })
    .await
}

/// Also gives the length of their text.
fn known_tokens(call: &Call, body: Body) -> Result<(Vec<u32>, usize), ApiError> {
    let Tokens { tokens, .. } = body.read()?;
    let mut text_bytes = 0;
    for &token in &tokens {
        let Some(piece) = call.model().tokenizer().piece(token) else {
            return Err(ApiError::invalid("tokens", format!("has {token}, which the tokenizer lacks")));
        };
        text_bytes += piece.len();
    }
    call.hold(size_of_val(&tokens[..]))?;
    Ok((tokens, text_bytes))
}
