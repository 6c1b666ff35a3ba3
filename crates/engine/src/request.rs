//! What a client asks for, and what the engine can take on.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use mkml_model::{BLOCK_TOKENS, Capacity, MAX_TOP_LOGPROBS, TokenId};

use crate::rejection::{Rejection, require};
use crate::sampling::check_texts;
use crate::{CacheSalt, FineTune, Grammar, Sampling};

#[derive(Clone, Debug, Default)]
pub struct Request {
    pub prompt: Vec<TokenId>,
    pub candidates: usize,
    pub max_tokens: usize,
    pub sampling: Sampling,
    /// The sampling's constraint, compiled.
    pub grammar: Option<Grammar>,
    /// The special tokens that its `dry_sequence_breakers` name.
    pub breaker_tokens: Vec<TokenId>,
    pub stop: Stop,
    pub seed: u64,
    /// How many of the likeliest tokens to report at each position.
    pub top_logprobs: usize,
    /// Whether to report the prompt's own log-probabilities. The cache has none, so such a prompt is computed whole.
    pub score_prompt: bool,
    /// Whether to report each token as it comes.
    pub streams: bool,
    pub cache_salt: CacheSalt,
    /// The base answers without one.
    pub fine_tune: Option<Arc<FineTune>>,
    /// For replies that show special tokens. Stop words see that text too.
    pub special_token_text: Option<Arc<SpecialTokenText>>,
}

#[derive(Clone, Debug, Default)]
pub struct Stop {
    pub words: Vec<String>,
    pub tokens: Vec<TokenId>,
    /// Until a reply is this long, stop tokens are banned and stop words pass.
    pub min_tokens: usize,
}

/// For each of the model's ids, the bytes that it adds to a reply. An id with `None` is never sampled.
pub type Vocabulary = Vec<Option<Box<[u8]>>>;

/// What some ids add to one request's replies, in place of what the [`Vocabulary`] has.
pub type SpecialTokenText = HashMap<TokenId, String>;

#[derive(Clone, Copy, Debug)]
pub struct Limits {
    /// Candidates being generated at once.
    pub candidates: usize,
    /// Rows in a step. At least `candidates`.
    pub step_tokens: usize,
    pub queued_requests: usize,
    /// A prompt and one reply.
    pub context_tokens: usize,
    pub kv_blocks: usize,
    /// Whether a prompt's blocks are kept for later prompts that start the same.
    pub caches_prompts: bool,
    /// How many evicted blocks are kept in host memory.
    pub host_blocks: usize,
    /// A device can hang without an error. While a step has taken longer than this, the engine counts as not running.
    pub step_timeout: Duration,
}

impl Limits {
    /// Rows of logits that a step has for scoring prompts, beside those of the candidates.
    pub(crate) const SCORING_ROWS: usize = 64;

    /// The longest reply that the context and the KV cache both have room for.
    pub fn reply_room(&self, prompt_tokens: usize, candidates: usize) -> usize {
        let tail_blocks = self.kv_blocks.saturating_sub(prompt_tokens.div_ceil(BLOCK_TOKENS)) / candidates.max(1);
        self.context_tokens.saturating_sub(prompt_tokens).min(tail_blocks * BLOCK_TOKENS + 1)
    }

    /// The most rows of a step that candidates and their drafts take.
    pub(crate) fn decode_rows(&self) -> usize {
        self.candidates.max(self.step_tokens.min(128))
    }

    /// What the device must be built for.
    pub fn capacity(&self) -> Capacity {
        Capacity {
            rows: self.step_tokens,
            outputs: self.decode_rows() + Self::SCORING_ROWS,
            context: self.context_tokens,
        }
    }
}

impl Request {
    /// The part that may come from the cache. The last token is always computed, since its logits are needed.
    pub(crate) fn reusable_prompt(&self) -> &[TokenId] {
        if self.score_prompt { &[] } else { &self.prompt[..self.prompt.len() - 1] }
    }

    pub(crate) fn prompt_blocks(&self) -> usize {
        self.prompt.len().div_ceil(BLOCK_TOKENS)
    }

    /// A reply's last token is never an input, so it needs no slot.
    pub(crate) fn tail_blocks(&self) -> usize {
        self.max_tokens.saturating_sub(1).div_ceil(BLOCK_TOKENS)
    }

    pub(crate) fn blocks(&self) -> usize {
        self.prompt_blocks() + self.candidates * self.tail_blocks()
    }

    pub fn validate(&self, limits: &Limits, vocabulary: usize) -> Result<(), Rejection> {
        let prompt = self.prompt.len();
        let context = limits.context_tokens;
        require(prompt > 0, "prompt", || "is empty".into())?;
        let past_context = |field: &str, problem| {
            Err(Rejection::PastContext { field: field.into(), problem, context_tokens: context })
        };
        let Some(room) = context.checked_sub(prompt) else {
            return past_context("prompt", format!("has {prompt} tokens, and the context holds {context}"));
        };
        if let Some(token) = self.prompt.iter().find(|&&token| token as usize >= vocabulary) {
            require(false, "prompt", || format!("has token {token}, and the model has only {vocabulary}"))?;
        }
        if self.max_tokens > room {
            let problem =
                format!("is {}, but the prompt leaves {room} of the context's {context} tokens", self.max_tokens);
            return past_context("max_tokens", problem);
        }
        require(self.stop.min_tokens <= self.max_tokens, "min_tokens", || "is above max_tokens".into())?;
        require((1..=limits.candidates).contains(&self.candidates), "best_of", || {
            format!("must be from 1 to {}, the server's --max-num-seqs", limits.candidates)
        })?;
        require(self.blocks() <= limits.kv_blocks, "max_tokens", || {
            let needed = self.blocks() * BLOCK_TOKENS;
            let held = limits.kv_blocks * BLOCK_TOKENS;
            format!(
                "for {} candidates, with the prompt, needs {needed} tokens of KV cache, which holds {held}",
                self.candidates
            )
        })?;
        require(self.top_logprobs <= MAX_TOP_LOGPROBS, "logprobs", || format!("must be at most {MAX_TOP_LOGPROBS}"))?;
        check_texts("stop", &self.stop.words, 64, 1024)?;
        self.sampling.validate(vocabulary)
    }
}
