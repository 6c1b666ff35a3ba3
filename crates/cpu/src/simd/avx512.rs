use std::arch::asm;
use std::arch::x86_64::*;

use super::operations::intrinsics;
use super::{Avx2, Simd};

#[derive(Clone, Copy)]
pub(crate) struct Avx512<const VNNI: bool>(());

impl<const VNNI: bool> Avx512<VNNI> {
    pub fn detect() -> Option<Self> {
        let present = is_x86_feature_detected!("avx512f") && is_x86_feature_detected!("avx512bw");
        (present && Avx2::detect().is_some() && (!VNNI || is_x86_feature_detected!("avx512vnni"))).then_some(Self(()))
    }
}

type F = __m512;
type I = __m512i;

impl<const VNNI: bool> Simd for Avx512<VNNI> {
    const LANES: usize = 16;
    type F = F;
    type I = I;

    #[inline(always)]
    fn enter<R>(self, kernel: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "avx512f,avx512bw")]
        fn plain<R>(kernel: impl FnOnce() -> R) -> R {
            kernel()
        }
        #[target_feature(enable = "avx512f,avx512bw,avx512vnni")]
        fn with_vnni<R>(kernel: impl FnOnce() -> R) -> R {
            kernel()
        }
        // SAFETY: `detect` found these features.
        unsafe { if VNNI { with_vnni(kernel) } else { plain(kernel) } }
    }

    #[inline(always)]
    fn dot(self, sum: I, unsigned: I, signed: I) -> I {
        if VNNI {
            // SAFETY: `detect` found it.
            unsafe { _mm512_dpbusd_epi32(sum, unsigned, signed) }
        } else {
            self.dot_in_halves(sum, unsigned, signed)
        }
    }

    intrinsics! {
        fn splat(value: f32) -> F = _mm512_set1_ps(value);
        fn add(a: F, b: F) -> F = _mm512_add_ps(a, b);
        fn sub(a: F, b: F) -> F = _mm512_sub_ps(a, b);
        fn mul(a: F, b: F) -> F = _mm512_mul_ps(a, b);
        fn div(a: F, b: F) -> F = _mm512_div_ps(a, b);
        fn fma(a: F, b: F, c: F) -> F = _mm512_fmadd_ps(a, b, c);
        fn max(a: F, b: F) -> F = _mm512_max_ps(a, b);
        fn min(a: F, b: F) -> F = _mm512_min_ps(a, b);
        fn greater(a: F, b: F) -> u32 = _mm512_cmp_ps_mask::<_CMP_GT_OQ>(a, b).into();
        fn swap(value: F, stride: usize) -> F = match stride {
            1 => _mm512_permute_ps::<0b10_11_00_01>(value),
            2 => _mm512_permute_ps::<0b01_00_11_10>(value),
            4 => _mm512_shuffle_f32x4::<0b10_11_00_01>(value, value),
            _ => _mm512_shuffle_f32x4::<0b01_00_11_10>(value, value),
        };
        fn first_lane(value: F) -> f32 = _mm512_cvtss_f32(value);
        fn int_bits(value: F) -> I = _mm512_castps_si512(value);
        fn float_bits(value: I) -> F = _mm512_castsi512_ps(value);
        fn round(value: F) -> I = _mm512_cvtps_epi32(value);
        fn round_to_f16(value: F) -> F = _mm512_cvtph_ps(_mm512_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(value));
        fn to_float(value: I) -> F = _mm512_cvtepi32_ps(value);
        fn splat_i32(value: i32) -> I = _mm512_set1_epi32(value);
        fn widen_u8(from: &[u8]) -> I = _mm512_cvtepu8_epi32(_mm_loadu_si128(from[..16].as_ptr().cast()));
        fn store_i8(value: I, to: &mut [i8]) -> () = _mm_storeu_si128(to[..16].as_mut_ptr().cast(), _mm512_cvtsepi32_epi8(value));
        fn store_i16(value: I, to: &mut [i16]) -> () = _mm256_storeu_si256(to[..16].as_mut_ptr().cast(), _mm512_cvtsepi32_epi16(value));
        fn dot_i16(sum: I, a: I, b: I) -> I = if VNNI { dot_i16(sum, a, b) } else { _mm512_add_epi32(sum, _mm512_madd_epi16(a, b)) };
        fn and(a: I, b: I) -> I = _mm512_and_si512(a, b);
        fn add_i16(a: I, b: I) -> I = _mm512_add_epi16(a, b);
        fn sub_i16(a: I, b: I) -> I = _mm512_sub_epi16(a, b);
        fn mul_i16(a: I, b: I) -> I = _mm512_mullo_epi16(a, b);
        fn shift_right_i16(value: I, bits: i32) -> I = _mm512_srl_epi16(value, _mm_cvtsi32_si128(bits));
        fn add_i32(a: I, b: I) -> I = _mm512_add_epi32(a, b);
        fn sub_i32(a: I, b: I) -> I = _mm512_sub_epi32(a, b);
        fn shift_left_i32(value: I, bits: i32) -> I = _mm512_sll_epi32(value, _mm_cvtsi32_si128(bits));
        fn pair_sums_i8(unsigned: I, signed: I) -> I = _mm512_maddubs_epi16(unsigned, signed);
        fn pair_sums_i16(a: I, b: I) -> I = _mm512_madd_epi16(a, b);
    }
}

/// The compiler would split the intrinsic into a multiply and an add.
#[inline]
#[target_feature(enable = "avx512f,avx512vnni")]
fn dot_i16(mut sum: I, a: I, b: I) -> I {
    // SAFETY: it touches only these registers.
    unsafe {
        asm!("vpdpwssd {}, {}, {}", inout(zmm_reg) sum, in(zmm_reg) a, in(zmm_reg) b, options(pure, nomem, nostack, preserves_flags));
    }
    sum
}
