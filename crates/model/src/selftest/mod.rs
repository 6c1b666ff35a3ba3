//! Holds a device's operations against the scalar reference. Tests and `mkml selftest` share these checks.

mod adapters;
mod attention;
mod encoder;
mod layers;
mod linear;
mod sampling;

use fastrand::Rng;
use mkml_flywheel::{Activation, Architecture, Layer, Rotary, Shape};

pub use self::layers::varied_layers;
use crate::encode::Encoder;
use crate::{BLOCK_TOKENS, BlockId, Capacity, Device, Result, Scalar, Step};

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

/// The shape that the checks' models vary.
pub const SHAPE: Shape = Shape {
    layers: 2,
    hidden: 320,
    intermediate: 704,
    heads: 10,
    kv_heads: 2,
    head_dim: 64,
    vocabulary: 1002,
    max_positions: CAPACITY.context,
    norm_epsilon: 1e-5,
    activation: Activation::Swiglu,
    tied_head: false,
};

/// A model whose layers have rope, and perhaps a window.
pub fn model(shape: Shape, window: Option<usize>) -> Architecture {
    Architecture::uniform(shape, Layer { window, rope: Some(Rotary::Default { theta: 1e4 }), ..Layer::default() })
}

/// Small models that between them reach every kernel variant and the 24B model's row lengths.
pub fn models() -> Vec<Architecture> {
    vec![
        model(SHAPE, Some(48)),
        model(Shape { hidden: 128, intermediate: 32_768, heads: 2, vocabulary: 131_072, ..SHAPE }, None),
        model(Shape { hidden: 128, intermediate: 5120, heads: 32, kv_heads: 8, head_dim: 128, ..SHAPE }, None),
        Architecture::uniform(Shape { heads: 3, kv_heads: 1, activation: Activation::Gelu, ..SHAPE }, Layer::default()),
    ]
}

/// Small models for [`layers`], with heads of each width. Each keeps its first layer beside the one that is checked.
pub fn layer_models() -> [Architecture; 2] {
    let narrow = Shape { hidden: 128, intermediate: 128, heads: 6, kv_heads: 3, vocabulary: 64, ..SHAPE };
    [model(Shape { heads: 4, kv_heads: 2, head_dim: 128, ..narrow }, None), model(narrow, Some(48))]
}

/// A small model for [`adapters`], whose rows of the MLP are too long for one of a GPU's blocks to shrink.
pub fn adapter_model() -> Architecture {
    model(Shape { hidden: 192, intermediate: 1088, heads: 2, kv_heads: 1, vocabulary: 64, ..SHAPE }, Some(48))
}

/// One of the 24B model's KV heads with its queries, and little else.
pub fn long_model() -> Architecture {
    model(
        Shape { layers: 1, heads: 4, kv_heads: 1, head_dim: 128, max_positions: LONG_CAPACITY.context, ..SHAPE },
        None,
    )
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Depth {
    /// Reaches each kernel, and is cheap enough for every start.
    Quick,
    Thorough,
}

/// Runs every check on a device built for [`CAPACITY`]. Replaces its KV pool.
pub fn run<D: Device>(device: &mut D, depth: Depth) -> Result<Vec<Check>> {
    let mut pair = Pair::new(device, depth);
    let mut checks = linear::lookups(&mut pair)?;
    checks.extend(linear::products(&mut pair)?);
    checks.extend(linear::second_passes(&mut pair)?);
    checks.extend(attention::checks(&mut pair)?);
    checks.extend(sampling::checks(&mut pair)?);
    Ok(checks)
}

/// Checks each layer's attention and biases, on a device built for [`CAPACITY`]. Replaces its KV pool, and
/// reconfigures its last layer.
pub fn layers<D: Device>(device: &mut D, layers: &[Layer], depth: Depth) -> Result<Vec<Check>> {
    let mut pair = Pair::new(device, depth);
    let mut checks = Vec::new();
    for layer in layers {
        checks.extend(layers::checks(&mut pair, layer)?);
    }
    Ok(checks)
}

/// Checks matrix products at these numbers of rows, which the device must hold as rows and as outputs.
pub fn products_at<D: Device>(device: &mut D, row_counts: &[usize]) -> Result<Vec<Check>> {
    let rows = row_counts.iter().copied().fold(0, usize::max);
    let reference = Scalar::new(device.architecture(), Capacity { rows, outputs: rows, ..CAPACITY });
    linear::products_at(&mut Pair { reference, ..Pair::new(device, Depth::Thorough) }, row_counts)
}

/// Checks products of so many rows with a mix of adapters, on a device that holds them. Replaces its adapter slots.
pub fn adapters<D: Device>(device: &mut D, rows: usize) -> Result<Vec<Check>> {
    let reference = Scalar::new(device.architecture(), Capacity { rows, outputs: rows, ..CAPACITY });
    adapters::checks(&mut Pair { reference, ..Pair::new(device, Depth::Thorough) }, rows)
}

/// Checks attention at the lengths of real requests, on a device built for [`LONG_CAPACITY`]. Replaces its KV pool.
pub fn long_attention<D: Device>(device: &mut D) -> Result<Vec<Check>> {
    let reference = Scalar::new(device.architecture(), LONG_CAPACITY);
    attention::long_checks(&mut Pair { reference, ..Pair::new(device, Depth::Thorough) })
}

/// Holds a device's own encoder against another, on a device built for [`CAPACITY`].
pub fn encoding<D: Device>(
    device: &mut D,
    ours: &mut dyn Encoder<D>,
    reference: &mut dyn Encoder<D>,
) -> Result<Vec<Check>> {
    let shape = device.architecture().shape().clone();
    encoder::checks(device, &shape, ours, reference)
}

struct Pair<'a, D> {
    device: &'a mut D,
    reference: Scalar,
    shape: Shape,
    is_quick: bool,
    rng: Rng,
}

impl<'a, D: Device> Pair<'a, D> {
    fn new(device: &'a mut D, depth: Depth) -> Self {
        let reference = Scalar::new(device.architecture(), CAPACITY);
        let shape = device.architecture().shape().clone();
        Self { device, reference, shape, is_quick: depth == Depth::Quick, rng: Rng::with_seed(7) }
    }
}

/// A prompt's tokens, all of whose logits are wanted.
fn plain_step(tokens: &[u32]) -> Step {
    let mut step = Step::default();
    let table: Vec<_> = (0..tokens.len().div_ceil(BLOCK_TOKENS) as u32).map(BlockId).collect();
    step.outputs = step.push_prefill(tokens, 0..tokens.len(), &table).map(|row| row as u32).collect();
    step
}

/// The largest difference as a share of the largest expected value, in the worst row. NaN counts as infinite, and so
/// does a result of another length.
fn relative_error(actual: &[f32], expected: &[f32], width: usize) -> f32 {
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
