//! Turns a checkpoint into flywheel matrices. `docs/quantization.md` explains the method.

mod calibration;
mod calibrator;
mod error;
mod extraction;
mod host;
mod job;
mod layout;
mod recipe;
mod rows;
mod second_pass;
mod sizes;
mod transform;

pub use self::calibration::{CAPACITY, TEXT, Windows};
pub use self::calibrator::Calibrator;
pub use self::error::Error;
use self::error::Result;
pub use self::extraction::Extraction;
pub use self::host::HostQuantizer;
pub use self::job::Job;
pub use self::layout::four_bit_rows;
pub use self::recipe::{adapter_recipe, format_1_recipe, recipe};
pub use self::rows::Rows;
pub use self::second_pass::{encode as encode_second_pass, expects_second_pass};
pub use self::sizes::{expected_bytes, most_bytes};
