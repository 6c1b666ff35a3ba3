//! `/v1/completions`.

use axum::body::Bytes;
use axum::response::Response;
use futures_util::future::try_join_all;
use mkml_core::{CutReplies, Options, RewardContext};
use mkml_engine::{Delta, Finish, Logprobs, Request};
use mkml_loader::{PromptText, Tokenizer};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::logprobs::TextLogprobs;
use super::parameters::{MaxTokens, Parameters, Settings, StreamOptions};
use super::stream::{Chunker, Generations, Items};
use super::{Answer, Header, Usage};
use crate::error::ErrorBody;
use crate::json::{Body, Salted};
use crate::memory::footprint;
use crate::routes::dialects;
use crate::{ApiError, Call};

const DEFAULT_MAX_TOKENS: usize = 16;
/// An echo costs the engine nothing for each copy, so only this bounds the answer.
const MAX_ECHOED: usize = 1 << 20;

#[derive(Deserialize, ToSchema)]
struct Prompting {
    prompt: Prompts,
    /// Puts the prompt before each reply. With `logprobs`, scores it too.
    #[serde(default)]
    echo: bool,
    /// How many of the likeliest tokens to report at each position.
    logprobs: Option<usize>,
    /// Whether a text starts with the model's BOS. True by default.
    add_special_tokens: Option<bool>,
}

#[derive(Deserialize, ToSchema)]
#[serde(untagged, expecting = "expected a string, a list of token ids, or a list of either")]
enum Prompts {
    One(Prompt),
    Many(Vec<Prompt>),
}

#[derive(Deserialize, ToSchema)]
#[serde(untagged)]
enum Prompt {
    /// Special tokens spelled in it are special.
    Text(String),
    Tokens(Vec<u32>),
}

/// Only for the schema.
#[derive(Deserialize, ToSchema)]
#[expect(dead_code)]
struct CompletionRequest {
    #[serde(flatten)]
    prompting: Prompting,
    #[serde(flatten)]
    parameters: Parameters,
    #[serde(flatten)]
    sampling: mkml_engine::Sampling,
    #[serde(flatten)]
    #[schema(inline)]
    salted: Salted,
}

#[derive(Clone, Serialize, ToSchema)]
struct TextChoice {
    index: usize,
    text: String,
    finish_reason: Option<&'static str>,
    logprobs: Option<TextLogprobs>,
    #[serde(skip_serializing_if = "Option::is_none")]
    token_ids: Option<Vec<u32>>,
    /// With `return_token_ids`, and in a stream only in a choice's first chunk.
    #[serde(skip_serializing_if = "Option::is_none")]
    prompt_token_ids: Option<Vec<u32>>,
}

/// What an answer repeats of its prompt.
struct Echo {
    text: String,
    first_token: u32,
}

#[derive(Clone, Copy)]
struct Style {
    logprobs: bool,
    token_ids: bool,
    shows_special_tokens: bool,
}

impl Style {
    /// A choice before any of its reply.
    fn opening(self, tokenizer: &Tokenizer, index: usize, echo: Option<&Echo>, prompt_scores: &Logprobs) -> TextChoice {
        let choice = self.resuming(index, 0);
        let Some(Echo { text, first_token }) = echo else { return choice };
        let logprobs = self.logprobs.then(|| TextLogprobs::of_prompt(tokenizer, text, *first_token, prompt_scores));
        TextChoice { text: text.clone(), logprobs, ..choice }
    }

    fn resuming(self, index: usize, characters: usize) -> TextChoice {
        let logprobs = self.logprobs.then(|| TextLogprobs::starting_at(characters));
        TextChoice {
            index,
            text: String::new(),
            finish_reason: None,
            logprobs,
            token_ids: self.token_ids.then(Vec::new),
            prompt_token_ids: None,
        }
    }

    fn extend(
        self,
        choice: &mut TextChoice,
        tokenizer: &Tokenizer,
        text: &str,
        scores: &Logprobs,
        finish: Option<Finish>,
    ) {
        choice.text += text;
        if let Some(logprobs) = &mut choice.logprobs {
            logprobs.extend(tokenizer, scores, self.shows_special_tokens);
        }
        if let Some(ids) = &mut choice.token_ids {
            ids.extend(&scores.tokens);
        }
        choice.finish_reason = finish.map(Finish::name);
    }
}

struct Pieces {
    style: Style,
    n: usize,
    /// For each prompt.
    echoes: Vec<Option<Echo>>,
    prompt_ids: Vec<Option<Vec<u32>>>,
    /// For each choice, where its next token starts.
    characters: Vec<usize>,
}

impl Chunker for Pieces {
    type Choice = TextChoice;

    fn prefilled(&mut self, call: &Call, request: usize, prompt_scores: Logprobs) -> Items<TextChoice> {
        let echo = self.echoes[request].take();
        let prompt_token_ids = self.prompt_ids[request].take();
        if echo.is_none() && prompt_token_ids.is_none() {
            return Box::new(std::iter::empty());
        }
        let indices = request * self.n..(request + 1) * self.n;
        let opening = self.style.opening(call.model().tokenizer(), 0, echo.as_ref(), &prompt_scores);
        let opening = TextChoice { prompt_token_ids, ..opening };
        self.characters[indices.clone()].fill(opening.logprobs.as_ref().map_or(0, |logprobs| logprobs.characters));
        Box::new(indices.map(move |index| TextChoice { index, ..opening.clone() }))
    }

    fn grew(&mut self, call: &Call, request: usize, delta: Delta) -> TextChoice {
        let index = request * self.n + delta.candidate;
        let mut choice = self.style.resuming(index, self.characters[index]);
        self.style.extend(&mut choice, call.model().tokenizer(), &delta.text, &delta.scores, delta.finish);
        self.characters[index] = choice.logprobs.as_ref().map_or(0, |logprobs| logprobs.characters);
        choice
    }
}

/// The lists have an item for each prompt.
struct Prepared {
    requests: Vec<Request>,
    echoes: Vec<Option<Echo>>,
    reward_contexts: Vec<Option<RewardContext>>,
    cut_replies: CutReplies,
    n: usize,
    stream: Option<StreamOptions>,
    style: Style,
    header: Header,
}

/// Continues one prompt, or each of several. `max_tokens` is 16 by default.
#[utoipa::path(
    post, path = "/v1/completions", operation_id = "complete", request_body = CompletionRequest,
    responses((status = 200, content((Answer<TextChoice> = "application/json"), ("text/event-stream"))), (status = "default", body = ErrorBody))
)]
pub(crate) async fn create(call: Call, body: Bytes) -> Result<Response, ApiError> {
    let Prepared { requests, echoes, reward_contexts, cut_replies, n, stream, style, header } =
        call.prepare(body, prepare).await?;
    let prompt_ids = Vec::from_iter(requests.iter().map(|request| style.token_ids.then(|| request.prompt.clone())));
    if let Some(stream_options) = stream {
        let pieces = Pieces { style, n, echoes, prompt_ids, characters: vec![0; requests.len() * n] };
        let generations = Generations::start(call, requests)?;
        return Ok(generations.respond(header, stream_options, pieces));
    }

    let top_logprobs = requests.first().map_or(0, |request| request.top_logprobs);
    let generate = |request| call.generate(request);
    let mut completions = try_join_all(requests.into_iter().map(generate)).await?;
    let usage = Usage::of(&completions);
    let mut tokens = 0;
    for (completion, context) in completions.iter_mut().zip(reward_contexts) {
        completion.replies =
            super::best(&call, context, cut_replies, std::mem::take(&mut completion.replies), n).await?;
        tokens += super::token_count(&completion.replies) + n * completion.prompt_scores.tokens.len();
    }
    let logprobs = if style.logprobs { tokens * (1 + top_logprobs) } else { 0 };
    call.answer(footprint::of_writing(logprobs), move |call| {
        let tokenizer = call.model().tokenizer();
        let choice = |index: usize| {
            let completion = &completions[index / n];
            let reply = &completion.replies[index % n];
            let mut choice = style.opening(tokenizer, index, echoes[index / n].as_ref(), &completion.prompt_scores);
            style.extend(&mut choice, tokenizer, &reply.text, &reply.scores, Some(reply.finish));
            TextChoice { prompt_token_ids: prompt_ids[index / n].clone(), ..choice }
        };
        Answer::written(header, (0..completions.len() * n).map(choice), usage)
    })
    .await
}

fn prepare(call: &Call, body: Body) -> Result<Prepared, ApiError> {
    let model = call.model();
    let mut body = dialects::translated(body)?;
    call.service().model_defaults.fill(&mut body);
    dialects::refuse_unsupported(&body)?;
    dialects::refuse_template_settings(model, &body)?;
    let Settings { options, n, max_tokens, stream, return_token_ids, request_id } = Settings::read(model, &body)?;
    let Prompting { prompt, echo, logprobs, add_special_tokens } = body.read()?;
    let style = Style {
        logprobs: logprobs.is_some(),
        token_ids: return_token_ids,
        shows_special_tokens: options.shows_special_tokens,
    };
    let max_tokens = max_tokens.unwrap_or(MaxTokens::Count(DEFAULT_MAX_TOKENS));
    let options = Options { top_logprobs: logprobs.unwrap_or(0), score_prompt: echo && style.logprobs, ..options };
    let prompts = match prompt {
        Prompts::One(prompt) => vec![prompt],
        Prompts::Many(prompts) => prompts,
    };
    call.check_batch("prompt", prompts.len())?;
    model.check_early(&options)?;

    let is_ranked = options.candidates > n && model.scorer().is_some();
    let header = Header::new(call, request_id.as_deref(), "cmpl", "text_completion");
    let mut prepared = Prepared {
        requests: Vec::new(),
        echoes: Vec::new(),
        reward_contexts: Vec::new(),
        cut_replies: options.cut_replies(),
        n,
        stream,
        style,
        header,
    };
    let mut echoed = 0;
    for prompt in prompts {
        let (tokens, text) = match prompt {
            Prompt::Tokens(tokens) => (tokens, None),
            Prompt::Text(text) => {
                (model.encode(&PromptText::template(&text), add_special_tokens.unwrap_or(true))?, Some(text))
            }
        };
        let max_tokens = max_tokens.given(model.engine().limits().reply_room(tokens.len(), options.candidates));
        let request = model.request(tokens, Options { max_tokens, ..options.clone() })?;
        let request = call.accept(Request { streams: stream.is_some(), ..request })?;
        let text = match text {
            None if echo || is_ranked => model.tokenizer().decode(&request.prompt).unwrap_or_default(),
            text => text.unwrap_or_default(),
        };
        let context = if is_ranked { super::reward_context(call, &PromptText::template(&text))? } else { None };
        if echo {
            echoed += request.prompt.len() * n * (1 + options.top_logprobs);
            call.hold((1 + n) * text.len())?;
        }
        if return_token_ids {
            call.hold((1 + n) * request.prompt.len() * footprint::TOKEN_ID_JSON_BYTES)?;
        }
        prepared.reward_contexts.push(context);
        prepared.echoes.push(echo.then(|| Echo { text, first_token: request.prompt[0] }));
        prepared.requests.push(request);
    }
    if echoed > MAX_ECHOED {
        let problem = format!("would repeat {echoed} tokens and alternatives, and the limit is {MAX_ECHOED}");
        return Err(ApiError::invalid("echo", problem));
    }
    if options.score_prompt {
        call.hold(echoed * footprint::LOGPROB_JSON_BYTES)?;
    }
    Ok(prepared)
}
