//! What can go wrong with a download, and what the user can do about it.

use std::error::Error;
use std::io;
use std::path::Path;
use std::time::Duration;

use reqwest::{StatusCode, Url};

use super::settings::Timeout;

#[derive(Debug, thiserror::Error)]
pub(super) enum Failure {
    /// The hub does not tell a private repo from one that does not exist.
    #[error("the hub answers {0}")]
    Withheld(String),
    #[error("the repo has no such revision")]
    NoRevision,
    #[error("the hub is limiting requests")]
    RateLimited { reset: Option<Duration> },
    #[error("the hub answers {answer}")]
    Status { status: StatusCode, answer: String },
    #[error("nothing came for {:.0?} ({})", .0.duration, .0.variable)]
    Stalled(Timeout),
    #[error("{0}")]
    Network(String),
    /// An answer that the hub would not give.
    #[error("{0}")]
    Malformed(&'static str),
    #[error("{0}")]
    Corrupt(String),
    #[error("{0}")]
    Cache(#[from] io::Error),
}

impl Failure {
    /// Whether an answer says only that the revision has no such file. `code` is its `X-Error-Code`.
    pub fn means_absent(status: StatusCode, code: Option<&str>) -> bool {
        status == StatusCode::NOT_FOUND && code.is_none_or(|code| code == "EntryNotFound")
    }

    /// From an answer's status, `X-Error-Code` and `X-Error-Message`.
    pub fn of_refusal(status: StatusCode, code: Option<&str>, message: Option<&str>, is_from_hub: bool) -> Self {
        let answer = match message {
            Some(message) => format!("{status}: {}", message.trim_end_matches('.')),
            None => status.to_string(),
        };
        match (status, code) {
            (_, Some("RevisionNotFound")) => Self::NoRevision,
            (_, Some("RepoNotFound" | "GatedRepo")) => Self::Withheld(answer),
            // A token would not help with a refusal by the CDN.
            (StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN, _) if is_from_hub => Self::Withheld(answer),
            _ => Self::Status { status, answer },
        }
    }

    /// Whether the hub may answer later: it is down, out of reach or limiting requests.
    pub fn is_passing(&self) -> bool {
        self.is_outage() || matches!(self, Self::RateLimited { .. })
    }

    /// Whether the hub is down or out of reach.
    pub fn is_outage(&self) -> bool {
        match self {
            Self::Stalled(_) | Self::Network(_) => true,
            Self::Status { status, .. } => status.is_server_error() || *status == StatusCode::REQUEST_TIMEOUT,
            _ => false,
        }
    }

    pub fn explain(&self, file: &str, revision: &str, cache: &Path) -> String {
        let cannot = format!("cannot download {file}");
        match self {
            Self::Withheld(answer) => format!(
                "there is no such folder, and the hub has no such repo or withholds it ({answer}). \
                 For a private or gated repo, accept its terms and set HF_TOKEN"
            ),
            Self::NoRevision => format!("the repo has no revision {revision}"),
            Self::RateLimited { .. } => format!("{cannot}: {self}. Wait, or set HF_TOKEN for a higher limit"),
            Self::Cache(cause) if matches!(cause.kind(), io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded) => {
                format!("{cannot}: the disk is full. Free some space, or move HF_HOME")
            }
            Self::Cache(cause) => {
                format!("{cannot} into {}: {cause}. Check that folder, or move HF_HOME", cache.display())
            }
            _ => format!("{cannot}: {self}. Check the network and HF_ENDPOINT, then run again"),
        }
    }
}

pub(super) fn network_failure(error: reqwest::Error, timeout: Timeout) -> Failure {
    if error.is_timeout() {
        return Failure::Stalled(timeout);
    }
    // The rest of a CDN's address is a credential.
    let host = error.url().and_then(Url::host_str).map(|host| format!("{host}: ")).unwrap_or_default();
    Failure::Network(host + &root_cause(&error.without_url()))
}

pub(super) fn root_cause(mut error: &dyn Error) -> String {
    while let Some(cause) = error.source() {
        error = cause;
    }
    error.to_string()
}
