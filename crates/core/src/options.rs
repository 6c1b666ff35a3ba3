//! How to generate.

use mkml_engine::{CacheSalt, Sampling};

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
