//! OpenAI's completions and chat completions, with vLLM's extra parameters.

pub(crate) mod chat;
pub(crate) mod completions;
mod dialogue;
mod logprobs;
mod parameters;
mod stream;

use mkml_core::{CutReplies, RewardContext};
use mkml_engine::Reply;
use mkml_loader::PromptText;
use serde::Serialize;
use serde_json::value::RawValue;
use utoipa::ToSchema;

use crate::call::Provenance;
use crate::metrics::usage::Usage;
use crate::{ApiError, Call};

/// What a response and each chunk of a stream have in common.
#[derive(Clone, Serialize, ToSchema)]
struct Header {
    id: String,
    object: &'static str,
    created: u64,
    model: String,
    #[serde(flatten)]
    #[schema(inline)]
    provenance: Provenance,
}

impl Header {
    /// `given_id` is the body's `request_id`.
    fn new(call: &Call, given_id: Option<&str>, id_prefix: &str, object: &'static str) -> Self {
        let id = format!("{id_prefix}-{}", given_id.map_or_else(|| call.request_id(), Into::into));
        let model = call.model().name().into();
        Self { id, object, created: crate::now() as u64, model, provenance: Provenance::of(call) }
    }
}

#[derive(Serialize, ToSchema)]
struct Answer<Choice> {
    #[serde(flatten)]
    #[schema(inline)]
    header: Header,
    choices: Vec<Choice>,
    usage: Option<Usage>,
    /// Only with `--openai-uses-submission`: every candidate's, best first. The choices are the first of them.
    #[serde(skip_serializing_if = "Option::is_none")]
    scores: Option<Vec<f32>>,
    /// Only in a chat with `return_token_ids`, and in a stream only in its first chunk.
    #[serde(skip_serializing_if = "Option::is_none")]
    prompt_token_ids: Option<Vec<u32>>,
}

impl<Choice> Answer<Choice> {
    fn new(header: Header, choices: Vec<Choice>, usage: Option<Usage>) -> Self {
        Self { header, choices, usage, scores: None, prompt_token_ids: None }
    }
}

impl Answer<Box<RawValue>> {
    /// Writes each choice before it makes the next, since log-probabilities take far less memory as JSON.
    fn written(header: Header, choices: impl Iterator<Item = impl Serialize>, usage: Usage) -> Result<Self, ApiError> {
        let choices: Result<_, _> = choices.map(|choice| serde_json::value::to_raw_value(&choice)).collect();
        Ok(Self::new(header, choices.map_err(ApiError::internal)?, Some(usage)))
    }
}

/// What the reward model is to see of a prompt, if it will rank the replies.
fn reward_context(call: &Call, prompt: &PromptText) -> Result<Option<RewardContext>, ApiError> {
    call.keep(call.model().reward_context(prompt, call.service().submission())?)
}

/// Keeps the best `n`. If all are wanted, they stay in the order of their random streams.
async fn best(
    call: &Call,
    context: Option<RewardContext>,
    cut_replies: CutReplies,
    replies: Vec<Reply>,
    n: usize,
) -> Result<Vec<Reply>, ApiError> {
    if replies.len() == n {
        return Ok(call.model().finish(cut_replies, replies).await?);
    }
    let ranking = call.rank(context, cut_replies, replies).await?;
    Ok(ranking.candidates.into_iter().take(n).map(|ranked| ranked.reply).collect())
}

fn token_count(replies: &[Reply]) -> usize {
    replies.iter().map(|reply| reply.scores.tokens.len()).sum()
}
