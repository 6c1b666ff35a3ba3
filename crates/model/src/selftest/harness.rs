//! What every check is made of: a device beside the scalar reference, and the error between them.

use fastrand::Rng;
use mkml_flywheel::Shape;

use crate::{BLOCK_TOKENS, BlockId, Capacity, Device, Scalar, Step};

#[derive(Clone, Debug)]
pub struct Check {
    pub name: String,
    /// The largest difference from the reference, in the check's own measure.
    pub error: f32,
    /// Zero demands equal bits.
    pub tolerance: f32,
}

impl Check {
    pub fn passed(&self) -> bool {
        self.error <= self.tolerance
    }
}

/// What [`run`] needs of a device.
pub const CAPACITY: Capacity = Capacity { rows: 160, outputs: 160, context: 1024 };

/// What [`long_attention`] needs of a device.
pub const LONG_CAPACITY: Capacity = Capacity { rows: 512, outputs: 16, context: 2400 };

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Depth {
    /// Reaches each kernel, and is cheap enough for every start.
    Quick,
    Thorough,
}

pub(super) struct Pair<'a, D> {
    pub device: &'a mut D,
    pub reference: Scalar,
    pub shape: Shape,
    pub is_quick: bool,
    pub rng: Rng,
}

impl<'a, D: Device> Pair<'a, D> {
    pub fn new(device: &'a mut D, depth: Depth) -> Self {
        let reference = Scalar::new(device.architecture(), CAPACITY);
        let shape = device.architecture().shape().clone();
        Self { device, reference, shape, is_quick: depth == Depth::Quick, rng: Rng::with_seed(7) }
    }
}

/// A prompt's tokens, all of whose logits are wanted.
pub(super) fn plain_step(tokens: &[u32]) -> Step {
    let mut step = Step::default();
    let table: Vec<_> = (0..tokens.len().div_ceil(BLOCK_TOKENS) as u32).map(BlockId).collect();
    step.outputs = step.push_prefill(tokens, 0..tokens.len(), &table).map(|row| row as u32).collect();
    step
}

/// The largest difference as a share of the largest expected value, in the worst row. NaN counts as infinite, and so
/// does a result of another length.
pub(super) fn relative_error(actual: &[f32], expected: &[f32], width: usize) -> f32 {
    if actual.len() != expected.len() || expected.is_empty() {
        return f32::INFINITY;
    }
    let largest = |most: f32, value: f32| if value.is_nan() { f32::INFINITY } else { most.max(value.abs()) };
    let row_error = |(actual, expected): (&[f32], &[f32])| {
        let gap = actual.iter().zip(expected).map(|(a, b)| a - b).fold(0.0, largest);
        gap / expected.iter().copied().fold(f32::MIN_POSITIVE, largest)
    };
    actual.chunks(width).zip(expected.chunks(width)).map(row_error).fold(0.0, largest)
}
