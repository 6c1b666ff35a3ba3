//! Matrix products and embedding lookup.

use mkml_flywheel::Matrix;
use mkml_flywheel::layout::{TILE_ROWS, hadamard};
use mkml_flywheel::second_pass::{FIRST_SHARE, HEADROOM, OVERSHOOT};
use rayon::prelude::*;

use crate::{Epilogue, TokenId};

/// A matrix as plain rows of int8.
pub struct Dense {
    gains: Vec<f32>,
    lookup_gains: Vec<f32>,
    scales: Vec<f32>,
    biases: Vec<f32>,
    rows: Vec<Vec<i8>>,
    second_pass: Option<Box<Dense>>,
}

impl Dense {
    pub(super) fn new(matrix: &Matrix) -> Self {
        Self {
            gains: matrix.gains.to_vec(),
            lookup_gains: matrix.lookup_gains.to_vec(),
            scales: matrix.scales.to_vec(),
            biases: matrix.biases.to_vec(),
            rows: (0..matrix.rows()).into_par_iter().map(|row| matrix.row(row).collect()).collect(),
            second_pass: matrix.second_matrix().map(|second| Self::new(&second).into()),
        }
    }

    pub(super) fn look_up(&self, token: TokenId, out: &mut [f32]) {
        let row = &self.rows[token as usize];
        let scale = self.scales[token as usize];
        out.iter_mut().zip(row).for_each(|(out, &weight)| *out = f32::from(weight));
        hadamard(out);
        out.iter_mut().zip(&self.lookup_gains).for_each(|(out, gain)| *out *= gain * scale);
    }

    /// With an `epsilon`, the input is RMS-normalized. That changes only the token's scale.
    pub(super) fn multiply(&self, input: &[f32], epsilon: Option<f32>) -> Vec<f32> {
        let (values, scale) = self.scaled(input, epsilon);
        let share = if self.second_pass.is_some() { FIRST_SHARE } else { 1.0 };
        let mut products = self.round_and_multiply(&values, scale * share);
        products.iter_mut().zip(&self.biases).for_each(|(product, bias)| *product += bias);
        products
    }

    /// What a second pass adds to that.
    pub(super) fn multiply_again(&self, input: &[f32], epsilon: Option<f32>) -> Option<Vec<f32>> {
        let second = self.second_pass.as_ref()?;
        let (mut values, scale) = self.scaled(input, epsilon);
        values
            .iter_mut()
            .for_each(|value| *value = (*value + OVERSHOOT * (*value - value.round_ties_even())) * HEADROOM);
        Some(second.round_and_multiply(&values, scale))
    }

    /// The rotated input in units of its scale, and that scale.
    fn scaled(&self, input: &[f32], epsilon: Option<f32>) -> (Vec<f32>, f32) {
        let mut values: Vec<f32> = input.iter().zip(&self.gains).map(|(value, gain)| value * gain).collect();
        hadamard(&mut values);
        let largest = values.iter().fold(0.0f32, |largest, value| largest.max(value.abs()));
        let mut scale = if largest < 1e-30 { 1.0 } else { largest / 127.0 };
        let inverse = 1.0 / scale;
        values.iter_mut().for_each(|value| *value *= inverse);
        if let Some(epsilon) = epsilon {
            scale /= (input.iter().map(|value| value * value).sum::<f32>() / input.len() as f32 + epsilon).sqrt();
        }
        (values, scale)
    }

    fn round_and_multiply(&self, values: &[f32], scale: f32) -> Vec<f32> {
        let quantized: Vec<i8> = values.iter().map(|value| value.round_ties_even() as i8).collect();
        let product = |(row, row_scale): (&Vec<i8>, &f32)| {
            let sum = row.iter().zip(&quantized).map(|(&w, &x)| i32::from(w) * i32::from(x)).fold(0, i32::wrapping_add);
            sum as f32 * (row_scale * scale)
        };
        self.rows.par_iter().zip(&self.scales).with_min_len(256).map(product).collect()
    }
}

/// Puts one token's products where they belong.
pub(super) fn epilogue(products: &[f32], kind: Epilogue, out: &mut [f32]) {
    match kind {
        Epilogue::Add => out.iter_mut().zip(products).for_each(|(out, product)| *out += product),
        Epilogue::Gate => {
            for (index, out) in out.iter_mut().enumerate() {
                let at = 2 * index - index % TILE_ROWS;
                let gate = products[at];
                let up = products[at + TILE_ROWS];
                *out = gate / (1.0 + (-gate).exp()) * up;
            }
        }
        Epilogue::Gelu => {
            let gelu =
                |x: f32| 0.5 * x * (1.0 + ((2.0 / std::f32::consts::PI).sqrt() * (x + 0.044_715 * x.powi(3))).tanh());
            out.iter_mut().zip(products).for_each(|(out, &product)| *out = gelu(product));
        }
        Epilogue::Store => out.copy_from_slice(products),
    }
}
