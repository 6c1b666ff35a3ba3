//! The vector operations that kernels are written in.

use std::f32::consts::{LN_2, LOG2_E};

use bytemuck::Pod;

/// Defines methods that are one expression of intrinsics.
macro_rules! intrinsics {
    ($(fn $name:ident($($argument:ident: $kind:ty),*) -> $result:ty = $body:expr;)*) => {$(
        #[inline(always)]
        fn $name(self, $($argument: $kind),*) -> $result {
            // SAFETY: `self` exists only where the instructions do, and pointers come from slices cut to length.
            unsafe { $body }
        }
    )*};
}
pub(super) use intrinsics;

/// Holding a value of this type proves that its instructions can run.
pub(crate) trait Simd: Copy {
    /// 32-bit lanes in a vector.
    const LANES: usize;
    type F: Copy;
    type I: Copy;

    /// Runs `kernel` with the instructions enabled.
    fn enter<R>(self, kernel: impl FnOnce() -> R) -> R;

    fn splat(self, value: f32) -> Self::F;
    fn add(self, a: Self::F, b: Self::F) -> Self::F;
    fn sub(self, a: Self::F, b: Self::F) -> Self::F;
    fn mul(self, a: Self::F, b: Self::F) -> Self::F;
    fn div(self, a: Self::F, b: Self::F) -> Self::F;
    /// `a × b + c`
    fn fma(self, a: Self::F, b: Self::F, c: Self::F) -> Self::F;
    /// Gives `b` if either is NaN, as does [`min`](Self::min).
    fn max(self, a: Self::F, b: Self::F) -> Self::F;
    fn min(self, a: Self::F, b: Self::F) -> Self::F;
    /// A bit for each lane in which `a > b`.
    fn greater(self, a: Self::F, b: Self::F) -> u32;
    /// Exchanges each lane `i` with lane `i ^ stride`. The stride is a power of two below `LANES`.
    fn swap(self, value: Self::F, stride: usize) -> Self::F;
    fn first_lane(self, value: Self::F) -> f32;
    fn int_bits(self, value: Self::F) -> Self::I;
    fn float_bits(self, value: Self::I) -> Self::F;

    /// To the nearest, ties to even.
    fn round(self, value: Self::F) -> Self::I;
    /// To the nearest f16, ties to even.
    fn round_to_f16(self, value: Self::F) -> Self::F;
    fn to_float(self, value: Self::I) -> Self::F;
    fn splat_i32(self, value: i32) -> Self::I;
    /// A byte into each 32-bit lane.
    fn widen_u8(self, from: &[u8]) -> Self::I;
    fn store_i8(self, value: Self::I, to: &mut [i8]);
    /// Saturates.
    fn store_i16(self, value: Self::I, to: &mut [i16]);
    fn and(self, a: Self::I, b: Self::I) -> Self::I;
    fn add_i16(self, a: Self::I, b: Self::I) -> Self::I;
    fn sub_i16(self, a: Self::I, b: Self::I) -> Self::I;
    fn mul_i16(self, a: Self::I, b: Self::I) -> Self::I;
    fn shift_right_i16(self, value: Self::I, bits: i32) -> Self::I;
    fn add_i32(self, a: Self::I, b: Self::I) -> Self::I;
    fn sub_i32(self, a: Self::I, b: Self::I) -> Self::I;
    fn shift_left_i32(self, value: Self::I, bits: i32) -> Self::I;
    /// Sums of two neighbouring `u8 × i8` products, saturated to i16.
    fn pair_sums_i8(self, unsigned: Self::I, signed: Self::I) -> Self::I;
    /// Sums of two neighbouring `i16 × i16` products.
    fn pair_sums_i16(self, a: Self::I, b: Self::I) -> Self::I;
    /// Adds four neighbouring `u8 × i8` products to each lane.
    fn dot(self, sum: Self::I, unsigned: Self::I, signed: Self::I) -> Self::I;

    /// Adds two neighbouring `i16 × i16` products to each lane.
    #[inline(always)]
    fn dot_i16(self, sum: Self::I, a: Self::I, b: Self::I) -> Self::I {
        self.pin(self.add_i32(sum, self.pair_sums_i16(a, b)))
    }

    /// Does nothing, but keeps the compiler from regrouping the sums that lead to `value`.
    #[inline(always)]
    fn pin(self, value: Self::I) -> Self::I {
        value
    }

    /// [`dot`](Self::dot), if no two neighbouring products add up to more than i16 holds.
    #[inline(always)]
    fn saturating_dot(self, sum: Self::I, unsigned: Self::I, signed: Self::I) -> Self::I {
        self.add_i32(sum, self.pair_sums_i16(self.pair_sums_i8(unsigned, signed), self.splat_i16(1)))
    }

    /// [`dot`](Self::dot) without VNNI. One product of each pair is masked away, so that nothing saturates.
    #[inline(always)]
    fn dot_in_halves(self, mut sum: Self::I, unsigned: Self::I, signed: Self::I) -> Self::I {
        for mask in [0x00ff_00ff, !0x00ff_00ff] {
            sum = self.saturating_dot(sum, self.and(unsigned, self.splat_i32(mask)), signed);
        }
        sum
    }

    #[inline(always)]
    fn splat_i16(self, value: i16) -> Self::I {
        self.splat_i32(i32::from(value) * 0x1_0001)
    }

    #[inline(always)]
    fn load(self, from: &[f32]) -> Self::F {
        self.float_bits(self.load_int(from))
    }

    #[inline(always)]
    fn store(self, value: Self::F, to: &mut [f32]) {
        self.store_int(self.int_bits(value), to);
    }

    #[inline(always)]
    fn load_int<T: Pod>(self, from: &[T]) -> Self::I {
        // SAFETY: the slice is cut to a vector's length, and any bits make a vector.
        unsafe { from[..size_of::<Self::I>() / size_of::<T>()].as_ptr().cast::<Self::I>().read_unaligned() }
    }

    #[inline(always)]
    fn store_int<T: Pod>(self, value: Self::I, to: &mut [T]) {
        // SAFETY: the slice is cut to a vector's length, and any bits make a `T`.
        unsafe { to[..size_of::<Self::I>() / size_of::<T>()].as_mut_ptr().cast::<Self::I>().write_unaligned(value) }
    }

    #[inline(always)]
    fn abs(self, value: Self::F) -> Self::F {
        self.float_bits(self.and(self.int_bits(value), self.splat_i32(i32::MAX)))
    }

    #[inline(always)]
    fn sum_lanes(self, mut value: Self::F) -> f32 {
        for level in 0..Self::LANES.ilog2() {
            value = self.add(value, self.swap(value, 1 << level));
        }
        self.first_lane(value)
    }

    /// In every lane.
    #[inline(always)]
    fn max_of_lanes(self, mut value: Self::F) -> Self::F {
        for level in 0..Self::LANES.ilog2() {
            value = self.max(value, self.swap(value, 1 << level));
        }
        value
    }

    #[inline(always)]
    fn max_lane(self, value: Self::F) -> f32 {
        self.first_lane(self.max_of_lanes(value))
    }

    /// `2^x`, within about 2e-7. Exactly zero from -127 down, so masked keys add nothing.
    #[inline(always)]
    fn exp2(self, x: Self::F) -> Self::F {
        self.exp2_to_degree(self.min(self.splat(126.0), x), 6)
    }

    /// The same, for `x` up to 126. Degree 4 is within 6e-5.
    #[inline(always)]
    fn exp2_to_degree(self, x: Self::F, degree: usize) -> Self::F {
        // Adding this rounds to an integer, and leaves its biased exponent in the low bits.
        const SHIFTER: f32 = 12_582_912.0 + 127.0;
        const TAYLOR: [f32; 7] = {
            let (mut terms, mut n) = ([1.0; 7], 1);
            while n < terms.len() {
                terms[n] = terms[n - 1] * LN_2 / n as f32;
                n += 1;
            }
            terms
        };
        let x = self.max(self.splat(-127.0), x);
        let shifted = self.add(x, self.splat(SHIFTER));
        let fraction = self.sub(x, self.sub(shifted, self.splat(SHIFTER)));
        let mut sum = self.splat(TAYLOR[degree]);
        for n in (0..degree).rev() {
            sum = self.fma(sum, fraction, self.splat(TAYLOR[n]));
        }
        self.mul(sum, self.float_bits(self.shift_left_i32(self.int_bits(shifted), 23)))
    }

    #[inline(always)]
    fn exp(self, x: Self::F) -> Self::F {
        self.exp2(self.mul(x, self.splat(LOG2_E)))
    }
}
