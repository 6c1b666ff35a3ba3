//! Takes the calibration tokens through a model as it is being quantized.
//!
//! Each matrix is encoded from the input that reaches it, and then run to give the next one's input. So every weight
//! is encoded once, and memory does not grow with the layers.

use mkml_flywheel::{Layer, Matrix, MatrixId, Operation, QkNorm, Role, Shape};
use mkml_model::encode::{Feedback, FloatRows, MatrixQuantizer};
use mkml_model::{Buffer, Device, Row, Step, configure_layer};

use crate::second_pass::{Chooser, SAMPLE_TOKENS};
use crate::transform::Transform;
use crate::{Error, Result};

/// Most heads park their attention on a sequence's first token, so an error there reaches every later one.
const FIRST_TOKEN_WEIGHT: f32 = 8.0;
/// A few channels can hold nearly all of that token, and set its int8 scale. To smooth them down, a channel that held
/// all of it would count as this many times the calibration's tokens. One that holds little is left alone.
const MASSIVE_WEIGHT: f32 = 2.0;

pub struct Calibrator<D> {
    device: D,
    encoder: Box<dyn MatrixQuantizer<D>>,
    step: Step,
    token_weights: Vec<f32>,
    /// Without one, no matrix gets a second pass.
    pub(crate) chooser: Option<Chooser>,
}

impl<D: Device> Calibrator<D> {
    /// Replaces the device's KV pool, of which all layers take turns in the first.
    pub fn new(
        mut device: D,
        encoder: Box<dyn MatrixQuantizer<D>>,
        shape: &Shape,
        step: Step,
        embed: impl Fn(&Row, &mut [f32]),
    ) -> Result<Self> {
        let mut residual = vec![0.0; step.rows.len() * shape.hidden];
        step.rows.iter().zip(residual.chunks_mut(shape.hidden)).for_each(|(row, out)| embed(row, out));
        device.allocate_kv(step.blocks.len())?;
        device.write(Buffer::Residual, &residual)?;
        let token_weights =
            step.rows.iter().map(|row| if row.position == 0 { FIRST_TOKEN_WEIGHT } else { 1.0 }).collect();
        Ok(Self { device, encoder, step, token_weights, chooser: None })
    }

    /// `norm` has the weights of the norm before the matrix, or ones. The result can also serve as a table.
    pub fn encode(
        &mut self,
        id: MatrixId,
        weights: &dyn FloatRows,
        norm: &[f32],
        four_bit_rows: usize,
    ) -> Result<Matrix<'static>> {
        let finite = |sums: Vec<f32>, error| if sums.iter().all(|sum| sum.is_finite()) { Ok(sums) } else { Err(error) };
        let weight_squares = finite(self.encoder.take_weights(&mut self.device, weights)?, Error::UnfitWeights(id))?;
        let transform = if id == MatrixId::Embedding {
            Transform::rotation(norm.len())
        } else {
            let input_squares = self.take_inputs(id.role())?;
            Transform::fit(&finite(input_squares, Error::Overflow(id))?, &weight_squares, norm)
        };
        let feedback = Feedback { input_gains: &transform.input_gains, token_weights: &self.token_weights };
        let feedback = if id == MatrixId::Embedding { None } else { Some(feedback) };
        let matrix =
            self.encoder.encode(&mut self.device, weights, &transform.weight_gains, feedback, four_bit_rows)?;
        Ok(Matrix { gains: transform.input_gains.into(), lookup_gains: transform.smoothing.into(), ..matrix })
    }

    /// Each channel's sum of squares, in which the first token's massive activations weigh heavily.
    fn take_inputs(&mut self, role: Role) -> Result<Vec<f32>> {
        let tokens = self.step.rows.len();
        let first = self.encoder.take_inputs(&mut self.device, role, 1)?;
        let mut squares = self.encoder.take_inputs(&mut self.device, role, tokens)?;
        for (sum, square) in squares.iter_mut().zip(&first) {
            let share = square / first.len() as f32;
            *sum += MASSIVE_WEIGHT * tokens as f32 * share * square;
        }
        Ok(squares)
    }

    /// Has the tokens attend as they do in this layer, from the next [`advance`](Self::advance) on.
    pub fn begin_layer(&mut self, layer: &Layer, qk_norm: Option<QkNorm>) -> Result<()> {
        Ok(configure_layer(&mut self.device, 0, layer, qk_norm)?)
    }

    /// Loads a layer's matrix, and takes the tokens through it and on to the next one.
    pub fn advance(&mut self, role: Role, matrix: &Matrix) -> Result<D::Matrix> {
        let loaded = self.device.load(matrix)?;
        let later = Layer::OPERATIONS.iter().skip_while(|&&operation| operation != Operation::Linear(role)).skip(1);
        self.device.execute(&self.step, false, |device| {
            device.linear(MatrixId::Layer(0, role), &loaded)?;
            for operation in later {
                match operation {
                    Operation::Attention => device.attend(&self.step, 0)?,
                    Operation::Linear(_) => break,
                }
            }
            Ok(())
        })?;
        Ok(loaded)
    }

    /// For the head, or the matrix that the tokens have just been taken through.
    pub(crate) fn wants_second_pass(&mut self, id: MatrixId, matrix: &Matrix) -> Result<bool> {
        let Some(chooser) = &mut self.chooser else { return Ok(false) };
        match id {
            MatrixId::Layer(_, role) if role.may_store_second_pass() => {
                let tokens = self.step.rows.len().min(SAMPLE_TOKENS);
                let inputs = self.device.read(Buffer::input_of(role), tokens)?;
                Ok(chooser.accepts(matrix, &inputs, &self.device.read(Buffer::Residual, tokens)?))
            }
            // The head's error goes straight to the logits.
            _ => Ok(id == MatrixId::Head),
        }
    }

    pub fn into_device(self) -> D {
        self.device
    }
}
