//! Checks of quantizing: the statistics, plain rounding, and rounding with GPTQ's error feedback.

use fastrand::Rng;
use half::bf16;
use mkml_flywheel::layout::hadamard;
use mkml_flywheel::{Matrix, Role, Shape};

use super::harness::{Check, relative_error};
use crate::encode::{Feedback, FloatRows, MatrixQuantizer};
use crate::{Buffer, Device, Result, random};

const ROWS: usize = 128;
const TOKENS: usize = 70;
/// The tokens lie near a space of this many dimensions, so feedback removes most of the error and a fault in it shows.
const DIRECTIONS: usize = 12;

struct TestMatrix {
    values: Vec<f32>,
    is_bf16: bool,
}

impl FloatRows for TestMatrix {
    fn rows(&self) -> usize {
        ROWS
    }

    fn columns(&self) -> usize {
        self.values.len() / ROWS
    }

    fn read(&self, row: usize, out: &mut [f32]) {
        out.copy_from_slice(&self.values[row * out.len()..][..out.len()]);
    }

    fn is_bf16(&self) -> bool {
        self.is_bf16
    }
}

struct Problem {
    role: Role,
    weights: TestMatrix,
    tokens: Vec<f32>,
    gains: Vec<f32>,
    token_weights: Vec<f32>,
}

struct Encoded {
    squares: Vec<f32>,
    plain: Matrix<'static>,
    /// Half its rows are 4-bit.
    with_feedback: Matrix<'static>,
}

impl Problem {
    fn new(rng: &mut Rng, role: Role, columns: usize, is_bf16: bool) -> Self {
        let narrowed = |value: f32| bf16::from_f32(value).to_f32();
        let mut values = random::floats(rng, ROWS * columns, 1.0);
        if is_bf16 {
            values.iter_mut().for_each(|value| *value = narrowed(*value));
        }
        let directions = random::floats(rng, DIRECTIONS * columns, 1.0);
        let mut tokens = random::floats(rng, TOKENS * columns, 0.05);
        for token in tokens.chunks_mut(columns) {
            for direction in directions.chunks(columns) {
                let amount = 2.0 * rng.f32() - 1.0;
                token.iter_mut().zip(direction).for_each(|(value, along)| *value = narrowed(*value + amount * along));
            }
        }
        Self {
            role,
            weights: TestMatrix { values, is_bf16 },
            tokens,
            gains: (0..columns).map(|_| 0.1 + 0.05 * rng.f32()).collect(),
            token_weights: (0..TOKENS).map(|_| 0.5 + rng.f32()).collect(),
        }
    }

    fn encode<D: Device>(&self, device: &mut D, encoder: &mut dyn MatrixQuantizer<D>) -> Result<Encoded> {
        device.write(Buffer::input_of(self.role), &self.tokens)?;
        let mut squares = encoder.take_weights(device, &self.weights)?;
        squares.extend(encoder.take_inputs(device, self.role, TOKENS)?);
        let feedback = Feedback { input_gains: &self.gains, token_weights: &self.token_weights };
        Ok(Encoded {
            squares,
            with_feedback: encoder.encode(device, &self.weights, &self.gains, Some(feedback), ROWS / 2)?,
            plain: encoder.encode(device, &self.weights, &self.gains, None, 0)?,
        })
    }

    fn rotated(&self, rows: &[f32]) -> Vec<f32> {
        let mut values: Vec<f32> =
            rows.iter().zip(self.gains.iter().cycle()).map(|(value, gain)| value * gain).collect();
        hadamard(&mut values);
        values
    }

    /// How far the tokens' products with the 4-bit rows are from the exact ones, and those with the 8-bit rows.
    fn output_errors(&self, encoded: &Matrix) -> [f32; 2] {
        let columns = self.gains.len();
        let matrix = Matrix { gains: self.gains.clone().into(), ..encoded.clone() };
        let tokens = self.rotated(&self.tokens);
        let mut squares = [0.0; 2];
        for (row, exact) in self.rotated(&self.weights.values).chunks(columns).enumerate() {
            let misses: Vec<f32> = matrix
                .row(row)
                .zip(exact)
                .map(|(weight, exact)| f32::from(weight) * matrix.scales[row] - exact)
                .collect();
            for token in tokens.chunks(columns) {
                squares[2 * row / ROWS] += token.iter().zip(&misses).map(|(a, b)| a * b).sum::<f32>().powi(2);
            }
        }
        squares.map(f32::sqrt)
    }
}

pub(super) fn checks<D: Device>(
    device: &mut D,
    shape: &Shape,
    ours: &mut dyn MatrixQuantizer<D>,
    reference: &mut dyn MatrixQuantizer<D>,
) -> Result<Vec<Check>> {
    let mut rng = Rng::with_seed(8);
    let mut checks = Vec::new();
    for (role, is_bf16) in [(Role::Qkv, false), (Role::Down, true)] {
        let columns = shape.columns(role);
        let problem = Problem::new(&mut rng, role, columns, is_bf16);
        let actual = problem.encode(device, ours)?;
        let expected = problem.encode(device, reference)?;
        let mut check = |name: &str, error: f32, tolerance: f32| {
            checks.push(Check { name: format!("quantizing {columns} columns, {name}"), error, tolerance });
        };
        check("sums of squares", relative_error(&actual.squares, &expected.squares, columns), 1e-5);
        check("row scales", relative_error(&actual.plain.scales, &expected.plain.scales, 1), 0.0);
        let differing = actual.plain.bytes.iter().zip(expected.plain.bytes.iter()).filter(|(a, b)| a != b).count();
        check("rounded bytes that differ", differing as f32, 0.0);
        // One rounding that falls the other way changes all those after it, so only the results' quality can be compared.
        let errors = [actual, expected].map(|encoded| problem.output_errors(&encoded.with_feedback));
        check("output error with feedback", relative_error(&errors[0], &errors[1], 1), 0.05);
    }
    Ok(checks)
}
