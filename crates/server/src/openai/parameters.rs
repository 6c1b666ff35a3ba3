//! The parameters that both of OpenAI's routes take.

use std::collections::BTreeMap;

use mkml_engine::Sampling;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use utoipa::ToSchema;

use crate::json::{Body, Seed, Words, top_k};
use crate::{ApiError, Call, Options};

const MAX_LISTED_TOKENS: usize = 16_384;

#[derive(Default, Deserialize, ToSchema)]
#[serde(default)]
pub(super) struct Parameters {
    model: Option<String>,
    /// How many replies to return.
    n: Option<usize>,
    /// How many to generate and rank. `n` by default.
    best_of: Option<usize>,
    max_tokens: Option<usize>,
    min_tokens: usize,
    temperature: Option<f32>,
    /// 0 or -1 keeps every token.
    top_k: i64,
    top_p: Option<f32>,
    min_p: f32,
    repetition_penalty: Option<f32>,
    frequency_penalty: f32,
    presence_penalty: f32,
    #[schema(value_type = BTreeMap<String, f32>)]
    logit_bias: BTreeMap<u32, f32>,
    stop: Option<Words>,
    stop_token_ids: Vec<u32>,
    ignore_eos: bool,
    #[schema(value_type = Option<i64>)]
    seed: Option<Seed>,
    stream: bool,
    #[schema(inline)]
    stream_options: StreamOptions,
    return_token_ids: bool,
}

#[derive(Clone, Copy, Default, Serialize, Deserialize, ToSchema)]
#[serde(default)]
pub(super) struct StreamOptions {
    pub include_usage: bool,
}

pub(super) struct Settings {
    pub options: Options,
    pub n: usize,
    pub max_tokens: Option<usize>,
    pub stream: Option<StreamOptions>,
    pub return_token_ids: bool,
}

impl Settings {
    /// The route has yet to set the options' `max_tokens` and log-probabilities.
    pub fn read(call: &Call, body: &Body) -> Result<Self, ApiError> {
        refuse_unsupported(&body.0)?;
        let p: Parameters = body.read()?;
        p.model.iter().try_for_each(|name| call.service.check_name(name))?;
        let n = p.n.unwrap_or(1);
        let (candidates, most) = (p.best_of.unwrap_or(n), call.service.engine.limits().candidates);
        if !(1..=most).contains(&n) {
            return Err(ApiError::invalid("n", format!("must be from 1 to {most}, the server's --max-num-seqs")));
        } else if candidates < n {
            return Err(ApiError::invalid("best_of", "must be at least n"));
        } else if candidates > n && p.stream {
            return Err(ApiError::invalid(
                "best_of",
                "cannot be above n in a stream, since the best is known only at the end",
            ));
        }
        let lists = [("logit_bias", p.logit_bias.len()), ("stop_token_ids", p.stop_token_ids.len())];
        if let Some((field, _)) = lists.into_iter().find(|&(_, count)| count > MAX_LISTED_TOKENS) {
            return Err(ApiError::invalid(field, format!("may list up to {MAX_LISTED_TOKENS} tokens")));
        }
        let sampling = Sampling {
            temperature: p.temperature.unwrap_or(1.0),
            top_k: top_k(p.top_k)?,
            top_p: p.top_p.unwrap_or(1.0),
            min_p: p.min_p,
            repetition_penalty: p.repetition_penalty.unwrap_or(1.0),
            frequency_penalty: p.frequency_penalty,
            presence_penalty: p.presence_penalty,
            logit_bias: p.logit_bias,
        };
        let options = Options {
            candidates,
            min_tokens: p.min_tokens,
            sampling,
            stop: Words::list(p.stop),
            stop_tokens: p.stop_token_ids,
            ignore_eos: p.ignore_eos,
            seed: p.seed.map(Into::into),
            ..Options::default()
        };
        let stream = p.stream.then_some(p.stream_options);
        Ok(Self { options, n, max_tokens: p.max_tokens, stream, return_token_ids: p.return_token_ids })
    }
}

/// Ignoring any of these would change the answer. Each is listed with the values that ask for nothing.
fn refuse_unsupported(body: &Value) -> Result<(), ApiError> {
    let harmless = json!({
        "tools": [[]], "functions": [[]], "tool_choice": ["none", "auto"], "function_call": ["none", "auto"],
        "response_format": [{ "type": "text" }], "modalities": [["text"]], "audio": [], "web_search_options": [],
        "reasoning_effort": ["none"], "suffix": [""],
        "guided_json": [], "guided_regex": [], "guided_choice": [], "guided_grammar": [], "structured_outputs": [],
        "grammar": [""], "json_schema": [],
        "use_beam_search": [false], "length_penalty": [1], "typical_p": [1], "bad_words": [[]], "allowed_token_ids": [],
        "truncate_prompt_tokens": [], "prompt_logprobs": [], "prompt_embeds": [], "logits_processors": [[]],
        "include_stop_str_in_output": [false], "skip_special_tokens": [true], "documents": [[]],
        "chat_template": [], "chat_template_kwargs": [{}], "add_generation_prompt": [true], "continue_final_message": [false],
    });
    let is_asked_for = |(name, values): &(&String, &Value)| {
        body.get(name).is_some_and(|value| !values.as_array().is_some_and(|values| values.contains(value)))
    };
    let refused = harmless.as_object().into_iter().flatten().find(is_asked_for);
    refused.map_or(Ok(()), |(name, _)| Err(ApiError::invalid(name, "is not supported")))
}
