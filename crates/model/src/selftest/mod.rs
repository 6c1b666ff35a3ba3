//! Holds a device's operations against the scalar reference. Tests and `mkml selftest` share these checks.

mod adapters;
mod attention;
mod harness;
mod layers;
mod linear;
mod quantizer;
mod sampling;

use mkml_flywheel::{Activation, Architecture, Layer, Rotary, Shape};

use self::harness::Pair;
pub use self::harness::{CAPACITY, Check, Depth, LONG_CAPACITY};
pub use self::layers::varied_layers;
use crate::encode::MatrixQuantizer;
use crate::{Capacity, Device, Result, Scalar};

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

/// Holds a device's own quantizer against another, on a device built for [`CAPACITY`].
pub fn encoding<D: Device>(
    device: &mut D,
    ours: &mut dyn MatrixQuantizer<D>,
    reference: &mut dyn MatrixQuantizer<D>,
) -> Result<Vec<Check>> {
    let shape = device.architecture().shape().clone();
    quantizer::checks(device, &shape, ours, reference)
}
