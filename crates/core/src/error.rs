//! Why a request gets no replies.

use mkml_engine::{Failure, Rejection};

#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    #[error(transparent)]
    Rejected(#[from] Rejection),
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

impl Error {
    /// Puts the engine's complaint in a submission's words.
    pub(crate) fn in_a_submission(mut self) -> Self {
        if let Self::Failed(Failure::Grammar { field, problem }) = self {
            self = Rejection::Invalid { field: field.into(), problem: format!("cannot be enforced: {problem}") }.into();
        }
        if let Self::Rejected(Rejection::Invalid { field, .. } | Rejection::PastContext { field, .. }) = &mut self {
            *field = match field.as_str() {
                "prompt" => "the formatted prompt".into(),
                "max_tokens" => "generation_params.max_output_tokens".into(),
                "stop" => "generation_params.stopping_words".into(),
                same => format!("generation_params.{same}"),
            };
        }
        self
    }
}

pub(crate) type Result<T> = std::result::Result<T, Error>;
