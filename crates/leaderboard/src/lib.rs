//! Ratings from pairwise preferences.

mod battles;
mod error;
mod fit;
mod information;
mod rating;
mod reading;

pub use battles::Battles;
pub use error::Error;
pub use rating::{Rating, Standing, Unrated};
pub use reading::Reader;
