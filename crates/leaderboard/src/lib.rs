//! Ratings from pairwise preferences.

mod battles;
mod error;
mod fit;
mod information;
mod preferences;
mod rating;
mod reading;

pub use battles::{Agreement, Battles, Totals};
pub use error::Error;
pub use preferences::{Pair, Preferences};
pub use rating::{Rating, Standing, Unrated};
pub use reading::Reader;
