//! How to generate.

use mkml_engine::{CacheSalt, Request, Sampling, Stop};

#[derive(Clone, Default)]
pub struct Options {
    pub candidates: usize,
    pub max_tokens: usize,
    pub min_tokens: usize,
    pub sampling: Sampling,
    pub stop: Vec<String>,
    pub stop_tokens: Vec<u32>,
    pub ignore_eos: bool,
    /// Random if absent.
    pub seed: Option<u64>,
    pub top_logprobs: usize,
    pub score_prompt: bool,
    pub cache_salt: CacheSalt,
}

impl Options {
    /// Without the model's own stop tokens, which [`Model::request`](crate::Model::request) adds.
    pub fn request(self, prompt: Vec<u32>) -> Request {
        Request {
            prompt,
            candidates: self.candidates,
            max_tokens: self.max_tokens,
            sampling: self.sampling,
            stop: Stop { tokens: self.stop_tokens, words: self.stop, min_tokens: self.min_tokens },
            seed: self.seed.unwrap_or_else(|| fastrand::u64(..)),
            top_logprobs: self.top_logprobs,
            score_prompt: self.score_prompt,
            streams: false,
            cache_salt: self.cache_salt,
        }
    }
}
