//! A stand-in `libcuda.so.1` that interprets PTX, and fails wherever a real card would only probably work.
//!
//! `docs/simulator.md` is its manual.

mod api;
mod counters;
mod driver;
mod error;
mod injection;
mod memory;
mod ptx;
mod queue;
mod run;
mod settings;
mod swizzle;
mod tensor_map;

pub use driver::{Driver, Handle};
pub use error::{Code, Error};
pub use run::Geometry;
pub use settings::{Failure, Profile, Settings};
pub use swizzle::Swizzle;
pub use tensor_map::TensorMap;

type Result<T> = std::result::Result<T, Error>;
