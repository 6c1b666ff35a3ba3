//! `/v1/chat/completions`, through the model's own chat template.

use axum::body::Bytes;
use axum::response::Response;
use mkml_chat::Ending;
use mkml_core::{CutReplies, Options, Ranked, RewardContext};
use mkml_engine::{Delta, Finish, Logprobs, Reply, Request};
use mkml_loader::Tokenizer;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::dialogue::Dialogue;
use super::logprobs::ChatLogprobs;
use super::parameters::{Parameters, Settings, StreamOptions};
use super::stream::{Chunker, Generations, Items};
use super::{Answer, Header, Usage, stream};
use crate::error::ErrorBody;
use crate::json::{Body, Salted};
use crate::memory::footprint;
use crate::routes::dialects;
use crate::{ApiError, Call, model_defaults};

/// Room for all of a reply is reserved when it is admitted, so the default is not the whole context.
const DEFAULT_MAX_TOKENS: usize = 1024;

/// The keys that only this route has, beside its dialogue.
#[derive(Deserialize, ToSchema)]
struct ChatParameters {
    /// Whether the prompt starts with the model's BOS even if its template has none.
    #[serde(default)]
    add_special_tokens: bool,
    #[serde(default)]
    logprobs: bool,
    #[serde(default)]
    top_logprobs: usize,
    /// Not supported here.
    #[serde(default)]
    echo: bool,
}

/// Only for the schema.
#[derive(Deserialize, ToSchema)]
#[expect(dead_code)]
struct ChatCompletionRequest {
    #[serde(flatten)]
    dialogue: Dialogue,
    #[serde(flatten)]
    #[schema(inline)]
    own: ChatParameters,
    #[serde(flatten)]
    parameters: Parameters,
    #[serde(flatten)]
    sampling: mkml_engine::Sampling,
    #[serde(flatten)]
    #[schema(inline)]
    salted: Salted,
}

#[derive(Serialize, ToSchema)]
struct ChatChoice {
    index: usize,
    #[serde(skip_serializing_if = "Option::is_none")]
    message: Option<Speech>,
    /// In a stream, this takes the place of `message`.
    #[serde(skip_serializing_if = "Option::is_none")]
    delta: Option<Speech>,
    finish_reason: Option<&'static str>,
    logprobs: Option<ChatLogprobs>,
    #[serde(skip_serializing_if = "Option::is_none")]
    token_ids: Option<Vec<u32>>,
    /// Only with `--openai-uses-submission`.
    #[serde(skip_serializing_if = "Option::is_none")]
    score: Option<f32>,
}

#[derive(Serialize, ToSchema)]
struct Speech {
    #[serde(skip_serializing_if = "Option::is_none")]
    role: Option<&'static str>,
    content: String,
}

impl ChatChoice {
    fn opening(index: usize) -> Self {
        let delta = Some(Speech { role: Some("assistant"), content: String::new() });
        Self { index, message: None, delta, finish_reason: None, logprobs: None, token_ids: None, score: None }
    }
}

#[derive(Clone, Copy)]
struct Style {
    logprobs: bool,
    token_ids: bool,
    /// A new message is a text of its own. The rest of an open one needs SentencePiece's leading space.
    drops_space: bool,
}

impl Style {
    /// Has yet to be given its text.
    fn choice(self, tokenizer: &Tokenizer, index: usize, scores: Logprobs, finish: Option<Finish>) -> ChatChoice {
        ChatChoice {
            index,
            message: None,
            delta: None,
            finish_reason: finish.map(Finish::name),
            logprobs: self.logprobs.then(|| ChatLogprobs::of(tokenizer, &scores)),
            token_ids: self.token_ids.then_some(scores.tokens),
            score: None,
        }
    }

    fn whole(self, tokenizer: &Tokenizer, index: usize, reply: Reply) -> ChatChoice {
        let content = if self.drops_space { without_leading_space(reply.text) } else { reply.text };
        let message = Some(Speech { role: Some("assistant"), content });
        ChatChoice { message, ..self.choice(tokenizer, index, reply.scores, Some(reply.finish)) }
    }
}

struct Deltas {
    style: Style,
    /// For each choice.
    has_text: Vec<bool>,
    prompt_token_ids: Option<Vec<u32>>,
}

impl Chunker for Deltas {
    type Choice = ChatChoice;

    /// The role comes alone, as at OpenAI: its client counts the first chunk's log-probabilities twice.
    fn prefilled(&mut self, _: &Call, _: usize, _: Logprobs) -> Items<ChatChoice> {
        Box::new((0..self.has_text.len()).map(ChatChoice::opening))
    }

    fn grew(&mut self, call: &Call, _: usize, delta: Delta) -> ChatChoice {
        let Delta { candidate, text, scores, finish } = delta;
        let drops_space = self.style.drops_space && !self.has_text[candidate];
        self.has_text[candidate] |= !text.is_empty();
        let content = if drops_space { without_leading_space(text) } else { text };
        let choice = self.style.choice(call.model().tokenizer(), candidate, scores, finish);
        ChatChoice { delta: Some(Speech { role: None, content }), ..choice }
    }

    fn take_prompt_token_ids(&mut self) -> Option<Vec<u32>> {
        self.prompt_token_ids.take()
    }
}

struct Prepared {
    request: Request,
    reward_context: Option<RewardContext>,
    cut_replies: CutReplies,
    n: usize,
    stream: Option<StreamOptions>,
    style: Style,
    header: Header,
    prompt_token_ids: Option<Vec<u32>>,
}

/// Gives the assistant's next message. `max_tokens` is 1,024 by default, or what the context leaves.
#[utoipa::path(
    post, path = "/v1/chat/completions", operation_id = "complete_chat", request_body = ChatCompletionRequest,
    responses((status = 200, content((Answer<ChatChoice> = "application/json"), ("text/event-stream"))), (status = "default", body = ErrorBody))
)]
pub(crate) async fn create(call: Call, body: Bytes) -> Result<Response, ApiError> {
    let prepared = call.prepare(body, prepare).await?;
    if call.service().openai.uses_submission {
        return ranked(call, prepared).await;
    }
    let Prepared { request, reward_context, cut_replies, n, stream, style, header, prompt_token_ids } = prepared;
    if let Some(stream_options) = stream {
        let generations = Generations::start(call, vec![request]).map_err(renamed)?;
        return Ok(generations.respond(
            header,
            stream_options,
            Deltas { style, has_text: vec![false; n], prompt_token_ids },
        ));
    }

    let logprobs_per_token = if style.logprobs { 1 + request.top_logprobs } else { 0 };
    let completion = call.generate(request).await.map_err(renamed)?;
    let usage = Usage::of([&completion]);
    let replies = super::best(&call, reward_context, cut_replies, completion.replies, n).await?;
    call.answer(footprint::of_writing(super::token_count(&replies) * logprobs_per_token), move |call| {
        let choices = replies.into_iter().enumerate();
        let choices = choices.map(|(index, reply)| style.whole(call.model().tokenizer(), index, reply));
        Ok(Answer { prompt_token_ids, ..Answer::written(header, choices, usage)? })
    })
    .await
}

/// As `/chat` does, with the scores. A stream comes all at once, since the best is known only at the end.
async fn ranked(call: Call, prepared: Prepared) -> Result<Response, ApiError> {
    let Prepared { request, reward_context, cut_replies, n, stream, style, header, mut prompt_token_ids } = prepared;
    let logprobs = if style.logprobs { n * request.max_tokens * (1 + request.top_logprobs) } else { 0 };
    let completion = call.generate(request).await.map_err(renamed)?;
    let usage = Usage::of([&completion]);
    let ranking = call.rank(reward_context, cut_replies, completion.replies).await?;
    call.answer_with(footprint::of_writing(logprobs), move |call| {
        let scores = Some(ranking.candidates.iter().map(|ranked| ranked.score).collect());
        let choices = ranking.candidates.into_iter().take(n).enumerate().map(|(index, Ranked { score, reply })| {
            ChatChoice { score: Some(score), ..style.whole(call.model().tokenizer(), index, reply) }
        });
        let Some(stream_options) = stream else {
            return call.respond(&Answer { scores, prompt_token_ids, ..Answer::written(header, choices, usage)? });
        };
        let deltas = choices.flat_map(|choice| {
            let delta = choice.message.map(|speech| Speech { role: None, ..speech });
            [ChatChoice::opening(choice.index), ChatChoice { message: None, delta, ..choice }]
        });
        let in_every_chunk = stream_options.has_usage_in_every_chunk().then_some(usage);
        let last = stream_options.include_usage.then(|| (Vec::new(), Some(usage)));
        let chunks = deltas.map(|delta| (vec![delta], in_every_chunk)).chain(last).map(|(choices, usage)| Answer {
            scores: scores.clone(),
            prompt_token_ids: prompt_token_ids.take(),
            ..Answer::new(header.clone(), choices, usage)
        });
        stream::at_once(call, chunks)
    })
    .await
}

fn prepare(call: &Call, body: Body) -> Result<Prepared, ApiError> {
    let model = call.model();
    let service = call.service();
    let params = service.openai.uses_submission.then_some(&service.submission().generation_params);
    let mut body = dialects::translated(body)?;
    params.into_iter().for_each(|params| model_defaults::fill_from_submission(&mut body, params));
    service.model_defaults.fill(&mut body);
    dialects::refuse_unsupported(&body)?;
    dialects::refuse_hiding_reasoning(model, &body)?;
    let read = if params.is_some() { Settings::read_for_ranking } else { Settings::read };
    let Settings { options, n, max_tokens, stream, return_token_ids, request_id } = read(model, &body)?;
    let dialogue: Dialogue = body.read()?;
    let own: ChatParameters = body.read()?;
    if own.echo {
        return Err(ApiError::invalid("echo", "is not supported on this route"));
    } else if own.top_logprobs > 0 && !own.logprobs {
        return Err(ApiError::invalid("top_logprobs", "needs logprobs to be true"));
    }
    let ending = dialogue.ending()?;
    let variables = dialogue.variables(service)?;
    let options = Options { top_logprobs: own.top_logprobs, ..options };
    let cut_replies = options.cut_replies();
    let style = Style {
        logprobs: own.logprobs,
        token_ids: return_token_ids,
        drops_space: service.drops_leading_space && ending != Ending::Open && cut_replies != CutReplies::Lose,
    };
    let mut messages = dialogue.into_messages()?;
    model.check_early(&options).map_err(renamed)?;
    if let Some(params) = params {
        let budget = params.max_input_tokens;
        messages = model.template().newest_within(budget, messages, ending, &variables, model.tokenizer())?;
    }

    let is_ranked = options.candidates > n || params.is_some();
    let for_scorer = model.chat_scorer(service.submission()).filter(|_| is_ranked).map(|it| (it, messages.clone()));
    let prompt = model.template().render(messages, ending, &variables, model.tokenizer())?;
    let tokens = model.encode(&prompt, own.add_special_tokens).map_err(renamed)?;
    let room = model.engine().limits().reply_room(tokens.len(), options.candidates);
    let usual_tokens = service.model_defaults.max_tokens.unwrap_or(DEFAULT_MAX_TOKENS);
    let max_tokens = max_tokens.map_or(room.clamp(1, usual_tokens), |wanted| wanted.given(room));
    let streams = stream.is_some() && params.is_none();
    let request = Request { streams, ..model.request(tokens, Options { max_tokens, ..options })? };
    let request = call.accept(request).map_err(renamed)?;
    let reward_context = match for_scorer {
        Some((scorer, messages)) => {
            let tokens = service.submission().generation_params.reward_max_token_input;
            call.keep(scorer.chat_context(messages, ending == Ending::Open, tokens)?)?
        }
        None if is_ranked => super::reward_context(call, &prompt)?,
        None => None,
    };
    let object = if stream.is_some() { "chat.completion.chunk" } else { "chat.completion" };
    let header = Header::new(call, request_id.as_deref(), "chatcmpl", object);
    let prompt_token_ids = return_token_ids.then(|| request.prompt.clone());
    call.hold(prompt_token_ids.as_deref().map_or(0, size_of_val))?;
    Ok(Prepared { request, reward_context, cut_replies, n, stream, style, header, prompt_token_ids })
}

fn renamed(error: impl Into<ApiError>) -> ApiError {
    error.into().renamed(|field| field.replace("prompt", "messages").replace("logprobs", "top_logprobs"))
}

fn without_leading_space(mut text: String) -> String {
    if text.starts_with(' ') {
        text.remove(0);
    }
    text
}
