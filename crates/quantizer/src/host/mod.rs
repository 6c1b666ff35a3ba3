//! The quantizer that runs on the CPU, beside any device.

mod feedback;
mod grid;
mod rounding;

use mkml_flywheel::layout::{BLOCK_COLUMNS, ROW_MULTIPLE, hadamard};
use mkml_flywheel::{Matrix, Role};
use mkml_model::encode::{FOUR_BIT_RANGE, FloatRows, MatrixQuantizer};
use mkml_model::{Buffer, Device, Result, encode};
use rayon::prelude::*;

use self::feedback::{Feedback, vectorized};
pub(crate) use self::feedback::{View, add_product};
use self::rounding::Packed;
use crate::transform::Transform;

/// Sums are taken over runs of this many rows and then in order, so that the thread count changes nothing.
const RUN_ROWS: usize = 128;

#[derive(Default)]
pub struct HostQuantizer {
    /// A row for each token.
    inputs: Vec<f32>,
}

impl<D: Device> MatrixQuantizer<D> for HostQuantizer {
    fn take_weights(&mut self, _: &mut D, weights: &dyn FloatRows) -> Result<Vec<f32>> {
        Ok(column_squares(weights.rows(), weights.columns(), &|row, out| weights.read(row, out)))
    }

    fn take_inputs(&mut self, device: &mut D, role: Role, tokens: usize) -> Result<Vec<f32>> {
        device.read_into(Buffer::input_of(role), tokens, &mut self.inputs)?;
        Ok(self.normalize_inputs(tokens))
    }

    fn encode(
        &mut self,
        _: &mut D,
        weights: &dyn FloatRows,
        gains: &[f32],
        feedback: Option<encode::Feedback>,
        four_bit_rows: usize,
    ) -> Result<Matrix<'static>> {
        let spans = feedback.map(|feedback| self.factor_hessians(feedback));
        Ok(encode_matrix(weights, gains, spans.as_deref(), four_bit_rows))
    }
}

impl HostQuantizer {
    /// A matrix in 8 bits, for a model that runs on no [`Device`]. `inputs` are the calibration tokens that reach it.
    pub fn encode_bytes(weights: &dyn FloatRows, inputs: &[f32]) -> Matrix<'static> {
        let tokens = inputs.len() / weights.columns();
        let mut encoder = Self { inputs: inputs.into() };
        let weight_squares = column_squares(weights.rows(), weights.columns(), &|row, out| weights.read(row, out));
        let transform =
            Transform::fit(&encoder.normalize_inputs(tokens), &weight_squares, &vec![1.0; weights.columns()]);
        let feedback = encode::Feedback { input_gains: &transform.input_gains, token_weights: &vec![1.0; tokens] };
        let matrix = encode_matrix(weights, &transform.weight_gains, Some(&encoder.factor_hessians(feedback)), 0);
        Matrix { gains: transform.input_gains.into(), ..matrix }
    }

    fn normalize_inputs(&mut self, tokens: usize) -> Vec<f32> {
        let columns = self.inputs.len() / tokens;
        self.inputs.par_chunks_mut(columns).for_each(|token| {
            vectorized(
                #[inline(always)]
                || {
                    let mut lanes = [0.0f32; 32];
                    for values in token.as_chunks::<32>().0 {
                        lanes.iter_mut().zip(values).for_each(|(sum, value)| *sum += value * value);
                    }
                    let factor = (lanes.iter().sum::<f32>() / columns as f32 + 1e-30).sqrt().recip();
                    token.iter_mut().for_each(|value| *value *= factor);
                },
            );
        });
        column_squares(tokens, columns, &|token, out| out.copy_from_slice(&self.inputs[token * columns..][..columns]))
    }

    fn factor_hessians(&mut self, encode::Feedback { input_gains, token_weights }: encode::Feedback) -> Vec<Feedback> {
        self.inputs.par_chunks_mut(input_gains.len()).zip(token_weights).for_each(|(token, weight)| {
            vectorized(
                #[inline(always)]
                || {
                    rotate(token, input_gains);
                    token.iter_mut().for_each(|value| *value *= weight);
                },
            );
        });
        Feedback::of_spans(&self.inputs, input_gains.len())
    }
}

pub(crate) fn encode_matrix(
    weights: &dyn FloatRows,
    gains: &[f32],
    spans: Option<&[Feedback]>,
    four_bit_rows: usize,
) -> Matrix<'static> {
    let (columns, group_weights) = (weights.columns(), ROW_MULTIPLE * weights.columns());
    let mut scales = vec![0.0; weights.rows()];
    let mut nibbles = vec![0; four_bit_rows * columns / 2];
    let mut headers = vec![0; four_bit_rows * columns / BLOCK_COLUMNS];
    let mut bytes = vec![0; (weights.rows() - four_bit_rows) * columns];

    let narrow = nibbles.par_chunks_mut(group_weights / 2).zip(headers.par_chunks_mut(group_weights / BLOCK_COLUMNS));
    let narrow = narrow.map(|(nibbles, headers)| (Packed::Nibbles(nibbles, headers), FOUR_BIT_RANGE));
    let groups = narrow.chain(bytes.par_chunks_mut(group_weights).map(|bytes| (Packed::Bytes(bytes), 127.0)));
    groups.zip(scales.par_chunks_mut(ROW_MULTIPLE)).enumerate().for_each_init(
        || vec![0.0; group_weights],
        |values, (group, ((out, range), scales))| {
            for (row, (values, scale)) in values.chunks_mut(columns).zip(scales).enumerate() {
                weights.read(group * ROW_MULTIPLE + row, values);
                *scale = vectorized(
                    #[inline(always)]
                    || {
                        rotate(values, gains);
                        scale_to(values, range)
                    },
                );
            }
            rounding::encode(values, spans, out);
        },
    );
    Matrix {
        scales: scales.into(),
        nibbles: nibbles.into(),
        headers: headers.into(),
        bytes: bytes.into(),
        ..Matrix::default()
    }
}

fn column_squares(rows: usize, columns: usize, read: &(dyn Fn(usize, &mut [f32]) + Sync)) -> Vec<f32> {
    let of_run = |run: usize| {
        let mut sums = vec![0.0; columns];
        let mut values = vec![0.0; columns];
        for row in run * RUN_ROWS..rows.min((run + 1) * RUN_ROWS) {
            read(row, &mut values);
            sums.iter_mut().zip(&values).for_each(|(sum, value)| *sum += value * value);
        }
        sums
    };
    let runs: Vec<Vec<f32>> = (0..rows.div_ceil(RUN_ROWS)).into_par_iter().map(of_run).collect();
    (0..columns).map(|column| runs.iter().map(|run| run[column]).sum()).collect()
}

#[inline(always)]
fn rotate(values: &mut [f32], gains: &[f32]) {
    values.iter_mut().zip(gains).for_each(|(value, gain)| *value *= gain);
    hadamard(values);
}

/// Brings the largest magnitude to `range`, and returns the scale that undoes it.
#[inline(always)]
fn scale_to(values: &mut [f32], range: f32) -> f32 {
    // Magnitudes order as their bits do, and integer maxima are vectorized.
    let largest = f32::from_bits(values.iter().map(|value| value.abs().to_bits()).fold(0, u32::max));
    // A zero scale keeps a pruned row at exactly zero, which few headers can express.
    let (scale, inverse) = if largest < 1e-30 { (0.0, 0.0) } else { (largest / range, range / largest) };
    values.iter_mut().for_each(|value| *value *= inverse);
    scale
}
