//! `/score`: what the reward model makes of replies that the caller has.

use axum::body::Bytes;
use axum::response::Response;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::chat::{ChatInput, ChatRequest};
use crate::call::Provenance;
use crate::error::ErrorBody;
use crate::{ApiError, Call};

const MOST_REPLIES: usize = 256;

#[derive(Deserialize, ToSchema)]
struct Replies {
    /// Each is scored as the conversation's next turn.
    replies: Vec<String>,
}

/// Only for the schema.
#[derive(Deserialize, ToSchema)]
#[expect(dead_code)]
pub(crate) struct ScoreRequest {
    #[serde(flatten)]
    chat: ChatRequest,
    #[serde(flatten)]
    #[schema(inline)]
    replies: Replies,
}

#[derive(Serialize, ToSchema)]
pub(crate) struct Scores {
    /// In the order of the replies.
    scores: Vec<f32>,
    /// The context that the reward model saw before each reply.
    reward_input: String,
    #[serde(flatten)]
    #[schema(inline)]
    provenance: Provenance,
}

/// Scores replies as `/chat` scores its candidates. 404 without a reward model.
#[utoipa::path(
    post, path = "/score", request_body = ScoreRequest,
    responses((status = 200, body = Scores), (status = "default", body = ErrorBody))
)]
pub(crate) async fn score(call: Call, body: Bytes) -> Result<Response, ApiError> {
    let absent = || ApiError::not_found("this server has no reward model. Give it --reward-model, or reward_repo");
    let scorer = call.model().scorer().ok_or_else(absent)?;
    let (context, replies) = call
        .prepare(body, move |call, mut body| {
            let Replies { replies } = body.read()?;
            if !(1..=MOST_REPLIES).contains(&replies.len()) {
                return Err(ApiError::invalid("replies", format!("must list from 1 to {MOST_REPLIES}")));
            }
            body.take("replies");
            let ChatInput(turn) = ChatInput::read(call, body)?;
            let context = call.keep(call.service().chat.reward_context(&turn.conversation, &turn.params)?)?;
            call.hold(replies.iter().map(String::len).sum())?;
            Ok((context.ok_or_else(absent)?, replies.iter().map(|reply| reply.trim().into()).collect()))
        })
        .await?;
    let reward_input = context.text().into();
    let scores = scorer.score(context, replies).await.map_err(mkml_core::Error::from)?;
    call.answer(0, |call| Ok(Scores { scores, reward_input, provenance: Provenance::of(call) })).await
}
