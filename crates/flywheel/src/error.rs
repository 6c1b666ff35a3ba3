use std::io;
use std::path::{Path, PathBuf};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot {action} {path}: {cause}")]
    Io { action: &'static str, path: PathBuf, cause: io::Error },
    #[error("{path} is damaged: {problem}. Copy the folder again, or rerun `mkml quantize` with --force")]
    Damaged { path: PathBuf, problem: String },
    #[error("{path} uses {feature}, which this build cannot read. Upgrade mkml")]
    TooNew { path: PathBuf, feature: String },
    #[error("refusing to write to {path}: {reason}")]
    Occupied { path: PathBuf, reason: String },
}

impl Error {
    pub(crate) fn io(action: &'static str, path: &Path) -> impl FnOnce(io::Error) -> Self {
        move |cause| Self::Io { action, path: path.into(), cause }
    }

    pub(crate) fn damaged(path: &Path, problem: impl ToString) -> Self {
        Self::Damaged { path: path.into(), problem: problem.to_string() }
    }
}
