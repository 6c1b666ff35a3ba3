//! Measures what quantization cost: a model's predictions against those of its checkpoint.
//!
//! The method is llama-perplexity's: of each sequence, the second half is scored.

mod comparison;
mod predictor;
mod quality;
mod reference;
mod s0_reference;
mod sequence;

use mkml_model::Capacity;

pub use self::comparison::{compare, perplexity};
pub use self::predictor::{Predictor, Prefill};
pub use self::quality::{Figures, Precision, Quality, Sample};
#[doc(hidden)]
pub use self::reference::Reference;
pub use self::s0_reference::S0Reference;
pub use self::sequence::Sequence;

const WINDOW: usize = 512;

/// What the model's device must be built for.
pub const CAPACITY: Capacity = Capacity { rows: WINDOW, outputs: WINDOW / 2, context: WINDOW };

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Load(#[from] mkml_loader::Error),
    #[error(transparent)]
    Device(#[from] mkml_model::Error),
    #[error("the reference failed: {0}")]
    Reference(#[from] candle_core::Error),
    #[error("the reference failed: {0}")]
    S0Reference(#[from] mkml_quantizer::Error),
    #[error("the text has {tokens} tokens, and {windows} windows of {WINDOW} need more. Lower --windows")]
    ShortText { tokens: usize, windows: usize },
}
