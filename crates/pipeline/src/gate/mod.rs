//! The `eval` stage.
//!
//! It comes before the deployment, on the device that quantizes. Where that would need a spare GPU or hold up a fine-tune
//! that could be live in a second, and no divergence is asked for, it comes once the model is ready.

mod admission;
mod evaluation;
mod request;
mod served;
mod thresholds;

pub(crate) use self::admission::admit_if_sound;
pub(crate) use self::evaluation::EvalStage;
pub use self::evaluation::{Gate, offer_quality};
pub use self::request::{EvalRequest, eval_request};
pub use self::thresholds::Thresholds;
