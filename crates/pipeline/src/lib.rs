//! Takes a submission from its repo to a checked service, and keeps its record.

mod battles;
mod cluster;
mod conversations;
mod fine_tunes;
mod gate;
mod leaderboard;
mod lease;
mod lifecycle;
mod local;
mod pipeline;
mod record;
mod registry;
mod rollback;
mod safety;
mod service;
mod sources;
mod stage;
mod target;
mod versions;
mod weights;

pub use battles::BattleLogs;
pub use cluster::{ClusterOptions, Manifests};
pub use conversations::Conversations;
pub use fine_tunes::{LoraOptions, Plan};
pub use gate::{EvalRequest, Gate, Thresholds};
pub use leaderboard::{Leaderboard, Rule};
pub use pipeline::{Checks, Pipeline};
pub use record::Record;
use record::{Stage, Status};
pub use registry::Registry;
pub use safety::{Safety, Scoring};
pub use service::Service;
use target::PodOptions;
pub use target::{Kind, Target};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Store(#[from] mkml_store::Error),
    #[error(transparent)]
    Flywheel(#[from] mkml_flywheel::Error),
    #[error(transparent)]
    Submission(#[from] mkml_chat::Error),
    #[error(transparent)]
    Load(#[from] mkml_loader::Error),
    #[error(transparent)]
    Profiler(#[from] mkml_profiler::Error),
    #[error(transparent)]
    Classifier(#[from] mkml_scorer::Error),
    #[error("{0}")]
    Other(String),
}

type Result<T> = std::result::Result<T, Error>;

fn fail<T>(message: impl Into<String>) -> Result<T> {
    Err(Error::Other(message.into()))
}

/// For `map_err`: says what was being done.
fn cannot<E: std::fmt::Display>(action: impl std::fmt::Display) -> impl FnOnce(E) -> Error {
    move |cause| Error::Other(format!("cannot {action}: {cause}"))
}

/// Hexadecimal. Ids are made of it, so it never changes.
fn digest(text: &str, digits: usize) -> String {
    use sha2::Digest;
    sha2::Sha256::digest(text).iter().map(|byte| format!("{byte:02x}")).collect::<String>()[..digits].into()
}
