//! Why the engine does not take a request.

#[derive(Debug, PartialEq, thiserror::Error)]
pub enum Rejection {
    #[error("{field} {problem}")]
    Invalid { field: String, problem: String },
    #[error("{field} {problem}")]
    PastContext { field: String, problem: String, context_tokens: usize },
    #[error("the queue is at its limit, the server's --max-queued-requests")]
    Busy,
    #[error("the engine has stopped")]
    Stopped,
}

pub(crate) fn require(holds: bool, field: &'static str, problem: impl FnOnce() -> String) -> Result<(), Rejection> {
    if holds { Ok(()) } else { Err(Rejection::Invalid { field: field.into(), problem: problem() }) }
}
