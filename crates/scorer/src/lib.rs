//! Hugging Face sequence classifiers: reward models that score replies to a context, and judges of their safety.
//!
//! Decoders, GPT-2 among them, run on a [`Device`](mkml_model::Device) at s0. BERT and its kin run on the CPU.

mod bert;
mod causal;
mod classifier;
mod context;
mod decoder;
mod error;
mod gpt2;
mod judge;
mod reward_model;
mod scorer;
mod utilization;

pub use self::bert::CpuKernels;
pub use self::causal::Blueprint;
pub use self::context::Context;
pub use self::error::Error;
use self::error::Result;
pub use self::judge::{Judge, Policy};
pub use self::reward_model::RewardModel;
pub use self::scorer::Scorer;
