use std::io;
use std::path::{Path, PathBuf};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot {action} {path}: {cause}{}", remedy(cause))]
    Io { action: &'static str, path: PathBuf, cause: io::Error },
    #[error("{path} is damaged: {problem}. Copy the folder again, or rerun `mkml quantize` with --force")]
    Damaged { path: PathBuf, problem: String },
    #[error("{path} uses {feature}, which this build cannot read. Upgrade mkml")]
    TooNew { path: PathBuf, feature: String },
    #[error(
        "{path} needs {needed_bytes} bytes, and its disk has {free_bytes} free. Free some space, or choose another --out"
    )]
    NoSpace { path: PathBuf, needed_bytes: u64, free_bytes: u64 },
    #[error("refusing to write to {path}: {reason}")]
    Occupied { path: PathBuf, reason: String },
    #[error(
        "{name} is in flywheel format 1, which lacks the norms' weights that fine-tunes need. Quantize it again, with \
         --force or under another --id"
    )]
    NoNorms { name: String },
    #[error("{path} is an adapter, which runs only on its base: mkml serve BASE --lora-modules NAME={path}")]
    AdapterAlone { path: PathBuf },
}

fn remedy(cause: &io::Error) -> &'static str {
    match cause.kind() {
        io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded => ". Free some space, or choose another --out",
        io::ErrorKind::FileTooLarge => ". Lower --max-shard-size, or choose another --out",
        _ => "",
    }
}

impl Error {
    pub(crate) fn io(action: &'static str, path: &Path) -> impl FnOnce(io::Error) -> Self {
        move |cause| Self::Io { action, path: path.into(), cause }
    }

    pub(crate) fn damaged(path: &Path, problem: impl ToString) -> Self {
        Self::Damaged { path: path.into(), problem: problem.to_string() }
    }
}
