//! What a back end provides to quantize a matrix. `docs/quantization.md` explains the method.

use mkml_flywheel::{Matrix, Role};

use crate::Result;

/// A rounding error is passed on to the later columns of its span of this many.
pub const FEEDBACK_COLUMNS: usize = 512;
/// Added to a Hessian's diagonal, as a share of its mean. Calibration is short, so much of a Hessian is noise.
pub const DAMPING: f32 = 0.3;
/// A 4-bit row's largest magnitude, in int8 units. The widest header spans -120 to 120.
pub const FOUR_BIT_RANGE: f32 = 120.0;

/// An unquantized matrix.
pub trait FloatRows: Sync {
    fn rows(&self) -> usize;

    fn columns(&self) -> usize;

    fn read(&self, row: usize, out: &mut [f32]);

    /// Whether bf16 holds every value exactly, so that half the bytes can be sent.
    fn is_bf16(&self) -> bool {
        false
    }
}

/// How the calibration tokens make the Hessians.
#[derive(Clone, Copy)]
pub struct Feedback<'a> {
    /// Multiplies each channel before the rotation.
    pub input_gains: &'a [f32],
    /// Multiplies each token.
    pub token_weights: &'a [f32],
}

/// Quantizes one matrix at a time, beside the device `D` that runs the calibration tokens.
pub trait MatrixQuantizer<D> {
    /// Takes the next matrix. Returns each column's sum of squares.
    fn take_weights(&mut self, device: &mut D, weights: &dyn FloatRows) -> Result<Vec<f32>>;

    /// Takes the tokens that reach a role, each divided by its RMS. Returns each channel's sum of squares.
    fn take_inputs(&mut self, device: &mut D, role: Role, tokens: usize) -> Result<Vec<f32>>;

    /// Multiplies the columns of the matrix that was taken by `gains`, then rotates, rounds and packs it.
    /// The result has no gains of its own yet.
    fn encode(
        &mut self,
        device: &mut D,
        weights: &dyn FloatRows,
        gains: &[f32],
        feedback: Option<Feedback>,
        four_bit_rows: usize,
    ) -> Result<Matrix<'static>>;
}
