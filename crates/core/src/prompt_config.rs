//! What a model's small files say of how to prompt it and sample from it. A fine-tune has its own.

use anyhow::Result;
use mkml_chat::ChatTemplate;
use mkml_loader::{Tokenizer, TokenizerFiles};
use serde_json::Value;

pub(crate) struct PromptConfig {
    pub template: ChatTemplate,
    pub end_tokens: Vec<u32>,
    /// Null without a `generation_config.json`.
    pub generation_config: Value,
}

impl PromptConfig {
    pub fn of(tokenizer_files: &TokenizerFiles, tokenizer: &Tokenizer) -> Result<Self> {
        Ok(Self {
            template: ChatTemplate::of(tokenizer_files, tokenizer)?,
            end_tokens: tokenizer.end_tokens_of(tokenizer_files)?,
            generation_config: tokenizer_files.generation_config()?,
        })
    }

    /// For random weights.
    pub fn absent() -> Self {
        Self { template: ChatTemplate::absent(), end_tokens: Vec::new(), generation_config: Value::Null }
    }
}
