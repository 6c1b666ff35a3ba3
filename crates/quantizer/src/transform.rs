//! Fits the smoothing and rotation that make a matrix and its input easy to quantize.

use mkml_flywheel::layout::{HADAMARD, hadamard};
use rayon::prelude::*;

/// A channel that calibration left silent may be live later, so no RMS counts as less than this share of the median.
const FLOOR: f32 = 0.1;

/// The calibration tokens as they reach a matrix.
pub(crate) struct Inputs {
    values: Vec<f32>,
    /// The weights of the norm before the matrix, or ones.
    norm: Vec<f32>,
}

impl Inputs {
    pub fn new(mut values: Vec<f32>, columns: usize, norm: Option<Vec<f32>>, epsilon: f32) -> Self {
        if let Some(norm) = &norm {
            values.par_chunks_mut(columns).for_each(|token| {
                let rms = (token.iter().map(|value| value * value).sum::<f32>() / columns as f32 + epsilon).sqrt();
                token.iter_mut().zip(norm).for_each(|(value, weight)| *value *= weight / rms);
            });
        }
        Self { values, norm: norm.unwrap_or_else(|| vec![1.0; columns]) }
    }

    fn channel_rms(&self) -> Vec<f32> {
        let columns = self.norm.len();
        let squares = |run: &[f32]| {
            let mut sums = vec![0.0; columns];
            for token in run.chunks(columns) {
                sums.iter_mut().zip(token).for_each(|(sum, &value)| *sum += f64::from(value).powi(2));
            }
            sums
        };
        let runs: Vec<_> = self.values.par_chunks(128 * columns).map(squares).collect();
        root_mean(&runs, self.values.len() / columns)
    }
}

/// With H the unnormalized Hadamard matrix, H(x × smoothing) · H(w × weight_gains) = x · w.
pub(crate) struct Transform {
    pub smoothing: Vec<f32>,
    /// `smoothing` times the norm's weights.
    pub input_gains: Vec<f32>,
    pub weight_gains: Vec<f32>,
    /// How much an error in each rotated column matters.
    pub importance: Vec<f32>,
}

impl Transform {
    pub fn rotation(columns: usize) -> Self {
        Self::from_divisors(&vec![1.0; columns])
    }

    /// Gives inputs and weights the same spread over the channels. `None` if the inputs are not finite.
    pub fn fit(mut inputs: Inputs, column_rms: &[f32]) -> Option<Self> {
        let channel_rms = inputs.channel_rms();
        channel_rms.iter().all(|rms| rms.is_finite()).then_some(())?;
        let ratios = relative(&channel_rms).into_iter().zip(relative(column_rms));
        let mut transform =
            Self::from_divisors(&ratios.map(|(input, weight)| (input / weight).sqrt()).collect::<Vec<_>>());
        transform.input_gains.iter_mut().zip(&inputs.norm).for_each(|(gain, weight)| *gain *= weight);
        inputs.values.par_chunks_mut(column_rms.len()).for_each(|token| rotate(token, &transform.smoothing));
        transform.importance = relative(&inputs.channel_rms()).into_iter().map(|rms| rms * rms).collect();
        Some(transform)
    }

    fn from_divisors(divisors: &[f32]) -> Self {
        // Random signs keep a smooth pattern from landing on one rotated column.
        let (mut signs, size) = (fastrand::Rng::with_seed(1), (HADAMARD as f32).sqrt().recip());
        let signed = divisors.iter().map(|divisor| (if signs.bool() { size } else { -size }, divisor));
        let (smoothing, weight_gains): (Vec<_>, _) =
            signed.map(|(sign, divisor)| (sign / divisor, sign * divisor)).unzip();
        Self { input_gains: smoothing.clone(), smoothing, weight_gains, importance: vec![1.0; divisors.len()] }
    }
}

pub(crate) fn rotate(values: &mut [f32], gains: &[f32]) {
    values.iter_mut().zip(gains).for_each(|(value, gain)| *value *= gain);
    hadamard(values);
}

/// Adds up runs of squares in order, so that the result does not depend on the thread count.
pub(crate) fn root_mean(runs: &[Vec<f64>], count: usize) -> Vec<f32> {
    (0..runs[0].len())
        .map(|column| (runs.iter().map(|run| run[column]).sum::<f64>() / count as f64).sqrt() as f32)
        .collect()
}

/// Each value as a multiple of the median of those that are not zero, floored.
fn relative(rms: &[f32]) -> Vec<f32> {
    let mut live: Vec<f32> = rms.iter().copied().filter(|value| value.is_normal()).collect();
    live.sort_unstable_by(f32::total_cmp);
    let median = live.get(live.len() / 2).unwrap_or(&1.0);
    rms.iter().map(|value| (value / median).clamp(FLOOR, 1e12)).collect()
}
