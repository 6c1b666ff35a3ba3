//! Turns conversations into prompts: by a submission's formatter, or by a model's own chat template.

mod assembly;
mod conversation;
mod counts;
mod error;
mod formatter;
mod generation_params;
mod jinja;
mod lenient;
mod messages;
mod python;
mod submission;
mod variables;

pub use assembly::{Assembly, Prompt};
pub use conversation::{Conversation, Message, Note, Speaker};
pub use counts::TokenCounts;
pub use error::Error;
use error::Result;
pub use formatter::Formatter;
pub use generation_params::GenerationParams;
pub use jinja::{ChatTemplate, Ending};
pub use lenient::{Invalid, near_miss, overridden, parse, tidy, twin_of};
pub use messages::{ChatMessage, Part};
pub use submission::Submission;
pub use variables::Variables;
