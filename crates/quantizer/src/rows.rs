//! A flywheel matrix's rows, gathered from the checkpoint tensors that it fuses.

use std::marker::PhantomData;

use mkml_flywheel::layout::TILE_ROWS;
use mkml_flywheel::{MatrixId, QkNorm, Role, Shape};
use mkml_loader::{DecoderTensors, LinearTensors, Tensor};
use mkml_model::encode::FloatRows;

use crate::{Error, Result};

/// Dropping it lets the tensors leave memory.
pub struct Rows<'a> {
    /// Padding included.
    count: usize,
    columns: usize,
    tensors: LinearTensors,
    interleaved: bool,
    weights: PhantomData<&'a DecoderTensors>,
}

/// Where a row comes from.
struct Place {
    projection: usize,
    row: usize,
}

impl<'a> Rows<'a> {
    pub fn new(shape: &Shape, weights: &'a DecoderTensors, id: MatrixId) -> Self {
        let role = id.role();
        Self {
            count: shape.rows(role),
            columns: shape.columns(role),
            tensors: weights.linear(id),
            interleaved: role == Role::GateUp,
            weights: PhantomData,
        }
    }

    /// The weights of the norm before the matrix, or ones.
    pub fn norm(&self) -> Result<Vec<f32>> {
        self.tensors.input_norm.as_ref().map_or_else(|| Ok(vec![1.0; self.columns]), finite_vector)
    }

    /// One for each row, or none.
    pub fn biases(&self) -> Result<Vec<f32>> {
        let biases = self.tensors.biases.iter().map(finite_vector).collect::<Result<Vec<_>>>()?;
        if biases.is_empty() {
            return Ok(Vec::new());
        }
        Ok((0..self.count)
            .map(|row| self.locate(row).map_or(0.0, |place| biases[place.projection][place.row]))
            .collect())
    }

    pub fn qk_norm(&self) -> Result<Option<QkNorm>> {
        let Some(norm) = &self.tensors.qk_norm else { return Ok(None) };
        Ok(Some(QkNorm { query: finite_vector(&norm.query)?, key: finite_vector(&norm.key)? }))
    }

    /// Explains why the weights' squares do not add up to a finite number.
    pub(crate) fn blame(&self) -> Error {
        let mut values = vec![0.0; self.columns];
        let mut largest = 0.0;
        let mut culprit = Place { projection: 0, row: 0 };
        for place in (0..self.count).filter_map(|row| self.locate(row)) {
            let tensor = &self.tensors.weights[place.projection];
            tensor.read(place.row, &mut values);
            if let Err(error) = check_finite(&values, tensor, place.row) {
                return error;
            }
            let magnitude = values.iter().fold(0.0, |most: f32, value| most.max(value.abs()));
            if magnitude > largest {
                largest = magnitude;
                culprit = place;
            }
        }
        let tensor = self.tensors.weights[culprit.projection].name().into();
        Error::Huge { tensor, row: culprit.row, magnitude: largest }
    }

    /// Reads the tensors in from disk.
    pub(crate) fn fetched(self) -> Self {
        self.tensors.weights.iter().for_each(Tensor::fetch);
        self
    }

    fn locate(&self, mut row: usize) -> Option<Place> {
        if self.interleaved {
            let tile = row / TILE_ROWS;
            return Some(Place { projection: tile % 2, row: tile / 2 * TILE_ROWS + row % TILE_ROWS });
        }
        for (projection, tensor) in self.tensors.weights.iter().enumerate() {
            match row.checked_sub(tensor.dims()[0]) {
                Some(later) => row = later,
                None => return Some(Place { projection, row }),
            }
        }
        None
    }
}

impl Drop for Rows<'_> {
    fn drop(&mut self) {
        self.tensors.weights.iter().for_each(Tensor::release);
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
            Some(place) => self.tensors.weights[place.projection].read(place.row, out),
            None => out.fill(0.0),
        }
    }

    fn is_bf16(&self) -> bool {
        self.tensors.weights.iter().all(Tensor::is_bf16)
    }
}

fn finite_vector(tensor: &Tensor) -> Result<Vec<f32>> {
    let values = tensor.to_vec();
    check_finite(&values, tensor, 0)?;
    Ok(values)
}

fn check_finite(values: &[f32], tensor: &Tensor, row: usize) -> Result<()> {
    // A fold has no early exit, and so is vectorized.
    let finite = values.iter().fold(true, |finite, value| finite & value.is_finite());
    if finite { Ok(()) } else { Err(Error::NotFinite { tensor: tensor.name().into(), row }) }
}
