//! A matrix with the norms around it, which is the unit that a folder stores and verifies.

use std::borrow::Cow;

use bytemuck::cast_slice;
use safetensors::Dtype;
use xxhash_rust::xxh3::Xxh3;

use crate::matrix::Tensor;
use crate::{Architecture, Matrix, MatrixId, Role};

#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Linear<'a> {
    pub matrix: Matrix<'a>,
    /// The weights of the norm before the matrix. Its gains include them, so running it does not need them. Empty if
    /// there is no norm, and in format 1.
    pub input_norm: Cow<'a, [f32]>,
    /// Follows the QKV matrix of a layer that has one.
    pub qk_norm: Option<QkNorm>,
    /// 8-bit weights with the same gains, whose product cancels most of the matrix's rounding error and its input's. The
    /// matrix is whole without them.
    pub second_pass: Option<Matrix<'a>>,
}

/// The weights of the RMSNorm of queries, and of keys. All heads share them.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct QkNorm {
    pub query: Vec<f32>,
    pub key: Vec<f32>,
}

impl QkNorm {
    pub fn new(query: Vec<f32>, key: Vec<f32>) -> Self {
        Self { query, key }
    }
}

impl<'a> From<Matrix<'a>> for Linear<'a> {
    fn from(matrix: Matrix<'a>) -> Self {
        Self { matrix, ..Self::default() }
    }
}

impl Linear<'_> {
    /// Whether it has all that the architecture gives this matrix, at the right lengths. Kernels rely on this.
    pub(crate) fn fits(&self, architecture: &Architecture, id: MatrixId) -> bool {
        let shape = architecture.shape();
        let matrix = &self.matrix;
        let layer = if let MatrixId::Layer(layer, _) = id { architecture.layers().get(layer) } else { None };
        let needs_biases = layer.is_some_and(|layer| layer.has_bias(id.role()));
        let needs_qk_norm = layer.is_some_and(|layer| layer.qk_norm) && id.role() == Role::Qkv;
        let qk_norm_fits = match &self.qk_norm {
            Some(norm) => needs_qk_norm && [norm.query.len(), norm.key.len()] == [shape.head_dim; 2],
            None => !needs_qk_norm,
        };
        let second_pass_fits = self.second_pass.as_ref().is_none_or(|second| {
            id.role().allows_second_pass() && second.has_dimensions(matrix.rows(), shape.columns(id.role()))
        });
        let can_be_looked_up = !matrix.lookup_gains.is_empty() && matrix.nibbles.is_empty();
        matrix.has_dimensions(shape.rows(id.role()), shape.columns(id.role()))
            && (can_be_looked_up || !id.is_table(shape))
            && (!matrix.biases.is_empty() || !needs_biases)
            && [0, matrix.columns()].contains(&self.input_norm.len())
            && qk_norm_fits
            && second_pass_fits
    }

    /// What a shard holds of it, in the order of its checksum.
    pub(crate) fn tensors(&self) -> Vec<Tensor<'_>> {
        let mut norms = vec![("input_norm", &*self.input_norm)];
        if let Some(QkNorm { query, key }) = &self.qk_norm {
            norms.extend([("query_norm", &query[..]), ("key_norm", &key[..])]);
        }
        let mut tensors = Vec::from(self.matrix.tensors());
        for (suffix, values) in norms {
            tensors.push(Tensor { suffix, dtype: Dtype::F32, shape: vec![values.len()], data: cast_slice(values) });
        }
        if let Some(second) = &self.second_pass {
            tensors.extend(second.tensors().into_iter().filter_map(|tensor| match tensor.suffix {
                "scales" => Some(Tensor { suffix: "second_scales", ..tensor }),
                "bytes" => Some(Tensor { suffix: "second_bytes", ..tensor }),
                _ => None,
            }));
        }
        tensors.retain(|tensor| !tensor.data.is_empty());
        tensors
    }

    pub(crate) fn size_bytes(&self) -> usize {
        self.tensors().iter().map(|tensor| tensor.data.len()).sum()
    }

    pub(crate) fn checksum(&self) -> String {
        let mut hash = Xxh3::new();
        self.tensors().iter().for_each(|tensor| hash.update(tensor.data));
        format!("{:032x}", hash.digest128())
    }
}
