//! The decoder, written once over the [`Device`] trait, and the scalar device that defines what is right.

mod adapter;
mod attention;
mod cache;
mod costs;
mod decoder;
mod device;
pub mod encode;
mod error;
mod host_kv;
mod layers;
mod noise;
pub mod random;
mod sampling;
mod scalar;
pub mod selftest;
mod span;
mod step;
pub mod typical;

pub use adapter::{Adapter, AdapterSlots, Factors, HostSlots, Pairs, Update};
pub use attention::AttentionParams;
pub use cache::Cache;
pub use costs::StepCosts;
pub use decoder::{Decoder, ModelRunner, StepQueue};
pub use device::{Buffer, Capacity, Device, Epilogue, kv_block_bytes};
pub use error::{Error, Result};
pub use host_kv::{BlockCopy, HostKv};
pub use layers::{Layers, configure_layer};
pub use noise::Noise;
pub use sampling::{LogitBias, MAX_TOP_LOGPROBS, Penalties, Sample, SampleParams, TokenLogprob};
pub use scalar::Scalar;
pub use span::{Span, TokenId};
pub use step::{AdapterRun, BLOCK_TOKENS, BlockId, Group, Row, Step};
