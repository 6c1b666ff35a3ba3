//! A flywheel matrix's rows, gathered from the checkpoint tensors that it fuses.

use mkml_flywheel::layout::TILE_ROWS;
use mkml_flywheel::{MatrixId, Role, Shape};
use mkml_loader::{Part, Tensor, Weights};
use mkml_model::encode::FloatRows;

use crate::{Error, Result};

/// Dropping it lets the tensors leave memory.
pub struct Rows<'a> {
    /// Padding included.
    count: usize,
    columns: usize,
    tensors: Vec<&'a Tensor>,
    interleaved: bool,
    norm: Option<&'a Tensor>,
}

impl<'a> Rows<'a> {
    pub fn new(shape: &Shape, weights: &'a Weights, id: MatrixId) -> Self {
        let (tensors, norm) = match id {
            MatrixId::Embedding => (vec![&weights.embedding], None),
            MatrixId::Head | MatrixId::Layer(_, Role::Head) => (vec![&weights.head], Some(&weights.final_norm)),
            MatrixId::Layer(layer, role) => {
                let (parts, norm): (&[Part], _) = match role {
                    Role::Qkv => (&[Part::Query, Part::Key, Part::Value], Some(Part::AttentionNorm)),
                    Role::GateUp => (&[Part::Gate, Part::Up], Some(Part::MlpNorm)),
                    Role::AttentionOut => (&[Part::AttentionOut], None),
                    _ => (&[Part::Down], None),
                };
                (
                    parts.iter().map(|&part| weights.part(layer, part)).collect(),
                    norm.map(|norm| weights.part(layer, norm)),
                )
            }
        };
        let role = id.role();
        Self { count: shape.rows(role), columns: shape.columns(role), tensors, interleaved: role == Role::GateUp, norm }
    }

    /// The weights of the norm before the matrix, or ones.
    pub fn norm(&self) -> Result<Vec<f32>> {
        let Some(tensor) = self.norm else { return Ok(vec![1.0; self.columns]) };
        let values = tensor.to_vec();
        check_finite(&values, tensor, 0).map(|()| values)
    }

    /// Explains why the weights' squares do not add up to a finite number.
    pub(crate) fn blame(&self) -> Error {
        let mut values = vec![0.0; self.columns];
        let mut largest = (0.0, 0, self.tensors[0]);
        for (tensor, row) in (0..self.count).filter_map(|row| self.locate(row)) {
            tensor.read(row, &mut values);
            if let Err(error) = check_finite(&values, tensor, row) {
                return error;
            }
            let magnitude = values.iter().fold(0.0, |most: f32, value| most.max(value.abs()));
            largest = if magnitude > largest.0 { (magnitude, row, tensor) } else { largest };
        }
        Error::Huge { tensor: largest.2.name().into(), row: largest.1, magnitude: largest.0 }
    }

    /// Reads the tensors in from disk.
    pub(crate) fn fetched(self) -> Self {
        self.tensors.iter().for_each(|tensor| tensor.fetch());
        self
    }

    fn locate(&self, mut row: usize) -> Option<(&'a Tensor, usize)> {
        if self.interleaved {
            let tile = row / TILE_ROWS;
            return Some((self.tensors[tile % 2], tile / 2 * TILE_ROWS + row % TILE_ROWS));
        }
        for &tensor in &self.tensors {
            match row.checked_sub(tensor.dims()[0]) {
                Some(later) => row = later,
                None => return Some((tensor, row)),
            }
        }
        None
    }
}

impl Drop for Rows<'_> {
    fn drop(&mut self) {
        self.tensors.iter().for_each(|tensor| tensor.release());
    }
}

impl FloatRows for Rows<'_> {
    fn rows(&self) -> usize {
        self.count
    }

    fn columns(&self) -> usize {
        self.columns
    }

    /// Padding reads as zeros.
    fn read(&self, row: usize, out: &mut [f32]) {
        match self.locate(row) {
            Some((tensor, row)) => tensor.read(row, out),
            None => out.fill(0.0),
        }
    }

    fn is_bf16(&self) -> bool {
        self.tensors.iter().all(|tensor| tensor.is_bf16())
    }
}

fn check_finite(values: &[f32], tensor: &Tensor, row: usize) -> Result<()> {
    // A fold has no early exit, and so is vectorized.
    let finite = values.iter().fold(true, |finite, value| finite & value.is_finite());
    if finite { Ok(()) } else { Err(Error::NotFinite { tensor: tensor.name().into(), row }) }
}
