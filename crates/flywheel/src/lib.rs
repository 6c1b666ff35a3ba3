//! The flywheel weight format. `docs/format.md` is its specification.

mod error;
pub mod layout;
mod manifest;
mod matrix;
mod reader;
mod shape;
mod staging;
#[cfg(test)]
mod tests;
mod writer;

pub use error::Error;
pub use manifest::{Manifest, Origin, Profile};
pub use matrix::{Matrix, MatrixId, Role};
pub use reader::Flywheel;
pub use shape::{Family, Rope, RopeScaling, Shape};
pub use staging::Staging;
pub use writer::Writer;

type Result<T> = std::result::Result<T, Error>;
