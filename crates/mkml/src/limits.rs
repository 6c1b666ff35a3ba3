//! Sizes the engine from the flags, the model and the memory at hand.

use std::num::NonZeroUsize;

use anyhow::{Result, ensure};
use bytesize::ByteSize;
use mkml_engine::Limits;
use mkml_flywheel::Shape;
use mkml_model::{BLOCK_TOKENS, kv_block_bytes};

#[derive(Clone, Default, clap::Args)]
#[command(next_help_heading = "Limits")]
pub struct LimitArgs {
    /// Tokens in a prompt and one reply [default: the model's, if the KV cache holds them]
    #[arg(long, env = "MKML_MAX_MODEL_LEN")]
    max_model_len: Option<NonZeroUsize>,
    /// Candidates being generated at once [default: 128]
    #[arg(long, env = "MKML_MAX_NUM_SEQS", value_parser = clap::value_parser!(u16).range(1..))]
    max_num_seqs: Option<u16>,
    /// Tokens in one step, prompts and candidates together [default: 512]
    #[arg(long, env = "MKML_MAX_NUM_BATCHED_TOKENS", value_parser = clap::value_parser!(u16).range(1..))]
    max_num_batched_tokens: Option<u16>,
    /// Requests that may wait for their turn. Any more get 429 [default: 256]
    #[arg(long, env = "MKML_MAX_QUEUED_REQUESTS")]
    max_queued_requests: Option<NonZeroUsize>,
    /// Memory for keys and values, such as 256MB [default: half of what the weights leave]
    #[arg(long, env = "MKML_KV_CACHE_SIZE")]
    kv_cache_size: Option<ByteSize>,
}

impl LimitArgs {
    /// Raises the default so that one request can have this many candidates.
    pub fn seating(self, candidates: u16) -> Self {
        let is_default = self.max_num_seqs.is_none() && self.max_num_batched_tokens.is_none();
        Self { max_num_seqs: if is_default && candidates > 128 { Some(candidates) } else { self.max_num_seqs }, ..self }
    }

    /// Every limit but the KV cache's, which depends on what the model leaves free.
    pub fn before_loading(&self, shape: &Shape) -> Result<Limits> {
        let step_tokens = self.max_num_batched_tokens.unwrap_or(self.max_num_seqs.unwrap_or(0).max(512));
        let candidates = self.max_num_seqs.unwrap_or(step_tokens.min(128));
        ensure!(candidates <= step_tokens, "--max-num-batched-tokens must be at least --max-num-seqs");
        let context_tokens = self.max_model_len.map_or(shape.max_positions, NonZeroUsize::get);
        ensure!(context_tokens <= shape.max_positions, "--max-model-len is above the model's {}", shape.max_positions);
        let queued_requests = self.max_queued_requests.map_or(256, NonZeroUsize::get);
        Ok(Limits {
            candidates: candidates.into(),
            step_tokens: step_tokens.into(),
            queued_requests,
            context_tokens,
            kv_blocks: 0,
        })
    }

    /// Gives the KV cache `spare_bytes` unless a flag says otherwise, and caps the context at what it holds.
    pub fn with_kv_cache(&self, limits: Limits, shape: &Shape, spare_bytes: u64) -> Result<Limits> {
        let (bytes, block_bytes) =
            (self.kv_cache_size.map_or(spare_bytes, |size| size.0), kv_block_bytes(shape) as u64);
        ensure!(
            bytes >= 2 * block_bytes,
            "the KV cache gets {}, and needs at least {}. Raise --kv-cache-size, or free some memory",
            ByteSize(bytes).display().si(),
            ByteSize(2 * block_bytes).display().si()
        );
        let usable = limits.candidates * (limits.context_tokens.div_ceil(BLOCK_TOKENS) + 1);
        let kv_blocks = ((bytes / block_bytes) as usize).min(usable).min(u32::MAX as usize / BLOCK_TOKENS);
        // A prompt and its reply each end in a partial block.
        let context_tokens = limits.context_tokens.min((kv_blocks - 1) * BLOCK_TOKENS);
        if context_tokens < limits.context_tokens {
            tracing::warn!(
                "the KV cache caps the context at {context_tokens} tokens, down from {}",
                limits.context_tokens
            );
        }
        Ok(Limits { kv_blocks, context_tokens, ..limits })
    }
}
