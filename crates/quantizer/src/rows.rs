//! A flywheel matrix's rows, gathered from the checkpoint tensors that it fuses.

use mkml_flywheel::layout::TILE_ROWS;
use mkml_flywheel::{MatrixId, Role};
use mkml_loader::{Checkpoint, Part, Tensor};
use rayon::prelude::*;

use crate::{Error, Result};

pub(crate) struct Rows<'a> {
    /// Padding included.
    pub count: usize,
    pub columns: usize,
    tensors: Vec<&'a Tensor>,
    interleaved: bool,
    norm: Option<&'a Tensor>,
}

impl<'a> Rows<'a> {
    pub fn new(checkpoint: &'a Checkpoint, id: MatrixId) -> Self {
        let Checkpoint { shape, weights, .. } = checkpoint;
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

    /// The weights of the norm before the matrix, if it has one.
    pub fn norm(&self) -> Result<Option<Vec<f32>>> {
        let read = |tensor: &Tensor| {
            let values = tensor.to_vec();
            check_finite(&values, tensor, 0).map(|()| values)
        };
        self.norm.map(read).transpose()
    }

    /// Padding reads as zeros.
    pub fn read(&self, row: usize, out: &mut [f32]) {
        match self.locate(row) {
            Some((tensor, row)) => tensor.read(row, out),
            None => out.fill(0.0),
        }
    }

    /// Also checks that every weight is finite.
    pub fn column_rms(&self) -> Result<Vec<f32>> {
        const RUN: usize = 128;
        let squares = |run: usize| {
            let (mut sums, mut values) = (vec![0.0; self.columns], vec![0.0; self.columns]);
            for (tensor, row) in (run * RUN..self.count.min((run + 1) * RUN)).filter_map(|row| self.locate(row)) {
                tensor.read(row, &mut values);
                check_finite(&values, tensor, row)?;
                sums.iter_mut().zip(&values).for_each(|(sum, &value)| *sum += f64::from(value).powi(2));
            }
            Ok(sums)
        };
        let runs = (0..self.count.div_ceil(RUN)).into_par_iter().map(squares).collect::<Result<Vec<_>>>()?;
        Ok(crate::transform::root_mean(&runs, self.count))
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

fn check_finite(values: &[f32], tensor: &Tensor, row: usize) -> Result<()> {
    // A fold has no early exit, and so is vectorized.
    let finite = values.iter().fold(true, |finite, value| finite & value.is_finite());
    if finite { Ok(()) } else { Err(Error::NotFinite { tensor: tensor.name().into(), row }) }
}
