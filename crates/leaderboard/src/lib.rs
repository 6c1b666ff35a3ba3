//! Ratings from pairwise preferences.

mod battles;
mod fit;
mod information;
mod rating;
mod reading;

pub use battles::Battles;
pub use rating::{Rating, Standing, Unrated};
pub use reading::Reader;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("line {line}: {problem}")]
    Line { line: u64, problem: String },
    #[error("it has no winner and loser columns, and is not JSON Lines with those keys")]
    NoHeader,
    #[error("the anchor {0} is in no battle")]
    UnknownAnchor(String),
    #[error("{0} models are linked by battles, and at most {most} can be rated at once", most = rating::MOST_MODELS)]
    TooManyModels(usize),
}
