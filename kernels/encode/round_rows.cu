// Header search, error feedback and packing. A thread takes one span of one row, 32 columns at a time, and leaves
// each weight's rounding error in its place. A warp reads the same factors, so those loads are broadcasts.
//
// Macros: THREADS, BITS (4 or 8).
#include "floats.cuh"

constexpr int BLOCK = 32;
using Block = float[BLOCK];

INLINE float within(float value, float low, float high) { return fminf(fmaxf(value, low), high); }

// Code c stands for lowest + c × step. The zero point is in quarters of a step.
struct Grid {
  float step, zero, lowest, inverse, offset;

  INLINE Grid(float step, float zero)
      : step(step), zero(zero), lowest(-floorf(step * zero * 0.25f)), inverse(1.0f / step), offset(-lowest * inverse) {}

  INLINE float code(float aim) const { return rintf(within(fmaf(aim, inverse, offset), 0.0f, (1 << BITS) - 1)); }
  INLINE float value(float code) const { return fmaf(code, step, lowest); }
  INLINE u8 header() const { return u32(step - 1 + 16 * (zero - 23)); }
};

// The best of twelve headers: three steps around the one that spans the block, and four zero points for each.
// `factors` points at the block's corner of the span's.
INLINE Grid search(const Block& aims, const float* factors) {
  float low = aims[0], high = aims[0];
  UNROLL for (int j = 1; j < BLOCK; j++) low = fminf(low, aims[j]), high = fmaxf(high, aims[j]);
  const float spanning = fmaxf((high - low) / 15.0f, fmaxf(high, -low) / 9.5f);
  const float middle_step = within(rintf(spanning * 0.97f), 2.0f, 15.0f);
  float least = INFINITY, best_step = 1, best_zero = 30;
#pragma unroll 1
  for (int trial = 0; trial < 12; trial++) {
    const float step = middle_step + (trial / 4 - 1), centred = floorf(30.0f - 2.0f * (low + high) / step);
    // The widest steps overflow int8 unless they are nearly centred.
    const float first_legal = step == 16 ? 29 : step == 15 ? 27 : step == 14 ? 24 : 23;
    const float last_legal = step > 13 ? 64 - 2 * step : 38;
    const float zero = within(centred - 1, first_legal, last_legal - 3) + trial % 4;
    const Grid grid(step, zero);
    float cost = 0;
    UNROLL for (int j = 0; j < BLOCK; j++) {
      const float miss = aims[j] - grid.value(grid.code(aims[j]));
      cost = fmaf(miss * miss, __ldg(factors + j * SPAN + j), cost);
    }
    if (cost < least) least = cost, best_step = step, best_zero = zero;
  }
  return Grid(best_step, best_zero);
}

INLINE float dot_plus(float4 a, float4 b, float sum) { return fmaf(a.w, b.w, fmaf(a.z, b.z, fmaf(a.y, b.y, fmaf(a.x, b.x, sum)))); }

// Without factors, which only 8-bit rows may be, errors are not fed back.
extern "C" __global__ void __launch_bounds__(THREADS)
round_rows(float4* rotated, u32 columns, const float* __restrict__ all_factors, u32* __restrict__ codes, u8* __restrict__ headers) {
  const u32 row = blockIdx.x * THREADS + threadIdx.x, first = blockIdx.y * SPAN, size = min(SPAN, columns - first);
  float4* quads = rotated + quad_index(row, first, columns);
  for (u32 start = 0; start < size; start += BLOCK) {
    const float* factors = all_factors + u64(first + start) * SPAN;
    Block errors, aims;
    UNROLL for (int j = 0; j < BLOCK; j += 4) {
      const float4 four = quads[(start + j) / 4 * 16];
      aims[j] = errors[j] = four.x, aims[j + 1] = errors[j + 1] = four.y;
      aims[j + 2] = errors[j + 2] = four.z, aims[j + 3] = errors[j + 3] = four.w;
    }
#pragma unroll 1
    for (u32 earlier = 0; all_factors && earlier < start; earlier += 4) {
      const float4 error = quads[earlier / 4 * 16];
      UNROLL for (int j = 0; j < BLOCK; j++) aims[j] = dot_plus(error, __ldg((const float4*)(factors + j * SPAN + earlier)), aims[j]);
    }

    const Grid grid = BITS == 4 ? search(aims, factors + start) : Grid(1, 4 * 128);
    u32 words[BITS] = {};
    UNROLL for (int j = 0; j < BLOCK; j++) {
      UNROLL for (int i = 0; i < j; i += 4) {
        const float4 four = all_factors ? __ldg((const float4*)(factors + j * SPAN + start + i)) : float4{};
        const float shares[] = {four.x, four.y, four.z, four.w};
        UNROLL for (int k = 0; k < 4 && i + k < j; k++) aims[j] = fmaf(errors[i + k], shares[k], aims[j]);
      }
      const float code = grid.code(aims[j]);
      errors[j] -= grid.value(code);
      // With 4 bits, the block's second half goes in the high nibbles.
      words[j / 4 % BITS] |= u32(code) << (j % 4 * 8 + j / 4 / BITS * 4);
    }

    UNROLL for (int j = 0; j < BLOCK; j += 4) quads[(start + j) / 4 * 16] = make_float4(errors[j], errors[j + 1], errors[j + 2], errors[j + 3]);
    const u64 block = u64(row / 16) * (columns / BLOCK) + (first + start) / BLOCK;
    UNROLL for (int quad = 0; quad < BITS; quad++) codes[(block * BITS + quad) * 16 + row % 16] = words[quad];
    if (BITS == 4) headers[block * 16 + row % 16] = grid.header();
  }
}
