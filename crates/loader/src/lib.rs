//! Reads Hugging Face checkpoints, from the hub or a folder.

mod config;
mod error;
mod hub;
mod pieces;
mod source;
mod tokenizer;
mod weights;

pub use error::Error;
pub use source::Source;
pub use tokenizer::Tokenizer;
pub use weights::{Part, Tensor, Weights};

type Result<T> = std::result::Result<T, Error>;

/// A checkpoint that is on local disk, and known to be one that mkml can run.
pub struct Checkpoint {
    pub shape: mkml_flywheel::Shape,
    pub tokenizer: Tokenizer,
    pub weights: Weights,
    /// The config and tokenizer files, which a flywheel folder carries along.
    pub companions: Vec<(&'static str, Vec<u8>)>,
}

const COMPANIONS: [&str; 6] = [
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
];

impl Checkpoint {
    /// Fetches the small files first, so that an unsupported model is refused before its weights are downloaded.
    pub fn open(source: &Source) -> Result<Self> {
        let mut shape = source.shape()?;
        let mut companions = Vec::new();
        for name in COMPANIONS {
            if let Some(path) = source.fetch(name)? {
                companions.push((name, error::read(&path)?));
            }
        }
        let tokenizer = Tokenizer::open(&source.require("tokenizer.json")?.with_file_name(""))?;
        let weights = Weights::open(source, &mut shape)?;
        Ok(Self { shape, tokenizer, weights, companions })
    }
}
