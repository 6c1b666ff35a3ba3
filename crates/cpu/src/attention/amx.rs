//! Attention's product on AMX, which multiplies only bytes. Its sums are the same integers as the vectors'.
//!
//! A 16-bit integer is two signed digits, 256 × high + low. Keys and values are stored as those, in the integer's two
//! bytes. Three products with the left side's digits then give the terms of 1, 256 and 65,536.

use std::ops::Range;

use bytemuck::{Pod, Zeroable};

use super::kv::SIDE;
use super::products::{Operand, Squares, Sums};
use crate::memory::prefetch;
use crate::simd::Simd;
use crate::simd::amx::Tiles;

/// A tile register costs the same for one query as for sixteen, so fewer than these go to the vectors.
pub(super) const FEWEST_QUERIES: usize = 7;

/// Turns each 16-bit integer of at most 32,639 into its digits. A negative low digit borrows from the high one.
#[inline(always)]
pub(super) fn to_digits<S: Simd>(simd: S, integers: S::I) -> S::I {
    let borrowed = simd.and(integers, simd.splat_i16(0x80));
    simd.add_i16(integers, simd.add_i16(borrowed, borrowed))
}

#[inline(always)]
pub(super) fn from_digits<S: Simd>(simd: S, digits: S::I) -> S::I {
    let borrowed = simd.and(digits, simd.splat_i16(0x80));
    simd.sub_i16(digits, simd.add_i16(borrowed, borrowed))
}

/// A product's left side.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(64))]
pub(super) struct Digits {
    /// Facing the right side's low and high digit: low and zero, high and low, zero and high.
    operands: [Operand; 3],
    terms: [Sums; 3],
}

impl Digits {
    #[inline(always)]
    pub fn split<S: Simd>(&mut self, simd: S, left: &Operand, depth: usize, queries: Range<usize>) {
        for (square, lines) in left[..depth].iter().enumerate() {
            for query in queries.clone() {
                for lane in (0..SIDE / 2).step_by(S::LANES) {
                    let digits = to_digits(simd, simd.load_int(&lines[query][lane..]));
                    let low = simd.and(digits, simd.splat_i16(0xff));
                    let swapped = simd.add_i16(simd.shift_right_i16(digits, 8), simd.mul_i16(low, simd.splat_i16(256)));
                    for (operand, bytes) in self.operands.iter_mut().zip([low, swapped, simd.sub_i16(digits, low)]) {
                        simd.store_int(bytes, &mut operand[square][query][lane..]);
                    }
                }
            }
        }
    }

    #[inline(always)]
    pub fn multiply<S: Simd>(&mut self, simd: S, unit: Tiles, queries: Range<usize>, right: &Squares, sums: &mut Sums) {
        self.multiply_half::<0, 6>(unit, right);
        self.multiply_half::<1, 7>(unit, right);
        for query in queries {
            for lane in (0..SIDE).step_by(S::LANES) {
                // The terms may wrap around, but their sum fits.
                let mut sum = simd.splat_i32(0);
                for terms in self.terms.iter().rev() {
                    sum = simd.add_i32(simd.shift_left_i32(sum, 8), simd.load_int(&terms[query][lane..]));
                }
                simd.store_int(sum, &mut sums[query][lane..]);
            }
        }
    }

    /// For 16 of the 32 columns. Tiles 0 to 2 hold the terms, and 3 to 5 the left side.
    #[inline(always)]
    fn multiply_half<const HALF: usize, const RIGHT: usize>(&mut self, unit: Tiles, right: &Squares) {
        let offset = HALF * SIDE / 2 * size_of::<i32>();
        unit.zero::<0>();
        unit.zero::<1>();
        unit.zero::<2>();
        for square in 0..right.depth {
            prefetch(&right.next[square][HALF * SIDE / 4..][..SIDE / 4], 0);
            unit.load::<RIGHT>(right.squares[square], offset);
            unit.load::<3>(&self.operands[0][square], 0);
            unit.dot_signed::<0, 3, RIGHT>();
            unit.load::<4>(&self.operands[1][square], 0);
            unit.dot_signed::<1, 4, RIGHT>();
            unit.load::<5>(&self.operands[2][square], 0);
            unit.dot_signed::<2, 5, RIGHT>();
        }
        unit.store::<0>(&mut self.terms[0], offset);
        unit.store::<1>(&mut self.terms[1], offset);
        unit.store::<2>(&mut self.terms[2], offset);
    }
}
