//! `/chat`: a conversation in, the best of several replies out.

use axum::body::Bytes;
use axum::extract::Path;
use axum::extract::rejection::PathRejection;
use axum::response::Response;
use mkml_chat::{Conversation, Formatter, GenerationParams, overridden};
use mkml_core::{ChatTurn, PreparedTurn, Ranked, RewardContext};
use mkml_engine::Finish;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::dialects;
use crate::call::Provenance;
use crate::error::ErrorBody;
use crate::json::{Body, ModelChoice, Salted, Seed};
use crate::memory::footprint;
use crate::metrics::usage::Usage;
use crate::{ApiError, Call};

#[derive(Deserialize, ToSchema)]
struct Seeded {
    #[schema(value_type = Option<i64>)]
    seed: Option<Seed>,
}

/// Only for the schema. Its parts are read apart, so that an error can name its field.
#[derive(Deserialize, ToSchema)]
#[expect(dead_code)]
pub(crate) struct ChatRequest {
    #[serde(flatten)]
    conversation: Conversation,
    /// Each key given replaces that of the model's submission.
    generation_params: Option<GenerationParams>,
    /// Each key given replaces that of the model's submission.
    formatter: Option<Formatter>,
    #[serde(flatten)]
    #[schema(inline)]
    seeded: Seeded,
    #[serde(flatten)]
    #[schema(inline)]
    choice: ModelChoice,
    #[serde(flatten)]
    #[schema(inline)]
    salted: Salted,
}

#[derive(Serialize, ToSchema)]
pub(crate) struct ChatResponse {
    pub model_output: String,
    /// Whether the safety model flagged every candidate that had any text. `model_output` is then empty.
    flagged: bool,
    pub model_input: String,
    /// Whether `model_input` has lost some of the conversation, to fit `max_input_tokens`.
    pub truncated: bool,
    /// The context that the reward model saw before each reply. Null without a reward model.
    reward_input: Option<String>,
    /// The model that answered. For a blend, the one that it drew.
    model_name: String,
    #[serde(flatten)]
    #[schema(inline)]
    provenance: Provenance,
    /// Best first.
    candidates: Vec<Candidate>,
    usage: Usage,
    seconds: Seconds,
}

impl ChatResponse {
    pub fn finish_reason(&self) -> &'static str {
        self.candidates[0].finish_reason
    }

    /// The best candidate's, if a reward model gave it.
    pub fn reward(&self) -> Option<f32> {
        self.reward_input.as_ref().map(|_| self.candidates[0].score)
    }
}

#[derive(Serialize, ToSchema)]
struct Candidate {
    text: String,
    score: f32,
    /// `stop`, `length`, or `content_filter` if its text is withheld.
    finish_reason: &'static str,
}

#[derive(Serialize, ToSchema)]
struct Seconds {
    queue: f64,
    prefill: f64,
    decode: f64,
    ranking: f64,
}

/// Formats a conversation, generates candidates and ranks them.
#[utoipa::path(post, path = "/chat", request_body = ChatRequest, responses((status = 200, body = ChatResponse), (status = "default", body = ErrorBody)))]
pub(crate) async fn chat(call: Call, body: Bytes) -> Result<Response, ApiError> {
    let response =
        call.prepare(body, |call, body| ChatInput::read(call, body)?.tokenize(call)).await?.run(&call).await?;
    call.answer(0, |_| Ok(response)).await
}

/// The same as `/chat`, for a client that names the model.
#[utoipa::path(
    post, path = "/models/{name}/chat", params(("name" = String, Path)), request_body = ChatRequest,
    responses((status = 200, body = ChatResponse), (status = "default", body = ErrorBody))
)]
pub(crate) async fn named(
    mut call: Call,
    path: Result<Path<String>, PathRejection>,
    body: Bytes,
) -> Result<Response, ApiError> {
    call.name_by_path(path, "/chat")?;
    chat(call, body).await
}

/// A body whose parameters have been checked.
pub(crate) struct ChatInput(pub ChatTurn);

pub(crate) struct Chat(PreparedTurn);

impl ChatInput {
    pub fn read(call: &Call, mut body: Body) -> Result<Self, ApiError> {
        dialects::refuse_all_but(&[], call.model(), &body, "Use generation_params, or /v1/chat/completions")?;
        let conversation = Conversation::read(&body.0)?;
        let Seeded { seed } = body.read()?;
        let defaults = call.service().submission();
        let params =
            overridden(&defaults.generation_params, body.take_object("generation_params")?, "generation_params")?;
        let formatter = overridden(&defaults.formatter, body.take_object("formatter")?, "formatter")?;
        formatter.check("formatter")?;
        formatter.check_slips("formatter", &defaults.formatter)?;
        let seed = seed.and_then(Seed::fixed);
        let turn = ChatTurn { conversation, params, formatter, seed, cache_salt: body.cache_salt()? };
        call.service().chat.check_early(&turn)?;
        Ok(Self(turn))
    }

    pub fn tokenize(self, call: &Call) -> Result<Chat, ApiError> {
        let turn = call.service().chat.prepare(&self.0)?;
        let reward_bytes = turn.reward_context.as_ref().map_or(0, RewardContext::size_bytes);
        call.hold(footprint::of_request(&turn.request) + turn.prompt.size_bytes() + reward_bytes)?;
        Ok(Chat(turn))
    }
}

impl Chat {
    pub async fn run(self, call: &Call) -> Result<ChatResponse, ApiError> {
        let Self(mut turn) = self;
        let prompt = std::mem::take(&mut turn.prompt);
        let truncated = turn.is_truncated;
        let reward_input = turn.reward_context.as_ref().map(|context| context.text().into());
        let mut usage = Usage::default();
        let generated = |completion: &_| {
            usage.add(completion);
            call.count(completion, 0)
        };
        let answer = call.service().chat.run(turn, generated).await?;
        if reward_input.is_some() {
            call.count_ranking(&answer.candidates, answer.ranking_time);
        }
        let flagged = answer.candidates[0].reply.finish == Finish::Flagged;
        let candidate =
            |Ranked { score, reply }| Candidate { text: reply.text, score, finish_reason: reply.finish.name() };
        let candidates: Vec<_> = answer.candidates.into_iter().map(candidate).collect();
        Ok(ChatResponse {
            model_output: candidates[0].text.clone(),
            flagged,
            model_input: prompt.as_str().into(),
            truncated,
            reward_input,
            model_name: call.model().name().into(),
            provenance: Provenance::of(call),
            candidates,
            usage,
            seconds: Seconds {
                queue: answer.queue_time.as_secs_f64(),
                prefill: answer.prefill_time.as_secs_f64(),
                decode: answer.decode_time.as_secs_f64(),
                ranking: answer.ranking_time.as_secs_f64(),
            },
        })
    }
}
