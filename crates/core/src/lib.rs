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
mod adapter_base;
mod backend;
pub mod cache;
mod chat;
mod drafter;
mod error;
mod fine_tune;
pub mod folders;
mod jobs;
mod limits;
mod loading;
mod matrices;
mod memory;
mod model;
mod options;
mod progress;
mod prompt_config;
mod ranking;
mod reward;
mod runtime;
mod safety;
mod sentences;
mod sources;
mod start_up;
mod truncation;

pub use mkml_chat::{Conversation, Submission};
pub use mkml_scorer::Context as RewardContext;

pub use adapter::stored_adapter;
pub use backend::{Backend, BackendOptions, DeviceChoice};
pub use chat::{ChatModel, ChatTurn, PreparedTurn, check_params};
pub use drafter::DraftOptions;
pub use error::Error;
pub use jobs::adapter::{AdapterJob, MadeAdapter};
pub use jobs::evaluation::{Corpus, Evaluation};
pub use jobs::quantization::Quantization;
pub use jobs::selftest::SelfTest;
pub use limits::LimitOptions;
pub use loading::{OpenOptions, QuantizedModel, StartOptions, architecture_of, download};
pub use model::Model;
pub use options::Options;
pub use ranking::{Answer, CutReplies, Ranked, Ranking};
pub use runtime::RUNTIME;
pub use safety::SafetyOptions;
pub use sources::open_source;

#[doc(hidden)]
pub use progress::progress;
