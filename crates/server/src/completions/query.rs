//! The body of a completion request.

use mkml_engine::Sampling;
use serde::Deserialize;

use crate::json::Fields;
use crate::{ApiError, Options, Prompt};

const DEFAULT_MAX_TOKENS: usize = 16;
const UNSUPPORTED: [&str; 5] = ["stream", "suffix", "response_format", "stop_token_ids", "use_beam_search"];

pub(super) struct Query {
    pub prompts: Vec<Prompt>,
    pub options: Options,
    /// How many of the candidates to return.
    pub n: usize,
    pub echo: bool,
    pub logprobs: bool,
    pub return_token_ids: bool,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a string, a list of token ids, or a list of either")]
enum Prompts {
    One(Prompt),
    Many(Vec<Prompt>),
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a string or a list of strings")]
enum Words {
    One(String),
    Many(Vec<String>),
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a 64-bit integer")]
enum Seed {
    Unsigned(u64),
    Signed(i64),
}

impl Query {
    pub fn read(body: &mut Fields) -> Result<Self, ApiError> {
        body.refuse(&UNSUPPORTED)?;
        let n = body.or("n", 1)?;
        let candidates = body.or("best_of", n)?;
        if n == 0 {
            return Err(ApiError::invalid("n", "must be at least 1"));
        } else if candidates < n {
            return Err(ApiError::invalid("best_of", "must be at least n"));
        }
        let (echo, logprobs) = (body.or("echo", false)?, body.optional("logprobs")?);
        let options = Options {
            candidates,
            max_tokens: body.or("max_tokens", DEFAULT_MAX_TOKENS)?,
            min_tokens: body.or("min_tokens", 0)?,
            sampling: sampling(body)?,
            stop: match body.or("stop", Words::Many(Vec::new()))? {
                Words::One(word) => vec![word],
                Words::Many(words) => words,
            },
            ignore_eos: body.or("ignore_eos", false)?,
            seed: body.optional("seed")?.map(|seed| match seed {
                Seed::Unsigned(seed) => seed,
                Seed::Signed(seed) => seed.cast_unsigned(),
            }),
            top_logprobs: logprobs.unwrap_or(0),
            score_prompt: echo && logprobs.is_some(),
        };
        let prompts = match body.required("prompt")? {
            Prompts::One(prompt) => vec![prompt],
            Prompts::Many(prompts) => prompts,
        };
        Ok(Self {
            prompts,
            options,
            n,
            echo,
            logprobs: logprobs.is_some(),
            return_token_ids: body.or("return_token_ids", false)?,
        })
    }
}

fn sampling(body: &mut Fields) -> Result<Sampling, ApiError> {
    let default = Sampling::default();
    Ok(Sampling {
        temperature: body.or("temperature", default.temperature)?,
        top_k: match body.or("top_k", 0i64)? {
            ..-1 => return Err(ApiError::invalid("top_k", "must be at least -1")),
            top_k => top_k.try_into().unwrap_or(0),
        },
        top_p: body.or("top_p", default.top_p)?,
        min_p: body.or("min_p", default.min_p)?,
        repetition_penalty: body.or("repetition_penalty", default.repetition_penalty)?,
        frequency_penalty: body.or("frequency_penalty", default.frequency_penalty)?,
        presence_penalty: body.or("presence_penalty", default.presence_penalty)?,
        logit_bias: body.or("logit_bias", default.logit_bias)?,
    })
}
