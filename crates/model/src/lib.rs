//! The decoder, written once over the [`Device`] trait, and the scalar device that defines what is right.

mod adapter;
mod attention;
mod decoder;
mod device;
mod draw;
pub mod encode;
mod host_kv;
mod layers;
pub mod random;
mod scalar;
pub mod selftest;
mod step;
pub mod typical;

pub use adapter::{Adapter, AdapterSlots, Factors, HostSlots, Pairs, Update};
pub use attention::AttentionParams;
pub use decoder::{Decoder, Runner, StepQueue};
pub use device::{Buffer, Capacity, Device, Sink, kv_block_bytes};
pub use draw::{Draw, Edit, MAX_TOP_LOGPROBS, Sample, TokenLogprob};
pub use host_kv::{BlockCopy, HostKv};
pub use layers::{Layers, configure_layer};
pub use scalar::Scalar;
pub use step::{AdapterRun, BLOCK_TOKENS, BlockId, Group, Row, Span, Step, TokenId};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Format(#[from] mkml_flywheel::Error),
    #[error("{0}")]
    Device(String),
    #[error("{0}")]
    OutOfMemory(String),
}

pub type Result<T> = std::result::Result<T, Error>;
