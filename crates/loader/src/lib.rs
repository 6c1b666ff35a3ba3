//! Reads Hugging Face checkpoints, from the hub or a folder.

mod checkpoint;
mod error;
mod families;
mod hub;
mod names;
mod peft;
mod source;
mod tensors;
mod text;
mod tokenizer;
mod weights;

pub use checkpoint::Checkpoint;
pub use error::Error;
use error::Result;
pub use families::model_types;
pub use peft::fine_tune::{FineTuneSource, NamedBase};
pub use source::{Source, SourceOptions};
pub use tensors::{Tensor, Tensors};
pub use text::{canonical_json, decode_text, open_text, read_lines, read_text, spreadsheet_text};
pub use tokenizer::Tokenizer;
pub use tokenizer::encoder::{Pair, TextEncoder};
pub use tokenizer::files::TokenizerFiles;
pub use tokenizer::prompt_text::PromptText;
pub use tokenizer::split_pattern::Pattern;
pub use weights::{DecoderTensors, LinearTensors, Part, QkNormTensors};
