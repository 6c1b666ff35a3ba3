//! Fits the smoothing (as in SmoothQuant) and rotation that make a matrix and its input easy to quantize.

use mkml_flywheel::layout::HADAMARD;

/// A channel that calibration left silent may be live later, so no RMS counts as less than this share of the median.
const FLOOR: f32 = 0.1;

/// With H the unnormalized Hadamard matrix, H(x × smoothing) · H(w × weight_gains) = x · w.
pub(crate) struct Transform {
    pub smoothing: Vec<f32>,
    /// `smoothing` times the weights of the norm before the matrix.
    pub input_gains: Vec<f32>,
    pub weight_gains: Vec<f32>,
}

impl Transform {
    pub fn rotation(columns: usize) -> Self {
        Self::from_divisors(&vec![1.0; columns])
    }

    /// Gives inputs and weights the same spread over the channels. The inputs were measured before the norm's weights.
    pub fn fit(input_squares: &[f32], weight_squares: &[f32], norm: &[f32]) -> Self {
        let inputs =
            relative(input_squares.iter().zip(norm).map(|(squares, weight)| squares.sqrt() * weight.abs()).collect());
        let weights = relative(weight_squares.iter().map(|squares| squares.sqrt()).collect());
        let divisors: Vec<_> = inputs.iter().zip(weights).map(|(input, weight)| (input / weight).sqrt()).collect();
        let mut transform = Self::from_divisors(&divisors);
        transform.input_gains.iter_mut().zip(norm).for_each(|(gain, weight)| *gain *= weight);
        transform
    }

    fn from_divisors(divisors: &[f32]) -> Self {
        // Random signs keep a smooth pattern from landing on one rotated column.
        let mut signs = fastrand::Rng::with_seed(1);
        let size = (HADAMARD as f32).sqrt().recip();
        let signed = divisors.iter().map(|divisor| (if signs.bool() { size } else { -size }, divisor));
        let (smoothing, weight_gains): (Vec<_>, _) =
            signed.map(|(sign, divisor)| (sign / divisor, sign * divisor)).unzip();
        Self { input_gains: smoothing.clone(), smoothing, weight_gains }
    }
}

/// The [`Transform::weight_gains`] that go with a smoothing.
pub(crate) fn weight_gains_for(smoothing: &[f32]) -> Vec<f32> {
    smoothing.iter().map(|gain| (HADAMARD as f32 * gain).recip()).collect()
}

/// Each value as a multiple of the median of those that are not zero, floored.
fn relative(rms: Vec<f32>) -> Vec<f32> {
    let mut live: Vec<f32> = rms.iter().copied().filter(|value| value.is_normal()).collect();
    live.sort_unstable_by(f32::total_cmp);
    let median = live.get(live.len() / 2).unwrap_or(&1.0);
    rms.iter().map(|value| (value / median).clamp(FLOOR, 1e12)).collect()
}
