use std::arch::asm;
use std::arch::x86_64::*;

use super::Simd;
use super::operations::intrinsics;

#[derive(Clone, Copy)]
pub(crate) struct Avx2(());

impl Avx2 {
    pub fn detect() -> Option<Self> {
        (is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma") && is_x86_feature_detected!("f16c"))
            .then_some(Self(()))
    }
}

type F = __m256;
type I = __m256i;

impl Simd for Avx2 {
    const LANES: usize = 8;
    type F = F;
    type I = I;

    #[inline(always)]
    fn enter<R>(self, kernel: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "avx2,fma,f16c")]
        fn enabled<R>(kernel: impl FnOnce() -> R) -> R {
            kernel()
        }
        // SAFETY: `detect` found these features.
        unsafe { enabled(kernel) }
    }

    #[inline(always)]
    fn dot(self, sum: I, unsigned: I, signed: I) -> I {
        self.dot_in_halves(sum, unsigned, signed)
    }

    intrinsics! {
        fn splat(value: f32) -> F = _mm256_set1_ps(value);
        fn add(a: F, b: F) -> F = _mm256_add_ps(a, b);
        fn sub(a: F, b: F) -> F = _mm256_sub_ps(a, b);
        fn mul(a: F, b: F) -> F = _mm256_mul_ps(a, b);
        fn div(a: F, b: F) -> F = _mm256_div_ps(a, b);
        fn fma(a: F, b: F, c: F) -> F = _mm256_fmadd_ps(a, b, c);
        fn max(a: F, b: F) -> F = _mm256_max_ps(a, b);
        fn min(a: F, b: F) -> F = _mm256_min_ps(a, b);
        fn greater(a: F, b: F) -> u32 = _mm256_movemask_ps(_mm256_cmp_ps::<_CMP_GT_OQ>(a, b)) as u32;
        fn swap(value: F, stride: usize) -> F = match stride {
            1 => _mm256_permute_ps::<0b10_11_00_01>(value),
            2 => _mm256_permute_ps::<0b01_00_11_10>(value),
            _ => _mm256_permute2f128_ps::<1>(value, value),
        };
        fn first_lane(value: F) -> f32 = _mm256_cvtss_f32(value);
        fn int_bits(value: F) -> I = _mm256_castps_si256(value);
        fn float_bits(value: I) -> F = _mm256_castsi256_ps(value);
        fn round(value: F) -> I = _mm256_cvtps_epi32(value);
        fn round_to_f16(value: F) -> F = _mm256_cvtph_ps(_mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(value));
        fn to_float(value: I) -> F = _mm256_cvtepi32_ps(value);
        fn splat_i32(value: i32) -> I = _mm256_set1_epi32(value);
        fn widen_u8(from: &[u8]) -> I = _mm256_cvtepu8_epi32(_mm_loadl_epi64(from[..8].as_ptr().cast()));
        fn store_i8(value: I, to: &mut [i8]) -> () = {
            let halves = _mm_packs_epi32(_mm256_castsi256_si128(value), _mm256_extracti128_si256::<1>(value));
            _mm_storel_epi64(to[..8].as_mut_ptr().cast(), _mm_packs_epi16(halves, halves))
        };
        fn store_i16(value: I, to: &mut [i16]) -> () = {
            let halves = _mm_packs_epi32(_mm256_castsi256_si128(value), _mm256_extracti128_si256::<1>(value));
            _mm_storeu_si128(to[..8].as_mut_ptr().cast(), halves)
        };
        fn and(a: I, b: I) -> I = _mm256_and_si256(a, b);
        fn add_i16(a: I, b: I) -> I = _mm256_add_epi16(a, b);
        fn sub_i16(a: I, b: I) -> I = _mm256_sub_epi16(a, b);
        fn mul_i16(a: I, b: I) -> I = _mm256_mullo_epi16(a, b);
        fn shift_right_i16(value: I, bits: i32) -> I = _mm256_srl_epi16(value, _mm_cvtsi32_si128(bits));
        fn add_i32(a: I, b: I) -> I = _mm256_add_epi32(a, b);
        fn sub_i32(a: I, b: I) -> I = _mm256_sub_epi32(a, b);
        fn pin(value: I) -> I = pin(value);
        fn shift_left_i32(value: I, bits: i32) -> I = _mm256_sll_epi32(value, _mm_cvtsi32_si128(bits));
        fn pair_sums_i8(unsigned: I, signed: I) -> I = _mm256_maddubs_epi16(unsigned, signed);
        fn pair_sums_i16(a: I, b: I) -> I = _mm256_madd_epi16(a, b);
    }
}

#[inline]
#[target_feature(enable = "avx2")]
fn pin(mut value: I) -> I {
    // SAFETY: it has no instructions.
    unsafe { asm!("/* {0} */", inout(ymm_reg) value, options(nomem, nostack, preserves_flags)) };
    value
}
