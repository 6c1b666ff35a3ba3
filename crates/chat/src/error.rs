//! What can go wrong.

use crate::lenient::Invalid;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Load(#[from] mkml_loader::Error),
    #[error(transparent)]
    Invalid(#[from] Invalid),
    #[error("{path}: {problem}")]
    Submission { path: std::path::PathBuf, problem: String },
}

pub(crate) type Result<T> = std::result::Result<T, Error>;
