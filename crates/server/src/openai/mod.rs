//! OpenAI's completions and chat completions, with vLLM's extra parameters.

pub(crate) mod chat;
pub(crate) mod completions;
mod logprobs;
mod parameters;
mod stream;

use mkml_engine::{Completion, Reply};
use mkml_loader::Marked;
use serde::Serialize;
use utoipa::ToSchema;

use crate::{ApiError, Call};

/// As at OpenAI, the candidates that lost count too.
#[derive(Clone, Copy, Default, Serialize, ToSchema)]
pub(crate) struct Usage {
    pub prompt_tokens: usize,
    pub completion_tokens: usize,
    total_tokens: usize,
    #[schema(inline)]
    pub prompt_tokens_details: PromptDetails,
}

#[derive(Clone, Copy, Default, Serialize, ToSchema)]
pub(crate) struct PromptDetails {
    pub cached_tokens: usize,
}

impl Usage {
    pub fn of<'a>(completions: impl IntoIterator<Item = &'a Completion>) -> Self {
        let mut usage = Self::default();
        completions.into_iter().for_each(|completion| usage.add(completion));
        usage
    }

    pub fn add(&mut self, completion: &Completion) {
        self.prompt_tokens += completion.prompt_tokens;
        self.completion_tokens += completion.generated_tokens();
        self.prompt_tokens_details.cached_tokens += completion.cached_tokens;
        self.total_tokens = self.prompt_tokens + self.completion_tokens;
    }
}

/// What a response and each chunk of a stream have in common.
#[derive(Clone, Serialize, ToSchema)]
struct Header {
    id: String,
    object: &'static str,
    created: u64,
    model: String,
}

impl Header {
    fn new(call: &Call, id_prefix: &str, object: &'static str) -> Self {
        let id = format!("{id_prefix}-{:032x}", fastrand::u128(..));
        Self { id, object, created: crate::now() as u64, model: call.service.name.clone() }
    }
}

#[derive(Serialize, ToSchema)]
struct Answer<Choice> {
    #[serde(flatten)]
    #[schema(inline)]
    header: Header,
    choices: Vec<Choice>,
    usage: Option<Usage>,
}

/// Keeps the best `n`. If all are wanted, they stay in the order of their random streams.
async fn best(
    call: &Call,
    prompt: impl FnOnce() -> Marked,
    replies: Vec<Reply>,
    n: usize,
) -> Result<Vec<Reply>, ApiError> {
    if replies.len() == n {
        return Ok(replies);
    }
    let prompt = if call.service.scorer.is_some() { prompt() } else { Marked::default() };
    Ok(call.rank_after(prompt, replies).await?.candidates.into_iter().take(n).map(|ranked| ranked.reply).collect())
}
