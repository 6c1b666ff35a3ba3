//! What can go wrong.

use mkml_flywheel::MatrixId;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Load(#[from] mkml_loader::Error),
    #[error(transparent)]
    Format(#[from] mkml_flywheel::Error),
    #[error(transparent)]
    Device(#[from] mkml_model::Error),
    #[error("tensor {tensor} has a value in row {row} that is not finite. Check the training run that saved it")]
    NotFinite { tensor: String, row: usize },
    #[error(
        "tensor {tensor} has {magnitude:e} in row {row}, too large to square. Check the training run that saved it"
    )]
    Huge { tensor: String, row: usize, magnitude: f32 },
    #[error("the weights of {0} are not finite, or too large to square. Check the training run that saved them")]
    UnfitWeights(MatrixId),
    #[error("the activations that reach {0} overflow f32. Check the training run that saved this checkpoint")]
    Overflow(MatrixId),
    #[error("the calibration text is {tokens} tokens long, and needs at least {least}")]
    ShortCalibration { tokens: usize, least: usize },
    #[error(
        "its change to {tensor} has a rank above {max_rank}. That rank leaves {left_percent:.3}% of the weights' norm, \
         which their rounding to {precision} does not explain. Quantize it whole, or raise --max-lora-rank if it is a \
         LoRA of a higher rank"
    )]
    HighRank { tensor: String, max_rank: usize, left_percent: f64, precision: String },
    #[error(
        "its change to {tensor} shows no low rank. At {percent:.4}% of the weights' norm, it is a slight full \
         fine-tune, or a LoRA that rounding to {precision} has all but erased. Quantize it whole, or give its PEFT adapter"
    )]
    FaintChange { tensor: String, percent: f64, precision: String },
    #[error(
        "its {tensor} is not the base's: {how}. An adapter holds only low-rank changes to the seven projections. \
         Quantize it whole"
    )]
    Changed { tensor: String, how: String },
}

pub(crate) type Result<T> = std::result::Result<T, Error>;
