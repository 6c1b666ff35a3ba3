//! Turns conversations into prompts: by a submission's formatter, or by a model's own chat template.

mod assembly;
mod conversation;
mod counts;
mod formatter;
mod generation_params;
mod jinja;
mod lenient;
mod messages;
mod python;
mod submission;
mod variables;

pub use assembly::{Assembly, Prompt};
pub use conversation::{Conversation, Message, Speaker};
pub use counts::TokenCounts;
pub use formatter::Formatter;
pub use generation_params::GenerationParams;
pub use jinja::{ChatTemplate, Ending};
pub use lenient::{Invalid, near_miss, overridden, parse, tidy};
pub use messages::{ChatMessage, Part};
pub use submission::Submission;
pub use variables::Variables;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Load(#[from] mkml_loader::Error),
    #[error(transparent)]
    Invalid(#[from] Invalid),
    #[error("{path}: {problem}")]
    Submission { path: std::path::PathBuf, problem: String },
}

type Result<T> = std::result::Result<T, Error>;

const MAX_MESSAGES: usize = 10_000;

fn check_messages(field: &str, count: usize) -> Result<()> {
    if count > MAX_MESSAGES {
        return Err(Invalid::new(field, format!("has {count} messages, and the limit is {MAX_MESSAGES}")).into());
    }
    Ok(())
}
