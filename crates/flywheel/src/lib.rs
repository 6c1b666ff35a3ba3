//! The description of a model, and the flywheel weight format. `docs/format.md` is its specification.

mod adapter;
mod adapter_manifest;
mod architecture;
mod base;
mod error;
pub mod layout;
mod lora;
mod manifest;
mod matrix;
mod reader;
mod role;
mod rotary;
pub mod second_pass;
mod shape;
mod staging;
mod stored;
mod writer;

pub use adapter::AdapterFolder;
pub use adapter_manifest::AdapterManifest;
pub use architecture::{Architecture, Layer, Operation, QueryScale};
pub use base::{Base, BaseId};
pub use error::Error;
pub use lora::{Lora, LowRank, Projection};
pub use manifest::{Manifest, Origin, Profile};
pub use matrix::{Matrix, MatrixId, QkNorm, SecondPass};
pub use reader::Flywheel;
pub use role::Role;
pub use rotary::Rotary;
pub use shape::{Activation, Shape};
pub use staging::Staging;
pub use stored::StoredArchitecture;
pub use writer::Writer;

#[cfg(test)]
mod tests;

type Result<T> = std::result::Result<T, Error>;
