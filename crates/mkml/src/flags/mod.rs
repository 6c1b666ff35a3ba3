//! The flags that several commands share, and the library's options that they become.

mod access;
mod backend;
mod battles;
mod draft;
mod limits;
mod lora;
mod model;
mod plan;
mod safety;
mod service;

pub use access::{AccessArgs, vllm_key};
pub use backend::BackendArgs;
pub use battles::BattleArgs;
pub use draft::DraftArgs;
pub use limits::LimitArgs;
pub use model::{MODEL_HELP, ModelArgs, SourceArgs};
pub use plan::PlanArgs;
pub use safety::SafetyArgs;
pub use service::ServiceArgs;
