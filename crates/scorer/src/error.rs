//! What can go wrong.

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Load(#[from] mkml_loader::Error),
    #[error(transparent)]
    Template(#[from] mkml_chat::Error),
    #[error(transparent)]
    Quantize(#[from] mkml_quantizer::Error),
    #[error(transparent)]
    Device(#[from] mkml_model::Error),
    #[error(transparent)]
    Candle(#[from] candle_core::Error),
    #[error("{0}")]
    Unsupported(String),
    #[error("the classifier's scores are not finite")]
    NotFinite,
    #[error("the reward model or the safety model has stopped")]
    Stopped,
}

pub(crate) type Result<T> = std::result::Result<T, Error>;
