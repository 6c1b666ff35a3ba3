//! `/chat`: a conversation in, the best of several replies out.

use axum::body::Bytes;
use axum::extract::Path;
use axum::extract::rejection::PathRejection;
use axum::response::Response;
use mkml_chat::{Assembly, Conversation, Formatter, GenerationParams, Prompt, overridden};
use mkml_core::RewardContext;
use mkml_engine::Request;
use mkml_loader::Marked;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::error::ErrorBody;
use crate::json::{Body, ModelChoice, Salted, Seed};
use crate::openai::Usage;
use crate::params::{self, renamed};
use crate::{ApiError, Call, Options, Ranked, Service, dialects};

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
    model_input: String,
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
}

/// What ties an answer to the log and to the leaderboard.
#[derive(Clone, Serialize, ToSchema)]
pub(crate) struct Provenance {
    /// As in the log, and in the header `x-request-id`.
    request_id: String,
    /// Null for a model without a record.
    submission_id: Option<String>,
    /// Only if a blend was asked.
    #[serde(skip_serializing_if = "Option::is_none")]
    blend: Option<String>,
}

impl Provenance {
    pub fn of(call: &Call) -> Self {
        Self { request_id: call.request_id(), submission_id: call.service().submission_id.clone(), blend: call.blend() }
    }
}

#[derive(Serialize, ToSchema)]
struct Candidate {
    text: String,
    score: f32,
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
pub(crate) struct ChatInput {
    conversation: Conversation,
    params: GenerationParams,
    formatter: Formatter,
    options: Options,
}

pub(crate) struct Chat {
    request: Request,
    model_input: Marked,
    truncated: bool,
    is_stable: bool,
    reward_input: Option<RewardContext>,
}

impl ChatInput {
    pub fn read(call: &Call, mut body: Body) -> Result<Self, ApiError> {
        dialects::refuse_all_but(&[], call.model(), &body, "Use generation_params, or /v1/chat/completions")?;
        let conversation = Conversation::read(&body.0)?;
        let Seeded { seed } = body.read()?;
        let defaults = &call.service().submission;
        let params =
            overridden(&defaults.generation_params, body.take_object("generation_params")?, "generation_params")?;
        let formatter = overridden(&defaults.formatter, body.take_object("formatter")?, "formatter")?;
        formatter.check("formatter")?;
        formatter.check_slips("formatter", &defaults.formatter)?;
        let options = Options { cache_salt: body.cache_salt()?, ..params::options(&params, seed)? };
        call.model().check_early(&options).map_err(renamed)?;
        Ok(Self { conversation, params, formatter, options })
    }

    pub fn tokenize(self, call: &Call) -> Result<Chat, ApiError> {
        let Prompts { input, truncated, reward_input } =
            prompts(call.service(), &self.conversation, &self.formatter, &self.params)?;
        let request = call.accept(call.model().request(input.ids, self.options)).map_err(renamed)?;
        let reward_input = call.keep(reward_input)?;
        call.hold(input.text.size_bytes())?;
        Ok(Chat {
            request,
            model_input: input.text,
            truncated,
            is_stable: self.formatter.stable_truncation,
            reward_input,
        })
    }
}

impl Chat {
    pub async fn run(self, call: &Call) -> Result<ChatResponse, ApiError> {
        let completion = call.generate(self.request, false).await.map_err(renamed)?;
        if self.truncated && !self.is_stable && call.model().engine().limits().caches_prompts {
            call.service().truncation.observe(&completion);
        }
        let usage = Usage::of([&completion]);
        let reward_input = self.reward_input.as_ref().map(|context| context.text().into());
        let ranking = call.rank(self.reward_input, completion.replies).await?;
        let candidate = |Ranked { score, reply }| Candidate {
            text: reply.text.trim().into(),
            score,
            finish_reason: reply.finish.name(),
        };
        let candidates: Vec<_> = ranking.candidates.into_iter().map(candidate).collect();
        Ok(ChatResponse {
            model_output: candidates[0].text.clone(),
            model_input: self.model_input.as_str().into(),
            truncated: self.truncated,
            reward_input,
            model_name: call.model().name().into(),
            provenance: Provenance::of(call),
            candidates,
            usage,
            seconds: Seconds {
                queue: completion.queue_time.as_secs_f64(),
                prefill: completion.prefill_time.as_secs_f64(),
                decode: completion.decode_time.as_secs_f64(),
                ranking: ranking.time.as_secs_f64(),
            },
        })
    }
}

struct Prompts {
    input: Prompt,
    truncated: bool,
    /// If there is a reward model.
    reward_input: Option<RewardContext>,
}

fn prompts(
    service: &Service,
    conversation: &Conversation,
    formatter: &Formatter,
    params: &GenerationParams,
) -> Result<Prompts, ApiError> {
    let context = service.model.engine().limits().context_tokens;
    let room = context.saturating_sub(params.max_output_tokens);
    let input = Assembly {
        conversation,
        formatter,
        encoder: service.model.tokenizer(),
        counts: &service.counts,
        budget: params.max_input_tokens.min(room),
        budget_field: if room < params.max_input_tokens {
            "generation_params.max_output_tokens"
        } else {
            "generation_params.max_input_tokens"
        },
    };
    let prompt = input.prompt()?;
    let reward_input = reward_context(service, conversation, params)?;
    Ok(Prompts { truncated: input.is_truncated(&prompt), input: prompt, reward_input })
}

fn reward_context(
    service: &Service,
    conversation: &Conversation,
    params: &GenerationParams,
) -> Result<Option<RewardContext>, ApiError> {
    if let Some(scorer) = service.model.chat_scorer(&service.submission) {
        let context = scorer.chat_context(conversation.messages(), false, params.reward_max_token_input);
        return context.map_err(|error| ApiError::from(error).renamed(|_| "chat_history".into()));
    }
    let Some(scorer) = service.model.scorer() else { return Ok(None) };
    let assembly = Assembly {
        conversation,
        formatter: &service.submission.reward_formatter.clone().unwrap_or_default(),
        encoder: scorer.encoder(),
        counts: &service.reward_counts,
        budget: params.reward_text_tokens().min(scorer.context_tokens()),
        budget_field: "generation_params.reward_max_token_input",
    };
    Ok(Some(RewardContext::Text(assembly.prompt()?.text)))
}
