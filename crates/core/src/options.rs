//! How to generate.

use mkml_chat::GenerationParams;
use mkml_engine::{CacheSalt, Request, Sampling, Stop};

use crate::ranking::CutReplies;

#[derive(Clone)]
pub struct Options {
    pub candidates: usize,
    pub max_tokens: usize,
    pub min_tokens: usize,
    pub sampling: Sampling,
    pub stop: Vec<String>,
    pub stop_tokens: Vec<u32>,
    pub ignore_eos: bool,
    /// A reply that is cut short goes back to its last whole sentence, unless it has a grammar.
    pub trim_incomplete_sentence: bool,
    /// Spells special tokens out in the replies.
    pub shows_special_tokens: bool,
    /// Random if absent.
    pub seed: Option<u64>,
    pub top_logprobs: usize,
    pub score_prompt: bool,
    pub cache_salt: CacheSalt,
}

/// One reply of up to 64 tokens, from the model's whole distribution.
impl Default for Options {
    fn default() -> Self {
        Self {
            candidates: 1,
            max_tokens: 64,
            min_tokens: 0,
            sampling: Sampling::default(),
            stop: Vec::new(),
            stop_tokens: Vec::new(),
            ignore_eos: false,
            trim_incomplete_sentence: false,
            shows_special_tokens: false,
            seed: None,
            top_logprobs: 0,
            score_prompt: false,
            cache_salt: CacheSalt::default(),
        }
    }
}

impl From<&GenerationParams> for Options {
    fn from(params: &GenerationParams) -> Self {
        Self {
            candidates: params.best_of,
            max_tokens: params.max_output_tokens,
            min_tokens: params.min_tokens,
            trim_incomplete_sentence: params.trim_incomplete_sentence,
            sampling: params.sampling.clone(),
            stop: params.stopping_words.clone(),
            ..Self::default()
        }
    }
}

impl Options {
    pub fn cut_replies(&self) -> CutReplies {
        match self.sampling.constraint() {
            Ok(Some(_)) => CutReplies::Lose,
            _ if self.trim_incomplete_sentence => CutReplies::AreTrimmed,
            _ => CutReplies::Stand,
        }
    }

    /// Without what [`Model::request`](crate::Model::request) adds of the model's own.
    pub(crate) fn request(self, prompt: Vec<u32>) -> Request {
        Request {
            prompt,
            candidates: self.candidates,
            max_tokens: self.max_tokens,
            sampling: self.sampling,
            stop: Stop { tokens: self.stop_tokens, words: self.stop, min_tokens: self.min_tokens },
            seed: self.seed.unwrap_or_else(|| fastrand::u64(..)),
            top_logprobs: self.top_logprobs,
            score_prompt: self.score_prompt,
            cache_salt: self.cache_salt,
            ..Request::default()
        }
    }
}
