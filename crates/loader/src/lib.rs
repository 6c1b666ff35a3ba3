//! Reads Hugging Face checkpoints, from the hub or a folder.

mod adapter;
mod added_tokens;
mod companions;
mod encoder;
mod error;
mod families;
mod fine_tune;
mod hub;
mod llama_tokenizer;
mod marked;
mod names;
mod pieces;
mod same_tokenizer;
mod settling;
mod source;
mod split_pattern;
mod tekken;
mod tekken_template;
mod tensors;
mod text;
mod tokenizer;
mod vocab_files;
mod weights;
mod windows;

pub use companions::Companions;
pub use encoder::{Pair, TextEncoder};
pub use error::Error;
pub use families::model_types;
pub use fine_tune::{FineTune, NamedBase};
pub use marked::Marked;
pub use source::{Source, SourceOptions};
pub use split_pattern::Pattern;
pub use tensors::{Tensor, Tensors};
pub use text::{decode_text, open_text, read_lines, read_text, spreadsheet_text};
pub use tokenizer::Tokenizer;
pub use weights::{LinearTensors, Part, QkNormTensors, Weights};

type Result<T> = std::result::Result<T, Error>;

/// A checkpoint that is on local disk, and known to be one that mkml can run.
pub struct Checkpoint {
    pub tokenizer: Tokenizer,
    pub weights: Weights,
    pub companions: Companions,
}

impl Checkpoint {
    /// Fetches the small files first, so that an unsupported model is refused before its weights are downloaded.
    pub fn open(source: &Source) -> Result<Self> {
        let declared = source.architecture()?;
        let companions = Companions::of(source)?;
        let tokenizer = Tokenizer::new(&companions)?;
        let weights = Weights::new(Tensors::open(source)?, &declared, None)?;
        Ok(Self { tokenizer, weights, companions })
    }

    pub fn architecture(&self) -> &mkml_flywheel::Architecture {
        self.weights.architecture()
    }

    pub fn shape(&self) -> &mkml_flywheel::Shape {
        self.architecture().shape()
    }
}
