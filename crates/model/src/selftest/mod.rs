//! Holds a device's operations against the scalar reference. Tests and `mkml selftest` share these checks.

mod adapters;
mod attention;
mod encoder;
mod layers;
mod linear;
mod sampling;

use fastrand::Rng;
use mkml_flywheel::{Family, Layer, Rope, Shape};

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

/// Small shapes that between them reach every kernel variant and the 24B model's row lengths.
pub fn shapes() -> Vec<Shape> {
    let base = Shape {
        family: Family::Llama,
        layers: 2,
        hidden: 320,
        intermediate: 704,
        heads: 3,
        kv_heads: 1,
        head_dim: 64,
        vocabulary: 1002,
        max_positions: CAPACITY.context,
        sliding_window: None,
        norm_epsilon: 1e-5,
        rope: Rope { theta: 1e4, scaling: None },
        tied_head: false,
    };
    vec![
        Shape { heads: 10, kv_heads: 2, sliding_window: Some(48), ..base.clone() },
        Shape { hidden: 128, intermediate: 32_768, heads: 2, kv_heads: 2, vocabulary: 131_072, ..base.clone() },
        Shape { hidden: 128, intermediate: 5120, heads: 32, kv_heads: 8, head_dim: 128, ..base.clone() },
        Shape { family: Family::Gpt2, ..base },
    ]
}

/// Small shapes for [`layers`], with heads of each width. Each keeps a plain layer beside the one that is checked.
pub fn layer_shapes() -> Vec<Shape> {
    let narrow =
        Shape { hidden: 128, intermediate: 128, heads: 6, kv_heads: 3, vocabulary: 64, ..shapes().swap_remove(0) };
    vec![Shape { heads: 4, kv_heads: 2, head_dim: 128, sliding_window: None, ..narrow.clone() }, narrow]
}

/// A small shape for [`adapters`], whose rows of the MLP are too long for one of a GPU's blocks to shrink.
pub fn adapter_shape() -> Shape {
    Shape { hidden: 192, intermediate: 1088, heads: 2, kv_heads: 1, vocabulary: 64, ..shapes().swap_remove(0) }
}

/// One of the 24B model's KV heads with its queries, and little else.
pub fn long_shape() -> Shape {
    let base = shapes().swap_remove(0);
    Shape {
        layers: 1,
        heads: 4,
        kv_heads: 1,
        head_dim: 128,
        max_positions: LONG_CAPACITY.context,
        sliding_window: None,
        ..base
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Depth {
    /// Reaches each kernel, and is cheap enough for every start.
    Quick,
    Thorough,
}

/// Runs every check on a device built for `shape` and [`CAPACITY`]. Replaces its KV pool.
pub fn run<D: Device>(device: &mut D, shape: &Shape, depth: Depth) -> Result<Vec<Check>> {
    let mut pair = Pair::new(device, shape, depth);
    let mut checks = linear::lookups(&mut pair)?;
    checks.extend(linear::products(&mut pair)?);
    checks.extend(linear::second_passes(&mut pair)?);
    checks.extend(attention::checks(&mut pair)?);
    checks.extend(sampling::checks(&mut pair)?);
    Ok(checks)
}

/// Checks each layer's attention and biases, on a device built for `shape` and [`CAPACITY`]. Replaces its KV pool, and
/// reconfigures its last layer.
pub fn layers<D: Device>(device: &mut D, shape: &Shape, layers: &[Layer], depth: Depth) -> Result<Vec<Check>> {
    let mut pair = Pair::new(device, shape, depth);
    let mut checks = Vec::new();
    for layer in layers {
        checks.extend(layers::checks(&mut pair, layer)?);
    }
    Ok(checks)
}

/// The part of [`run`] that checks matrix products.
pub fn products<D: Device>(device: &mut D, shape: &Shape, depth: Depth) -> Result<Vec<Check>> {
    linear::products(&mut Pair::new(device, shape, depth))
}

/// The same at these numbers of rows, which the device must hold as rows and as outputs.
pub fn products_at<D: Device>(device: &mut D, shape: &Shape, row_counts: &[usize]) -> Result<Vec<Check>> {
    let rows = row_counts.iter().copied().fold(0, usize::max);
    let reference = Scalar::new(shape, Capacity { rows, outputs: rows, ..CAPACITY });
    linear::products_at(&mut Pair { reference, ..Pair::new(device, shape, Depth::Thorough) }, row_counts)
}

/// Checks products of so many rows with a mix of adapters, on a device that holds them. Replaces its adapter slots.
pub fn adapters<D: Device>(device: &mut D, shape: &Shape, rows: usize) -> Result<Vec<Check>> {
    let reference = Scalar::new(shape, Capacity { rows, outputs: rows, ..CAPACITY });
    adapters::checks(&mut Pair { reference, ..Pair::new(device, shape, Depth::Thorough) }, rows)
}

/// Checks attention at the lengths of real requests, on a device built for [`LONG_CAPACITY`]. Replaces its KV pool.
pub fn long_attention<D: Device>(device: &mut D, shape: &Shape) -> Result<Vec<Check>> {
    let reference = Scalar::new(shape, LONG_CAPACITY);
    attention::long_checks(&mut Pair { reference, ..Pair::new(device, shape, Depth::Thorough) })
}

/// Holds a device's own encoder against another, on a device built for [`CAPACITY`].
pub fn encoding<D: Device>(
    device: &mut D,
    shape: &Shape,
    ours: &mut dyn Encoder<D>,
    reference: &mut dyn Encoder<D>,
) -> Result<Vec<Check>> {
    encoder::checks(device, shape, ours, reference)
}

struct Pair<'a, D> {
    device: &'a mut D,
    reference: Scalar,
    shape: &'a Shape,
    is_quick: bool,
    rng: Rng,
}

impl<'a, D> Pair<'a, D> {
    fn new(device: &'a mut D, shape: &'a Shape, depth: Depth) -> Self {
        let reference = Scalar::new(shape, CAPACITY);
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
