//! What can go wrong.

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("line {line}: {problem}")]
    Line { line: u64, problem: String },
    #[error("it has no winner and loser columns, and is not JSON Lines with those keys")]
    NoHeader,
    #[error("the anchor {0} is in no battle")]
    UnknownAnchor(String),
    #[error("{linked} models are linked by battles, and at most {most} can be rated at once")]
    TooManyModels { linked: usize, most: usize },
}
