//! Why a request gets no replies.

use mkml_engine::{Failure, Rejection};

#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    #[error(transparent)]
    Rejected(#[from] Rejection),
    #[error("{rejection}")]
    PastContext { rejection: Rejection, context_tokens: usize },
    #[error("the reward model's backlog is at its limit, the server's --max-queued-requests")]
    RewardBacklog,
    #[error(transparent)]
    Template(#[from] mkml_chat::Error),
    #[error(transparent)]
    Tokenizer(#[from] mkml_loader::Error),
    #[error(transparent)]
    Failed(#[from] Failure),
    #[error(transparent)]
    Reward(#[from] mkml_scorer::Error),
    #[error("the device has hung: a step is past --step-timeout")]
    Hung,
    #[error("the engine has stopped")]
    Stopped,
}

pub(crate) type Result<T> = std::result::Result<T, Error>;
