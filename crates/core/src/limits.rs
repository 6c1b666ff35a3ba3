//! Sizes the engine from the options, the model and the memory at hand.

use std::num::{NonZeroU16, NonZeroUsize};
use std::time::Duration;

use anyhow::{Result, ensure};
use bytesize::ByteSize;
use mkml_engine::Limits;
use mkml_flywheel::Shape;
use mkml_model::{BLOCK_TOKENS, kv_block_bytes};

use crate::backend::{Backend, GPU_STEP_TIMEOUT};
use crate::memory;

/// However much memory is spare, the KV cache need hold no more whole contexts than this, or than can run at once.
const CACHED_CONTEXTS: usize = 1024;

/// What the host cache leaves of the memory limit: for requests, the driver, a reward model and some fine-tunes.
const OTHER_HOST_BYTES: u64 = 4_000_000_000;

const USUAL_LORA_RANK: u16 = 64;

/// The limits of `mkml serve`, with the same defaults.
#[derive(Clone, Default)]
#[non_exhaustive]
pub struct LimitOptions {
    /// Tokens in a prompt and one reply.
    pub max_model_len: Option<NonZeroUsize>,
    /// Candidates being generated at once.
    pub max_num_seqs: Option<NonZeroU16>,
    /// Raises the default of `max_num_seqs`, so that one request can have this many candidates.
    pub min_num_seqs: u16,
    /// Tokens in one step, prompts and candidates together.
    pub max_num_batched_tokens: Option<NonZeroU16>,
    pub max_queued_requests: Option<NonZeroUsize>,
    pub kv_cache_bytes: Option<u64>,
    /// Host memory for the prompts that leave a GPU's KV cache.
    pub host_cache_bytes: u64,
    /// The KV cache grows until this share of the GPU's memory is in use.
    pub gpu_memory_utilization: Option<f64>,
    pub no_prefix_cache: bool,
    /// A step that takes longer fails the requests in flight.
    pub step_timeout: Option<Duration>,
    /// Fine-tunes on the device at once. Without it, the model takes none.
    pub max_loras: Option<NonZeroU16>,
    /// A GPU keeps room for each at this rank.
    pub max_lora_rank: Option<NonZeroU16>,
}

/// Room on the device for adapters.
#[derive(Clone, Copy)]
pub(crate) struct AdapterRoom {
    pub slots: usize,
    pub max_rank: usize,
}

impl LimitOptions {
    pub(crate) fn adapter_room(&self) -> Option<AdapterRoom> {
        let max_rank = self.max_lora_rank.map_or(USUAL_LORA_RANK, NonZeroU16::get).into();
        self.max_loras.map(|slots| AdapterRoom { slots: slots.get().into(), max_rank })
    }

    /// Every limit but the KV cache's, which depends on what the model leaves free.
    pub(crate) fn before_loading(&self, shape: &Shape, backend: &Backend) -> Result<Limits> {
        self.within(shape.max_positions, backend.gpu().is_some())
    }

    /// The limits that hold whatever the model and the memory.
    pub fn at_most(&self, is_on_gpu: bool) -> Result<Limits> {
        Ok(Limits { kv_blocks: usize::MAX / BLOCK_TOKENS, ..self.within(u32::MAX as usize, is_on_gpu)? })
    }

    fn within(&self, max_positions: usize, is_on_gpu: bool) -> Result<Limits> {
        // A GPU takes a whole chat prompt in one step, beside every candidate.
        let (usual_candidates, usual_tokens) = if is_on_gpu { (256, 2048) } else { (128, 512) };
        let usual_candidates = self.min_num_seqs.max(usual_candidates);
        let num_seqs = self.max_num_seqs.map(NonZeroU16::get);
        let step_tokens =
            self.max_num_batched_tokens.map_or(num_seqs.unwrap_or(usual_candidates).max(usual_tokens), NonZeroU16::get);
        let candidates = num_seqs.unwrap_or(step_tokens.min(usual_candidates));
        ensure!(candidates <= step_tokens, "--max-num-batched-tokens must be at least --max-num-seqs");
        let context_tokens = self.max_model_len.map_or(max_positions, NonZeroUsize::get);
        ensure!(context_tokens <= max_positions, "--max-model-len is above the model's {max_positions}");
        let queued_requests = self.max_queued_requests.map_or(256, NonZeroUsize::get);
        Ok(Limits {
            candidates: candidates.into(),
            step_tokens: step_tokens.into(),
            queued_requests,
            context_tokens,
            kv_blocks: 0,
            caches_prompts: !self.no_prefix_cache,
            host_blocks: 0,
            step_timeout: self.step_timeout.unwrap_or(if is_on_gpu { GPU_STEP_TIMEOUT } else { Duration::MAX }),
        })
    }

    /// Pinned memory cannot be paged out, so it must fit within the cgroup's limit.
    pub(crate) fn host_cache_blocks(&self, shape: &Shape, backend: &Backend) -> usize {
        if self.host_cache_bytes == 0 {
            return 0;
        }
        if backend.gpu().is_none() || self.no_prefix_cache {
            let reason = if self.no_prefix_cache {
                "with --no-prefix-cache"
            } else {
                "on the CPU, whose KV cache is in host memory. --kv-cache-size sizes that"
            };
            tracing::warn!("--host-cache-size changes nothing {reason}");
            return 0;
        }
        let room = memory::available_bytes().map_or(u64::MAX, |bytes| bytes.saturating_sub(OTHER_HOST_BYTES));
        let size = |bytes| ByteSize(bytes).display().si();
        if room < self.host_cache_bytes {
            tracing::warn!(
                "there is memory for only {} of the {} in --host-cache-size",
                size(room),
                size(self.host_cache_bytes)
            );
        }
        (self.host_cache_bytes.min(room) / kv_block_bytes(shape) as u64) as usize
    }

    /// Sizes the KV cache once the weights are loaded, and caps the context at what it holds.
    pub(crate) fn with_kv_cache(
        &self,
        limits: Limits,
        backend: &Backend,
        weight_bytes: u64,
        block_bytes: u64,
    ) -> Result<Limits> {
        let spare_bytes = match backend.gpu() {
            Some(gpu) => {
                let (free, total) = gpu.free_and_total_bytes()?;
                // The driver needs some for the graphs, whatever the flag says.
                let kept_free = total as f64 * (1.0 - self.gpu_memory_utilization.unwrap_or(0.9).min(0.99));
                (free as u64).saturating_sub(kept_free as u64)
            }
            None => memory::host_bytes().map_or(4 << 30, |bytes| bytes.saturating_sub(weight_bytes) / 2),
        };
        let bytes = self.kv_cache_bytes.unwrap_or(spare_bytes);
        ensure!(
            bytes >= 2 * block_bytes,
            "the KV cache gets {}, and needs at least {}. Raise --kv-cache-size or --gpu-memory-utilization, or free some memory",
            ByteSize(bytes).display().si(),
            ByteSize(2 * block_bytes).display().si()
        );
        let sequence_blocks = limits.context_tokens.div_ceil(BLOCK_TOKENS) + 1;
        let usable = limits.candidates.max(if limits.caches_prompts { CACHED_CONTEXTS } else { 0 }) * sequence_blocks;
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
