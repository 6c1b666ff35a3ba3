//! A quantized matrix with the norms around it, which is the unit that a folder stores and a device loads.

use std::borrow::Cow;
use std::fmt;

use bytemuck::cast_slice;
use safetensors::Dtype;
use xxhash_rust::xxh3::Xxh3;

use crate::layout::{self, BIAS, BLOCK_COLUMNS, Header, TILE_ROWS};
use crate::{Architecture, Role, Shape};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MatrixId {
    /// Absent when the head is tied.
    Embedding,
    Layer(usize, Role),
    Head,
}

impl MatrixId {
    /// A model's matrices, in the order of use.
    pub fn all(shape: &Shape) -> impl Iterator<Item = Self> + use<> {
        let layers = (0..shape.layers).flat_map(|layer| Role::LAYER.map(|role| Self::Layer(layer, role)));
        (!shape.tied_head).then_some(Self::Embedding).into_iter().chain(layers).chain([Self::Head])
    }

    /// The head, or a layer's matrix.
    pub fn of(role: Role, layer: usize) -> Self {
        if role == Role::Head { Self::Head } else { Self::Layer(layer, role) }
    }

    pub fn layer(self) -> Option<usize> {
        if let Self::Layer(layer, _) = self { Some(layer) } else { None }
    }

    /// An embedding table has the dimensions of the head.
    pub fn role(self) -> Role {
        match self {
            Self::Layer(_, role) => role,
            Self::Embedding | Self::Head => Role::Head,
        }
    }

    /// Whether tokens are looked up in this matrix.
    pub fn is_table(self, shape: &Shape) -> bool {
        self == if shape.tied_head { Self::Head } else { Self::Embedding }
    }
}

impl fmt::Display for MatrixId {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Embedding => write!(f, "embedding"),
            Self::Layer(layer, role) => write!(f, "layers.{layer}.{role}"),
            Self::Head => write!(f, "head"),
        }
    }
}

/// The leading rows are 4-bit and the rest 8-bit; either range may be empty.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Matrix<'a> {
    /// Multiplies each input channel before the rotation.
    pub gains: Cow<'a, [f32]>,
    /// Multiplies a rotated row to give a token's embedding. Empty unless the matrix is a table.
    pub lookup_gains: Cow<'a, [f32]>,
    /// One for each row.
    pub scales: Cow<'a, [f32]>,
    /// Added to each row's product. Empty if there are none.
    pub biases: Cow<'a, [f32]>,
    pub nibbles: Cow<'a, [u8]>,
    pub headers: Cow<'a, [u8]>,
    pub bytes: Cow<'a, [u8]>,
    /// The weights of the norm before the matrix, for adapters: the gains include them already. Empty if there is no
    /// norm, and in format 1.
    pub input_norm: Cow<'a, [f32]>,
    /// Follows the QKV matrix of a layer that has one.
    pub qk_norm: Option<QkNorm>,
    pub second_pass: Option<SecondPass<'a>>,
}

/// 8-bit weights with a matrix's gains, whose product cancels most of that matrix's rounding error and its input's.
#[derive(Clone, Debug, PartialEq)]
pub struct SecondPass<'a> {
    pub scales: Cow<'a, [f32]>,
    pub bytes: Cow<'a, [u8]>,
}

/// The weights of the RMSNorm of queries, and of keys. All heads share them.
#[derive(Clone, Debug, PartialEq)]
pub struct QkNorm {
    pub query: Vec<f32>,
    pub key: Vec<f32>,
}

/// One of a matrix's fields, as a shard stores it.
pub(crate) struct Tensor<'a> {
    pub suffix: &'static str,
    pub dtype: Dtype,
    pub shape: Vec<usize>,
    pub data: &'a [u8],
}

impl Matrix<'_> {
    pub fn rows(&self) -> usize {
        self.scales.len()
    }

    pub fn columns(&self) -> usize {
        self.gains.len()
    }

    pub fn four_bit_rows(&self) -> usize {
        2 * self.nibbles.len() / self.columns()
    }

    pub fn size_bytes(&self) -> usize {
        self.tensors().iter().map(|tensor| tensor.data.len()).sum()
    }

    /// The second pass, as a matrix of its own.
    pub fn second_matrix(&self) -> Option<Matrix<'_>> {
        let SecondPass { scales, bytes } = self.second_pass.as_ref()?;
        Some(Matrix {
            gains: (*self.gains).into(),
            scales: (**scales).into(),
            bytes: (**bytes).into(),
            ..Matrix::default()
        })
    }

    /// Whether the matrix has all that the architecture gives it, at the right lengths. Kernels rely on this.
    pub(crate) fn fits(&self, architecture: &Architecture, id: MatrixId) -> bool {
        let shape = architecture.shape();
        let role = id.role();
        let layer = id.layer().and_then(|layer| architecture.layers().get(layer));
        let needs_biases = layer.is_some_and(|layer| layer.has_bias(role));
        let needs_qk_norm = layer.is_some_and(|layer| layer.qk_norm) && role == Role::Qkv;
        let qk_norm_lengths = self.qk_norm.as_ref().map(|norm| [norm.query.len(), norm.key.len()]);
        let has_dimensions = |matrix: &Matrix| matrix.has_dimensions(shape.rows(role), shape.columns(role));
        let can_be_looked_up = !self.lookup_gains.is_empty() && self.nibbles.is_empty();
        has_dimensions(self)
            && (can_be_looked_up || !id.is_table(shape))
            && (!self.biases.is_empty() || !needs_biases)
            && [0, self.columns()].contains(&self.input_norm.len())
            && qk_norm_lengths == needs_qk_norm.then_some([shape.head_dim; 2])
            && self.second_matrix().is_none_or(|second| role.may_store_second_pass() && has_dimensions(&second))
    }

    /// Whether the fields' lengths agree with each other.
    fn has_dimensions(&self, rows: usize, columns: usize) -> bool {
        let narrow = 2 * self.nibbles.len() / columns;
        (self.rows(), self.columns()) == (rows, columns)
            && [0, columns].contains(&self.lookup_gains.len())
            && [0, rows].contains(&self.biases.len())
            && narrow.is_multiple_of(layout::ROW_MULTIPLE)
            && 2 * self.nibbles.len() == narrow * columns
            && self.headers.len() * BLOCK_COLUMNS == narrow * columns
            && self.bytes.len() + narrow * columns == rows * columns
    }

    /// A row's integer weights.
    pub fn row(&self, row: usize) -> impl Iterator<Item = i8> {
        let columns = self.columns();
        let narrow = self.four_bit_rows();
        let first = row - row % TILE_ROWS;
        let row = row % TILE_ROWS;
        (0..columns).map(move |column| {
            if first < narrow {
                let (offset, shift) = layout::nibble_offset(row, column);
                let header = self.headers[first * columns / BLOCK_COLUMNS + layout::header_offset(row, column)];
                Header(header).weight(self.nibbles[first * columns / 2 + offset] >> shift & 15) as i8
            } else {
                (i32::from(self.bytes[(first - narrow) * columns + layout::byte_offset(row, column)]) - BIAS) as i8
            }
        })
    }

    /// What a shard holds of the matrix, in the order of its checksum.
    pub(crate) fn tensors(&self) -> Vec<Tensor<'_>> {
        let columns = self.columns();
        let blocks = columns / BLOCK_COLUMNS;
        let narrow = self.four_bit_rows() / TILE_ROWS;
        let wide = self.rows() / TILE_ROWS - narrow;
        let tensor = |suffix, dtype, shape: &[usize], data| Tensor { suffix, dtype, shape: shape.into(), data };
        let mut tensors = vec![
            tensor("gains", Dtype::F32, &[columns], cast_slice(&self.gains)),
            tensor("lookup_gains", Dtype::F32, &[columns], cast_slice(&self.lookup_gains)),
            tensor("scales", Dtype::F32, &[self.rows()], cast_slice(&self.scales)),
            tensor("nibbles", Dtype::U8, &[narrow, blocks, 4, TILE_ROWS, 4], &self.nibbles),
            tensor("headers", Dtype::U8, &[narrow, blocks, TILE_ROWS], &self.headers),
            tensor("bytes", Dtype::U8, &[wide, columns / 4, TILE_ROWS, 4], &self.bytes),
            tensor("biases", Dtype::F32, &[self.rows()], cast_slice(&self.biases)),
            tensor("input_norm", Dtype::F32, &[columns], cast_slice(&self.input_norm)),
        ];
        if let Some(QkNorm { query, key }) = &self.qk_norm {
            tensors.push(tensor("query_norm", Dtype::F32, &[query.len()], cast_slice(query)));
            tensors.push(tensor("key_norm", Dtype::F32, &[key.len()], cast_slice(key)));
        }
        if let Some(SecondPass { scales, bytes }) = &self.second_pass {
            tensors.push(tensor("second_scales", Dtype::F32, &[scales.len()], cast_slice(scales)));
            let tiles = bytes.len() / columns / TILE_ROWS;
            tensors.push(tensor("second_bytes", Dtype::U8, &[tiles, columns / 4, TILE_ROWS, 4], bytes));
        }
        tensors.retain(|tensor| !tensor.data.is_empty());
        tensors
    }

    pub(crate) fn checksum(&self) -> String {
        let mut hash = Xxh3::new();
        self.tensors().iter().for_each(|tensor| hash.update(tensor.data));
        format!("{:032x}", hash.digest128())
    }
}
