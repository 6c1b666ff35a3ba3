//! The flywheel weight format. `docs/format.md` is its specification.

mod adapter;
mod architecture;
mod base;
mod error;
pub mod layout;
mod linear;
mod lora;
mod manifest;
mod matrix;
mod reader;
mod role;
mod rotary;
pub mod second_pass;
mod shape;
mod staging;
#[cfg(test)]
mod tests;
mod writer;

pub use adapter::{AdapterFolder, AdapterManifest};
pub use architecture::{Activation, Architecture, Layer, Operation, QueryScale};
pub use base::{Base, BaseId};
pub use error::Error;
pub use linear::{Linear, QkNorm};
pub use lora::{Lora, LowRank, Projection};
pub use manifest::{Manifest, Origin, Profile};
pub use matrix::{Matrix, MatrixId};
pub use reader::Flywheel;
pub use role::Role;
pub use rotary::{Rope, RopeScaling, Rotary};
pub use shape::{Family, Shape};
pub use staging::Staging;
pub use writer::Writer;

type Result<T> = std::result::Result<T, Error>;
