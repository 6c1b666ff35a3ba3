//! A checkpoint, opened whole.

use crate::error::Result;
use crate::source::Source;
use crate::tensors::Tensors;
use crate::tokenizer::Tokenizer;
use crate::tokenizer::files::TokenizerFiles;
use crate::weights::DecoderTensors;

/// A checkpoint that is on local disk, and known to be one that mkml can run.
pub struct Checkpoint {
    pub tokenizer: Tokenizer,
    pub weights: DecoderTensors,
    pub tokenizer_files: TokenizerFiles,
}

impl Checkpoint {
    /// Fetches the small files first, so that an unsupported model is refused before its weights are downloaded.
    pub fn open(source: &Source) -> Result<Self> {
        let declared = source.architecture()?;
        let tokenizer_files = TokenizerFiles::of(source)?;
        let tokenizer = Tokenizer::new(&tokenizer_files)?;
        let weights = DecoderTensors::new(Tensors::open(source)?, &declared, None)?;
        Ok(Self { tokenizer, weights, tokenizer_files })
    }

    pub fn architecture(&self) -> &mkml_flywheel::Architecture {
        self.weights.architecture()
    }

    pub fn shape(&self) -> &mkml_flywheel::Shape {
        self.architecture().shape()
    }
}
