//! Random matrices, for checks and for timing a shape without its weights.

use fastrand::Rng;
use half::bf16;
use mkml_flywheel::layout::{BLOCK_COLUMNS, Header};
use mkml_flywheel::{
    Activation, Architecture, Lora, LowRank, Matrix, MatrixId, Projection, QkNorm, Role, SecondPass, Shape,
};

/// A [`matrix`], with the biases and norms that the architecture gives it.
pub fn model_matrix(rng: &mut Rng, architecture: &Architecture, id: MatrixId, four_bit_rows: usize) -> Matrix<'static> {
    let shape = architecture.shape();
    let mut matrix = matrix(rng, shape, id.role(), four_bit_rows);
    if let MatrixId::Layer(index, role) = id {
        let layer = &architecture.layers()[index];
        if layer.has_bias(role) {
            matrix.biases = floats(rng, shape.rows(role), 1.0).into();
        }
        if layer.qk_norm && role == Role::Qkv {
            matrix.qk_norm = Some(qk_norm(rng, shape));
        }
    }
    matrix
}

/// Weights for a matrix's second pass. They cancel nothing, and weigh as much as the first's, so that a slip shows.
pub fn second_pass(rng: &mut Rng, first: &Matrix) -> SecondPass<'static> {
    let scales = first.scales.iter().rev().copied().collect();
    SecondPass { scales, bytes: bytes(rng, first.rows() * first.columns()).into() }
}

pub(crate) fn qk_norm(rng: &mut Rng, shape: &Shape) -> QkNorm {
    let mut weights = || (0..shape.head_dim).map(|_| 0.5 + rng.f32()).collect();
    QkNorm { query: weights(), key: weights() }
}

/// Uses every legal header and byte, and is scaled so that outputs are about as large as inputs.
pub fn matrix(rng: &mut Rng, shape: &Shape, role: Role, four_bit_rows: usize) -> Matrix<'static> {
    let rows = shape.rows(role);
    let columns = shape.columns(role);
    let legal: Vec<Header> =
        (1..=16).flat_map(|step| (0..64).filter_map(move |zero| Header::new(step, zero))).collect();
    let mut headers = bytes(rng, four_bit_rows * columns / BLOCK_COLUMNS);
    headers.iter_mut().for_each(|byte| *byte = legal[usize::from(*byte) % legal.len()].0);
    let gains: Vec<f32> = (0..columns).map(|_| (0.5 + rng.f32()) * if rng.bool() { 0.125 } else { -0.125 }).collect();
    let scale = 1.0 / (64.0 * (columns as f32).sqrt());
    Matrix {
        lookup_gains: gains.iter().map(|gain| gain * (columns as f32).sqrt()).collect(),
        gains: gains.into(),
        scales: (0..rows).map(|_| (0.5 + rng.f32()) * scale).collect(),
        // GPT-2, the one family with GELU, has a bias on every matrix.
        biases: floats(rng, if shape.activation == Activation::Gelu { rows } else { 0 }, 1.0).into(),
        nibbles: bytes(rng, four_bit_rows * columns / 2).into(),
        headers: headers.into(),
        bytes: bytes(rng, (rows - four_bit_rows) * columns).into(),
        ..Matrix::default()
    }
}

/// A rank of zero leaves a projection out. What it adds to a product is about `change` times as large as the input.
pub fn lora(rng: &mut Rng, shape: &Shape, rank: impl Fn(Projection) -> usize, change: f32) -> Lora {
    let mut factor = |rows: usize, columns: usize, size: f32| {
        let limit = size * (3.0 / columns as f32).sqrt();
        floats(rng, rows * columns, limit).into_iter().map(bf16::from_f32).collect()
    };
    let mut lora = Lora::default();
    for layer in 0..shape.layers {
        for projection in Projection::all().filter(|&projection| rank(projection) > 0) {
            let rank = rank(projection);
            let a = factor(rank, projection.columns(shape), 1.0);
            let b = factor(projection.rows(shape), rank, change);
            lora.insert(layer, projection, LowRank::new(rank, a, b));
        }
    }
    lora
}

/// Evenly spread between `-limit` and `limit`.
pub fn floats(rng: &mut Rng, count: usize, limit: f32) -> Vec<f32> {
    (0..count).map(|_| (2.0 * rng.f32() - 1.0) * limit).collect()
}

fn bytes(rng: &mut Rng, count: usize) -> Vec<u8> {
    let mut bytes = vec![0; count];
    rng.fill(&mut bytes);
    bytes
}
