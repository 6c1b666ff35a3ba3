//! Why a command fails.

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
    /// A record is damaged, or is a later release's.
    #[error("{0}")]
    Unreadable(String),
    #[error("the weights of {0} are unfinished, or being deleted")]
    WeightsGone(String),
    #[error("{0}")]
    Other(String),
}

pub(crate) type Result<T> = std::result::Result<T, Error>;

pub(crate) fn fail<T>(message: impl Into<String>) -> Result<T> {
    Err(Error::Other(message.into()))
}

/// For `map_err`: says what was being done.
pub(crate) fn cannot<E: std::fmt::Display>(action: impl std::fmt::Display) -> impl FnOnce(E) -> Error {
    move |cause| Error::Other(format!("cannot {action}: {cause}"))
}
