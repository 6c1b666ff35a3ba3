//! Random matrices, for checks and for timing a shape without its weights.

use fastrand::Rng;
use mkml_flywheel::layout::{BLOCK_COLUMNS, Header};
use mkml_flywheel::{Family, Matrix, Role, Shape};

/// Uses every legal header and byte, and is scaled so that outputs are about as large as inputs.
pub fn matrix(rng: &mut Rng, shape: &Shape, role: Role, four_bit_rows: usize) -> Matrix<'static> {
    let (rows, columns) = (shape.rows(role), shape.columns(role));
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
        biases: floats(rng, if shape.family == Family::Gpt2 { rows } else { 0 }, 1.0).into(),
        nibbles: bytes(rng, four_bit_rows * columns / 2).into(),
        headers: headers.into(),
        bytes: bytes(rng, (rows - four_bit_rows) * columns).into(),
    }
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
