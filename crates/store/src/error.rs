//! What can go wrong.

use std::io;
use std::path::{Path, PathBuf};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot read the names in {place}: {problem}")]
    Names { place: String, problem: String },
    #[error(transparent)]
    Flywheel(#[from] mkml_flywheel::Error),
    #[error("cannot use {path}: {cause}")]
    Io { path: PathBuf, cause: io::Error },
    #[error("cannot use {url}: {cause}. Check the bucket's name, AWS_REGION, AWS_ENDPOINT_URL and the credentials")]
    S3 { url: String, cause: Box<object_store::Error> },
    #[error("{0}")]
    Refused(String),
}

impl Error {
    pub fn is_disk_full(&self) -> bool {
        let is_full = |kind| matches!(kind, io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded);
        matches!(self, Self::Io { cause, .. } if is_full(cause.kind()))
    }
}

pub(crate) type Result<T> = std::result::Result<T, Error>;

pub(crate) fn at(path: &Path) -> impl Fn(io::Error) -> Error {
    move |cause| Error::Io { path: path.into(), cause }
}
