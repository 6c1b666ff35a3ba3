//! Chooses the s0 matrices that get a [second pass](mkml_flywheel::Matrix::second_pass), and encodes its weights.

use mkml_flywheel::layout::hadamard;
use mkml_flywheel::second_pass::{HEADROOM, OVERSHOOT};
use mkml_flywheel::{Matrix, MatrixId, Profile, Role, SecondPass, Shape};
use mkml_model::encode::FloatRows;

use crate::calibration::NARROW;
use crate::host::encode_matrix;
use crate::transform::weight_gains_for;

/// The leading calibration tokens on which noise is measured.
pub(crate) const SAMPLE_TOKENS: usize = 128;
/// The most that second passes add to the layers' weights.
const BUDGET: f64 = 0.08;
/// The least [`relative_noise`] that is worth a pass, for each share of the layers' weights that the pass adds.
const THRESHOLD: f64 = 5e-3;
/// A rotated row is about Gaussian, so its RMS is about this many of its 127 steps.
const RMS_STEPS: f64 = 35.0;

/// Whether a trained model's matrix is likely to get a second pass. Measurement decides that, except for the head.
pub fn expects_second_pass(shape: &Shape, profile: Profile, id: MatrixId) -> bool {
    Chooser::new(shape, profile).is_some() && matches!(id, MatrixId::Head | MatrixId::Layer(_, Role::AttentionOut))
}

pub(crate) struct Chooser {
    layers_weights: f64,
    /// What is left of [`BUDGET`].
    room: f64,
}

impl Chooser {
    /// In q4 the 4-bit weights' error hides any gain. In a narrow model the head is too much of the work.
    pub fn new(shape: &Shape, profile: Profile) -> Option<Self> {
        let layer_weights: usize = Role::LAYER.iter().map(|&role| shape.rows(role) * shape.columns(role)).sum();
        (profile == Profile::S0 && shape.hidden >= NARROW)
            .then_some(Self { layers_weights: (shape.layers * layer_weights) as f64, room: BUDGET })
    }

    pub fn room_bytes(&self) -> u64 {
        (self.room * self.layers_weights) as u64
    }

    /// For a matrix that adds to the residual stream: `inputs` reached it, and `residual` has those tokens after it.
    pub fn accepts(&mut self, matrix: &Matrix, inputs: &[f32], residual: &[f32]) -> bool {
        let cost = (matrix.rows() * matrix.columns()) as f64 / self.layers_weights;
        let accepts = cost <= self.room && relative_noise(matrix, inputs, residual) >= THRESHOLD * cost;
        if accepts {
            self.room -= cost;
        }
        accepts
    }
}

/// The energy that rounding a token's input adds to the residual stream, as a share of that stream's.
fn relative_noise(matrix: &Matrix, inputs: &[f32], residual: &[f32]) -> f64 {
    let steps = Vec::from_iter(inputs.chunks(matrix.columns()).map(|token| int8_step(token, &matrix.gains)));
    let variance = sum_of_squares(&steps) / steps.len() as f64 / 12.0;
    let weight_energy = sum_of_squares(&matrix.scales) * RMS_STEPS.powi(2) * matrix.columns() as f64;
    // The median leaves out the first token's massive activations, which would hide the noise on that very token.
    let mut energies = Vec::from_iter(residual.chunks(matrix.rows()).map(sum_of_squares));
    energies.sort_unstable_by(f64::total_cmp);
    variance * weight_energy / energies[energies.len() / 2]
}

fn int8_step(token: &[f32], gains: &[f32]) -> f32 {
    let mut values = Vec::from_iter(token.iter().zip(gains).map(|(value, gain)| value * gain));
    hadamard(&mut values);
    values.iter().fold(0.0f32, |largest, value| largest.max(value.abs())) / 127.0
}

fn sum_of_squares(values: &[f32]) -> f64 {
    values.iter().map(|&value| f64::from(value).powi(2)).sum()
}

/// `first` is `weights` as encoded, and still has its lookup gains.
pub fn encode(weights: &dyn FloatRows, first: &Matrix) -> SecondPass<'static> {
    let mut second = encode_matrix(&Corrected { weights, first }, &weight_gains_for(&first.lookup_gains), None, 0);
    second.scales.to_mut().iter_mut().for_each(|scale| *scale /= (OVERSHOOT + 1.0) * HEADROOM);
    SecondPass { scales: second.scales, bytes: second.bytes }
}

/// The weights, each moved away from the first pass's value for it.
struct Corrected<'a> {
    weights: &'a dyn FloatRows,
    first: &'a Matrix<'a>,
}

impl FloatRows for Corrected<'_> {
    fn rows(&self) -> usize {
        self.weights.rows()
    }

    fn columns(&self) -> usize {
        self.weights.columns()
    }

    fn read(&self, row: usize, out: &mut [f32]) {
        let mut rounded = Vec::from_iter(self.first.row(row).map(f32::from));
        hadamard(&mut rounded);
        self.weights.read(row, out);
        for ((weight, rounded), gain) in out.iter_mut().zip(rounded).zip(&*self.first.lookup_gains) {
            *weight += OVERSHOOT * (*weight - rounded * gain * self.first.scales[row]);
        }
    }
}

#[cfg(test)]
mod tests {
    use fastrand::Rng;
    use mkml_model::{BlockId, Buffer, Capacity, Device, Scalar, Step, random, selftest};

    use super::*;
    use crate::transform::Transform;

    const WIDTH: usize = NARROW;
    const TOKENS: usize = 16;

    struct Square(Vec<f32>);

    impl FloatRows for Square {
        fn rows(&self) -> usize {
            WIDTH
        }

        fn columns(&self) -> usize {
            WIDTH
        }

        fn read(&self, row: usize, out: &mut [f32]) {
            out.copy_from_slice(&self.0[row * WIDTH..][..WIDTH]);
        }
    }

    fn shape(layers: usize) -> Shape {
        Shape { layers, hidden: WIDTH, intermediate: WIDTH, ..selftest::SHAPE }
    }

    /// Weights, their first pass, and tokens.
    fn example() -> (Square, Matrix<'static>, Vec<f32>) {
        let mut rng = Rng::with_seed(1);
        let weights = Square(random::floats(&mut rng, WIDTH * WIDTH, 0.1));
        let spreads = Vec::from_iter((0..WIDTH).map(|_| 0.5 + rng.f32()));
        let transform = Transform::fit(&spreads, &[1.0; WIDTH], &[1.0; WIDTH]);
        let matrix = encode_matrix(&weights, &transform.weight_gains, None, 0);
        let matrix = Matrix { gains: transform.input_gains.into(), lookup_gains: transform.smoothing.into(), ..matrix };
        (weights, matrix, random::floats(&mut rng, TOKENS * WIDTH, 1.0))
    }

    /// The products, and their squared error as a share of their energy.
    fn multiply(weights: &Square, matrix: &Matrix, inputs: &[f32]) -> (Vec<f32>, f64) {
        let mut device =
            Scalar::new(&selftest::model(shape(1), None), Capacity { rows: TOKENS, outputs: 1, context: TOKENS });
        let mut step = Step::default();
        step.push_prefill(&[0; TOKENS], 0..TOKENS, &[BlockId(0)]);
        let loaded = device.load(matrix).unwrap();
        device.write(Buffer::Gated, inputs).unwrap();
        device.execute(&step, false, |device| device.linear(MatrixId::Layer(0, Role::Down), &loaded)).unwrap();
        let products = device.read(Buffer::Residual, TOKENS).unwrap();

        let dot = |a: &[f32], b: &[f32]| a.iter().zip(b).map(|(&a, &b)| f64::from(a) * f64::from(b)).sum::<f64>();
        let exact = inputs.chunks(WIDTH).flat_map(|token| weights.0.chunks(WIDTH).map(move |row| dot(token, row)));
        let error: f64 = exact.zip(&products).map(|(exact, &ours)| (exact - f64::from(ours)).powi(2)).sum();
        let share = error / sum_of_squares(&products);
        (products, share)
    }

    #[test]
    fn a_second_pass_leaves_a_fortieth_of_the_squared_error() {
        let (weights, mut matrix, inputs) = example();
        let (_, before) = multiply(&weights, &matrix, &inputs);
        matrix.second_pass = Some(encode(&weights, &matrix));
        let (_, after) = multiply(&weights, &matrix, &inputs);
        assert!(after < before / 40.0, "{before} and then {after}");
    }

    #[test]
    fn the_noise_of_the_inputs_is_half_of_a_products_error() {
        let (weights, matrix, inputs) = example();
        let (products, error) = multiply(&weights, &matrix, &inputs);
        let share = relative_noise(&matrix, &inputs, &products) / error;
        assert!((0.4..0.6).contains(&share), "{share}");
    }

    #[test]
    fn noisy_matrices_are_chosen_until_the_budget_is_spent() {
        let (_, matrix, mut inputs) = example();
        let residual = vec![10.0; TOKENS * WIDTH];
        let shape = shape(10);
        let mut chooser = Chooser::new(&shape, Profile::S0).unwrap();
        assert!(!chooser.accepts(&matrix, &inputs, &residual));

        // One massive activation, on the first token alone. The matrix is 2.2% of the layers' weights.
        inputs[3] = 1e4;
        assert_eq!([(); 4].map(|()| chooser.accepts(&matrix, &inputs, &residual)), [true, true, true, false]);
    }
}
