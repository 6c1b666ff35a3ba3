//! Measures what quantization cost: a model's predictions against those of its checkpoint.
//!
//! The method is llama-perplexity's: of each sequence, the second half is scored.

mod comparison;
mod error;
mod predictor;
mod quality;
mod reference;
mod s0_reference;
mod sequence;

pub use self::comparison::{compare, perplexity};
pub use self::error::Error;
pub use self::predictor::{Predictor, Prefill};
pub use self::quality::{Figures, Precision, Quality, Sample};
pub use self::s0_reference::S0Reference;
pub use self::sequence::{CAPACITY, Sequence};

#[doc(hidden)]
pub use self::reference::Reference;
