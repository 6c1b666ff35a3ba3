//! The flags that size the engine.

use std::num::{NonZeroU16, NonZeroUsize};
use std::time::Duration;

use anyhow::{Context, Result};
use bytesize::ByteSize;
use mkml_core::LimitOptions;

use crate::submissions::seconds;

#[derive(Clone, Default, clap::Args)]
#[command(next_help_heading = "Limits")]
pub struct LimitArgs {
    /// Tokens in a prompt and one reply [default: the model's, if the KV cache holds them]
    #[arg(long, env = "MKML_MAX_MODEL_LEN")]
    max_model_len: Option<NonZeroUsize>,
    /// Candidates being generated at once [default: 256 on a GPU, 128 on the CPU]
    #[arg(long, env = "MKML_MAX_NUM_SEQS", value_parser = clap::value_parser!(u16).range(1..))]
    max_num_seqs: Option<u16>,
    #[arg(skip)]
    min_num_seqs: u16,
    /// Tokens in one step, prompts and candidates together [default: 2048 on a GPU, 512 on the CPU]
    #[arg(long, env = "MKML_MAX_NUM_BATCHED_TOKENS", value_parser = clap::value_parser!(u16).range(1..))]
    max_num_batched_tokens: Option<u16>,
    /// Requests that may wait for their turn. Any more get 429 [default: 256]
    #[arg(long, env = "MKML_MAX_QUEUED_REQUESTS")]
    max_queued_requests: Option<NonZeroUsize>,
    /// Memory for keys and values, such as 256MB [default: on the CPU, half of what the weights leave]
    #[arg(long, env = "MKML_KV_CACHE_SIZE")]
    kv_cache_size: Option<ByteSize>,
    /// Host memory for the prompts that leave a GPU's KV cache, such as 32GB [default: none]
    #[arg(long, env = "MKML_HOST_CACHE_SIZE")]
    host_cache_size: Option<ByteSize>,
    /// The KV cache grows until this share of the GPU's memory is in use [default: 0.9]
    #[arg(long, env = "MKML_GPU_MEMORY_UTILIZATION", value_parser = share)]
    gpu_memory_utilization: Option<f64>,
    /// Compute every prompt whole, and keep none for later requests
    #[arg(long, env = "MKML_NO_PREFIX_CACHE", value_parser = clap::builder::BoolishValueParser::new())]
    no_prefix_cache: bool,
    /// A step that takes longer fails the probes and the requests in flight [default: 60 on a GPU, none on the CPU]
    #[arg(long, env = "MKML_STEP_TIMEOUT", value_name = "SECONDS", value_parser = seconds)]
    step_timeout: Option<Duration>,
}

fn share(text: &str) -> Result<f64> {
    text.parse().ok().filter(|&share| share > 0.0 && share <= 1.0).context("expected a number above 0, and at most 1")
}

impl LimitArgs {
    /// Raises the default so that one request can have this many candidates.
    pub fn with_room_for(self, candidates: u16) -> Self {
        Self { min_num_seqs: candidates, ..self }
    }

    pub fn options(&self) -> LimitOptions {
        let mut options = LimitOptions::default();
        options.max_model_len = self.max_model_len;
        options.max_num_seqs = self.max_num_seqs.and_then(NonZeroU16::new);
        options.min_num_seqs = self.min_num_seqs;
        options.max_num_batched_tokens = self.max_num_batched_tokens.and_then(NonZeroU16::new);
        options.max_queued_requests = self.max_queued_requests;
        options.kv_cache_bytes = self.kv_cache_size.map(|size| size.0);
        options.host_cache_bytes = self.host_cache_size.map_or(0, |size| size.0);
        options.gpu_memory_utilization = self.gpu_memory_utilization;
        options.no_prefix_cache = self.no_prefix_cache;
        options.step_timeout = self.step_timeout;
        options
    }
}
