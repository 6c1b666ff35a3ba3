//! The parameters that both of OpenAI's routes take.

use mkml_core::{CutReplies, Model, Options};
use mkml_engine::Sampling;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::ApiError;
use crate::json::{Body, Seed, Words};

const MAX_LISTED_TOKENS: usize = 16_384;
const MAX_ID_BYTES: usize = 256;

#[derive(Default, Deserialize, ToSchema)]
#[serde(default)]
pub(super) struct Parameters {
    /// The base's name, or a fine-tune's. The base by default.
    model: Option<String>,
    /// How many replies to return.
    n: Option<usize>,
    /// How many to generate and rank. `n` by default.
    best_of: Option<usize>,
    /// -1 is all that fits.
    max_tokens: Option<i64>,
    /// The same as `max_tokens`, and wins over it.
    max_completion_tokens: Option<i64>,
    min_tokens: usize,
    /// A reply that is cut short goes back to its last whole sentence.
    trim_incomplete_sentence: bool,
    stop: Option<Words>,
    stop_token_ids: Vec<u32>,
    ignore_eos: bool,
    /// False spells special tokens out in a reply, but for the one that ends it.
    skip_special_tokens: Option<bool>,
    /// -1 is random.
    #[schema(value_type = Option<i64>)]
    seed: Option<Seed>,
    stream: bool,
    #[schema(inline)]
    stream_options: StreamOptions,
    /// Adds the ids of the prompt and of each reply.
    return_token_ids: bool,
    /// The end of the answer's `id`.
    request_id: Option<String>,
}

#[derive(Clone, Copy, Default, Serialize, Deserialize, ToSchema)]
#[serde(default)]
pub(super) struct StreamOptions {
    pub include_usage: bool,
    /// With `include_usage`, every chunk has the counts so far.
    continuous_usage_stats: bool,
}

impl StreamOptions {
    pub fn has_usage_in_every_chunk(self) -> bool {
        self.include_usage && self.continuous_usage_stats
    }
}

#[derive(Clone, Copy)]
pub(super) enum MaxTokens {
    Count(usize),
    AllThatFits,
}

impl MaxTokens {
    fn read(field: &str, value: Option<i64>) -> Result<Option<Self>, ApiError> {
        let Some(value) = value else { return Ok(None) };
        match usize::try_from(value) {
            Ok(count) => Ok(Some(Self::Count(count))),
            Err(_) if value == -1 => Ok(Some(Self::AllThatFits)),
            Err(_) => Err(ApiError::invalid(field, "must be at least -1")),
        }
    }

    /// Where nothing fits, it asks for one token, so that the engine says why.
    pub fn given(self, room: usize) -> usize {
        match self {
            Self::Count(count) => count,
            Self::AllThatFits => room.max(1),
        }
    }
}

pub(super) struct Settings {
    pub options: Options,
    pub n: usize,
    pub max_tokens: Option<MaxTokens>,
    pub stream: Option<StreamOptions>,
    pub return_token_ids: bool,
    pub request_id: Option<String>,
}

impl Settings {
    /// The route has yet to set the options' `max_tokens` and log-probabilities.
    pub fn read(model: &Model, body: &Body) -> Result<Self, ApiError> {
        let settings = Self::read_for_ranking(model, body)?;
        let refuse = |field, problem| Err(ApiError::invalid(field, problem));
        match settings.stream {
            Some(_) if settings.options.candidates > settings.n => {
                refuse("best_of", "cannot be above n in a stream, since the best is known only at the end")
            }
            Some(_) if settings.options.cut_replies() == CutReplies::AreTrimmed => refuse(
                "trim_incomplete_sentence",
                "cannot take effect in a stream, since that is known only at the end",
            ),
            Some(_) if model.has_safety_model() => {
                refuse("stream", "is not supported, since this server's safety model judges whole replies")
            }
            _ => Ok(settings),
        }
    }

    /// The same as [`Self::read`], for a route that holds a stream back until it has ranked.
    pub fn read_for_ranking(model: &Model, body: &Body) -> Result<Self, ApiError> {
        let p: Parameters = body.read()?;
        if p.request_id.as_ref().is_some_and(|id| id.len() > MAX_ID_BYTES) {
            return Err(ApiError::invalid("request_id", format!("may have up to {MAX_ID_BYTES} bytes")));
        }
        let n = p.n.unwrap_or(1);
        let candidates = p.best_of.unwrap_or(n);
        let most = model.engine().limits().candidates;
        if !(1..=most).contains(&n) {
            return Err(ApiError::invalid("n", format!("must be from 1 to {most}, the server's --max-num-seqs")));
        } else if candidates < n {
            return Err(ApiError::invalid("best_of", "must be at least n"));
        }
        let sampling: Sampling = body.read()?;
        let lists = [("logit_bias", sampling.logit_bias.len()), ("stop_token_ids", p.stop_token_ids.len())];
        if let Some((field, _)) = lists.into_iter().find(|&(_, count)| count > MAX_LISTED_TOKENS) {
            return Err(ApiError::invalid(field, format!("may list up to {MAX_LISTED_TOKENS} tokens")));
        }
        let options = Options {
            candidates,
            min_tokens: p.min_tokens,
            trim_incomplete_sentence: p.trim_incomplete_sentence,
            sampling,
            stop: Words::list(p.stop),
            stop_tokens: p.stop_token_ids,
            shows_special_tokens: p.skip_special_tokens == Some(false),
            ignore_eos: p.ignore_eos,
            seed: p.seed.and_then(Seed::fixed),
            cache_salt: body.cache_salt()?,
            ..Options::default()
        };
        let stream = p.stream.then_some(p.stream_options);
        let max_tokens = MaxTokens::read("max_tokens", p.max_tokens)?;
        let max_tokens = MaxTokens::read("max_completion_tokens", p.max_completion_tokens)?.or(max_tokens);
        Ok(Self { options, n, max_tokens, stream, return_token_ids: p.return_token_ids, request_id: p.request_id })
    }
}
