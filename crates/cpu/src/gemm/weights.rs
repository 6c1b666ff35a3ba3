//! A matrix in memory, in the layout of its shard.

use bytemuck::cast_slice;
use mkml_flywheel::layout::{BIAS, BLOCK_COLUMNS, Header, TILE_ROWS};
use mkml_flywheel::{Matrix, layout};
use mkml_model::{Result, TokenId};

use crate::arena::{Arena, Part};
use crate::simd::Simd;

/// Kernels take tiles two at a time, which puts each gate row beside its up row.
pub(super) const PAIR_ROWS: usize = 2 * TILE_ROWS;
/// How far ahead of the kernels weights are fetched.
pub(super) const PREFETCH_BYTES: usize = 2048;

/// Four columns of a tile's rows.
pub(super) type Quad = [u8; 4 * TILE_ROWS];
pub(super) type Headers = [u8; TILE_ROWS];

pub struct CpuMatrix {
    pub(super) gains: Vec<f32>,
    pub(super) scales: Vec<f32>,
    pub(super) biases: Vec<f32>,
    pub(super) pass: Pass,
    lookup_gains: Vec<f32>,
    four_bit_rows: usize,
    nibbles: Part,
    headers: Part,
    bytes: Part,
}

pub(super) enum Pass {
    Only,
    First { second: Box<CpuMatrix> },
    Second,
}

/// A tile's blocks of 32 columns, for each of two tiles.
#[derive(Clone, Copy)]
pub(super) enum Pair<'a> {
    Nibbles([(&'a [[Quad; 4]], &'a [Headers]); 2]),
    Bytes([&'a [[Quad; 8]]; 2]),
}

impl<'a> Pair<'a> {
    #[inline(always)]
    pub fn of_bytes(bytes: &'a [u8]) -> Self {
        Self::Bytes(halves(bytes))
    }

    /// Without its headers.
    #[inline(always)]
    pub fn first_tile(self) -> &'a [Quad] {
        match self {
            Self::Nibbles([(blocks, _), _]) => blocks.as_flattened(),
            Self::Bytes([blocks, _]) => blocks.as_flattened(),
        }
    }
}

#[inline(always)]
fn halves<T: bytemuck::Pod>(bytes: &[u8]) -> [&[T]; 2] {
    let (first, second) = bytes.split_at(bytes.len() / 2);
    [cast_slice(first), cast_slice(second)]
}

impl CpuMatrix {
    pub(super) fn new(arena: &mut Arena, matrix: &Matrix) -> Result<Self> {
        let pass = match matrix.second_matrix() {
            Some(second) => Pass::First { second: Self { pass: Pass::Second, ..Self::new(arena, &second)? }.into() },
            None => Pass::Only,
        };
        Ok(Self {
            gains: matrix.gains.to_vec(),
            scales: matrix.scales.to_vec(),
            biases: matrix.biases.to_vec(),
            pass,
            lookup_gains: matrix.lookup_gains.to_vec(),
            four_bit_rows: matrix.four_bit_rows(),
            nibbles: arena.copy(&matrix.nibbles)?,
            headers: arena.copy(&matrix.headers)?,
            bytes: arena.copy(&matrix.bytes)?,
        })
    }

    pub(crate) fn second_pass(&self) -> Option<&Self> {
        if let Pass::First { second } = &self.pass { Some(second) } else { None }
    }

    pub(super) fn has_eight_bit_rows(&self) -> bool {
        !self.bytes.is_empty()
    }

    #[inline(always)]
    pub(super) fn pair(&self, index: usize) -> Pair<'_> {
        let row = index * PAIR_ROWS;
        let columns = self.gains.len();
        let start = row * columns;
        let len = PAIR_ROWS * columns;
        if row >= self.four_bit_rows {
            return Pair::of_bytes(&self.bytes[start - self.four_bit_rows * columns..][..len]);
        }
        let nibbles = halves(&self.nibbles[start / 2..][..len / 2]);
        let headers = halves(&self.headers[start / BLOCK_COLUMNS..][..len / BLOCK_COLUMNS]);
        Pair::Nibbles([(nibbles[0], headers[0]), (nibbles[1], headers[1])])
    }

    /// Tables are 8-bit throughout.
    pub(crate) fn look_up(&self, token: TokenId, out: &mut [f32]) {
        let (token, row) = (token as usize, token as usize % TILE_ROWS);
        let tile = &self.bytes[(token - row) * out.len()..];
        for (column, out) in out.iter_mut().enumerate() {
            *out = (i32::from(tile[layout::byte_offset(row, column)]) - BIAS) as f32;
        }
        layout::hadamard(out);
        out.iter_mut().zip(&self.lookup_gains).for_each(|(out, gain)| *out *= gain * self.scales[token]);
    }
}

/// Each row's step, and the biased weight that nibble 0 stands for, in both halves of its lane.
#[inline(always)]
pub(super) fn decode_headers<S: Simd>(simd: S, headers: &[u8]) -> (S::I, S::I) {
    let header = simd.widen_u8(headers);
    let header = simd.add_i32(header, simd.shift_left_i32(header, 16));
    let step = simd.add_i16(simd.and(header, simd.splat_i16(15)), simd.splat_i16(1));
    let zero = simd.add_i16(simd.shift_right_i16(header, 4), simd.splat_i16(Header::MIN_ZERO as i16));
    (step, simd.sub_i16(simd.splat_i16(BIAS as i16), simd.shift_right_i16(simd.mul_i16(step, zero), 2)))
}

/// The low nibbles and the high nibbles, a byte each.
#[inline(always)]
pub(super) fn split_nibbles<S: Simd>(simd: S, packed: &[u8]) -> [S::I; 2] {
    let packed = simd.load_int(packed);
    let mask = simd.splat_i16(0x0f0f);
    [simd.and(packed, mask), simd.and(simd.shift_right_i16(packed, 4), mask)]
}
