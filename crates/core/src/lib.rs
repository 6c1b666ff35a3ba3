//! mkml as a library: load a model, then encode, generate and rank. `examples/chat.rs` answers a conversation.
//!
//! ```no_run
//! use mkml_core::{Model, Options};
//!
//! #[tokio::main]
//! async fn main() -> anyhow::Result<()> {
//!     let model = Model::load("HuggingFaceTB/SmolLM2-360M-Instruct")?;
//!     let options = Options { candidates: 8, max_tokens: 40, ..Options::default() };
//!     let ranking = model.best_of("The old lighthouse keeper said", options).await?;
//!     println!("{}", ranking.candidates[0].reply.text);
//!     Ok(())
//! }
//! ```

mod adapter;
mod adapter_job;
mod backend;
mod chat;
mod error;
mod evaluation;
mod fine_tune;
pub mod folders;
mod limits;
mod lineage;
mod loading;
mod matrices;
mod memory;
mod model;
mod options;
mod progress;
mod prompt_config;
mod quantization;
mod ranking;
mod reward;
mod runtime;
mod selftest;
mod sources;
mod truncation;

pub use adapter::stored_adapter;
pub use adapter_job::{AdapterJob, MadeAdapter};
pub use backend::{Backend, BackendOptions, DeviceChoice};
pub use chat::{ChatModel, ChatTurn, PreparedTurn, check_params};
pub use error::Error;
pub use evaluation::{Corpus, Evaluation};
pub use limits::LimitOptions;
pub use loading::{OpenOptions, StartOptions, Weights, architecture_of};
pub use mkml_chat::{Conversation, Submission};
pub use mkml_scorer::Context as RewardContext;
pub use model::Model;
pub use options::Options;
#[doc(hidden)]
pub use progress::progress;
pub use quantization::Quantization;
pub use ranking::{Answer, Ranked, Ranking};
pub use selftest::SelfTest;
pub use sources::open_source;
