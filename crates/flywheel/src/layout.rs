//! Where each weight sits in a tile, and what a 4-bit header means.
//!
//! A tile is 16 rows. Its unit is a *quad*: 4 columns of each row, 64 bytes. That is one VNNI operand,
//! and four quads are the A fragments of half an `mma.m16n8k32`.

use std::ops::RangeInclusive;

pub const TILE_ROWS: usize = 16;
/// Row counts, and the boundary between 4-bit and 8-bit rows, are multiples of this.
pub const ROW_MULTIPLE: usize = 64;
/// Columns that share a header.
pub const BLOCK_COLUMNS: usize = 32;
/// Width of the rotation. Row lengths are multiples of it.
pub const HADAMARD: usize = 64;
/// The longest row whose `u8 × i8` sum cannot overflow `i32`.
pub(crate) const MAX_COLUMNS: usize = 65_536;
/// Added to every weight, since `vpdpbusd` needs one unsigned operand.
pub const BIAS: i32 = 128;

const QUAD_BYTES: usize = 4 * TILE_ROWS;

/// Offset of an 8-bit weight in its tile.
#[inline]
pub fn byte_offset(row: usize, column: usize) -> usize {
    column / 4 * QUAD_BYTES + row * 4 + column % 4
}

/// Offset and shift of a 4-bit weight in its tile. Low nibbles hold the first half of a block.
#[inline]
pub(crate) fn nibble_offset(row: usize, column: usize) -> (usize, u32) {
    let (block, within) = (column / BLOCK_COLUMNS, column % BLOCK_COLUMNS);
    (byte_offset(row, block * 16 + within % 16), if within < 16 { 0 } else { 4 })
}

/// Offset of a weight's header among its tile's headers.
#[inline]
pub(crate) fn header_offset(row: usize, column: usize) -> usize {
    column / BLOCK_COLUMNS * TILE_ROWS + row
}

/// Maps the nibbles of one block onto 16 evenly spaced int8 values.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Header(pub u8);

impl Header {
    /// The lowest zero point, in quarters of a step.
    pub const MIN_ZERO: i32 = 23;

    /// The zero points at which all of a step's weights fit int8.
    #[inline]
    pub fn zero_points(step: i32) -> RangeInclusive<i32> {
        match step {
            14 => 24..=36,
            15 => 27..=34,
            16 => 29..=32,
            _ => Self::MIN_ZERO..=Self::MIN_ZERO + 15,
        }
    }

    /// `None` unless the step is from 1 to 16, and the zero point is one of its own.
    #[inline]
    pub fn new(step: i32, zero: i32) -> Option<Self> {
        let legal = (1..=16).contains(&step) && Self::zero_points(step).contains(&zero);
        legal.then(|| Self(((step - 1) | (zero - Self::MIN_ZERO) << 4) as u8))
    }

    pub fn step(self) -> i32 {
        i32::from(self.0 & 15) + 1
    }

    pub fn weight(self, nibble: u8) -> i32 {
        let zero = i32::from(self.0 >> 4) + Self::MIN_ZERO;
        self.step() * i32::from(nibble) - self.step() * zero / 4
    }
}

/// The unnormalized Walsh-Hadamard transform of each 64 values.
///
/// Every device adds in this order, narrowest stride first, and so gets the same bits.
#[inline(always)]
pub fn hadamard(values: &mut [f32]) {
    #[inline(always)]
    fn butterflies<const STRIDE: usize>(group: &mut [f32; HADAMARD]) {
        // With the same sum in every lane, even the narrow strides are vectorized.
        let old = *group;
        for (index, value) in group.iter_mut().enumerate() {
            *value = old[index ^ STRIDE] + if index & STRIDE == 0 { old[index] } else { -old[index] };
        }
    }
    for group in values.as_chunks_mut().0 {
        butterflies::<1>(group);
        butterflies::<2>(group);
        butterflies::<4>(group);
        butterflies::<8>(group);
        butterflies::<16>(group);
        butterflies::<32>(group);
    }
}
