//! What can go wrong.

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
    #[error("the text has {tokens} tokens, and {windows} windows of {window_tokens} need more. Lower --windows")]
    ShortText { tokens: usize, windows: usize, window_tokens: usize },
}
