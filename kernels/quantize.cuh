// RMSNorm, smoothing, Hadamard and int8 rounding in one pass. A block takes a token, and keeps it in registers.
//
// Macros: COLUMNS, THREADS.
#pragma once
#include "reduce.cuh"
#include "rotate.cuh"
#include "step.cuh"

// Eight values to a run, so that a lane reads one whole sector.
using Run = float[8];
constexpr int RUNS = ceil_div(COLUMNS, THREADS * 8);

// The modulo tells the compiler which runs need no bounds check.
INLINE u32 run_column(int run) { return (run * THREADS + threadIdx.x % THREADS) * 8; }

struct __align__(8) Totals {
  float squares;
  int sum;
};

// `of_lanes` reduces a warp, and changes nothing for a zero. Each type may be reduced once, which saves a barrier.
template <typename T, typename Reduce> INLINE T reduce_token(T own, Reduce of_lanes) {
  __shared__ T of_warp[32];
  own = of_lanes(own);
  if (threadIdx.x % 32 == 0) of_warp[threadIdx.x / 32] = own;
  __syncthreads();
  return of_lanes(threadIdx.x % 32 < THREADS / 32 ? of_warp[threadIdx.x % 32] : T{});
}

// Adding 1.5 × 2²³ rounds to the nearest integer, and leaves it in the low byte. A conversion has a quarter of the rate.
constexpr float ROUNDER = 12582912.0f;

INLINE u32 round_four(const float* values, float factor) {
  u32 bytes[4];
  UNROLL for (int i = 0; i < 4; i++) bytes[i] = __float_as_uint(values[i] * factor + ROUNDER);
  return __byte_perm(__byte_perm(bytes[0], bytes[1], 0x40), __byte_perm(bytes[2], bytes[3], 0x40), 0x5410);
}

// Adds the integers to `sum`.
INLINE void store_rounded(const Run& values, float factor, u8* activations, int run, int& sum) {
  const uint2 packed = make_uint2(round_four(values, factor), round_four(values + 4, factor));
  sum = add_bytes(packed.y, add_bytes(packed.x, sum));
  if (run_column(run) < COLUMNS) *(uint2*)(activations + u64(blockIdx.x) * COLUMNS + run_column(run)) = packed;
}

// Moves a value away from the integer that the first pass rounds it to.
INLINE float overshoot(float value) { return value + OVERSHOOT * (value - (value + ROUNDER - ROUNDER)); }

// `load(run, column)` gives the token's values, once the earlier kernels have finished. An epsilon of zero means no norm.
// `second` is null unless the matrix has a second pass.
template <typename Load> INLINE void quantize_token(Load load, const float* gains, float epsilon, Quantized out, Quantized second) {
  // The gains are weights, so their way from memory overlaps the wait.
  Run values[RUNS] = {};
  UNROLL for (int run = 0; run < RUNS; run++) {
    if (run_column(run) < COLUMNS) load_run(values[run], gains + run_column(run));
  }
  await_earlier_kernels();

  Totals totals = {};
  float largest = 0;
  UNROLL for (int run = 0; run < RUNS; run++) {
    if (run_column(run) < COLUMNS) {
      Run inputs;
      load(inputs, run_column(run));
      UNROLL for (int i = 0; i < 8; i++) {
        totals.squares = fmaf(inputs[i], inputs[i], totals.squares);
        values[run][i] *= inputs[i];
      }
    }
  }
  UNROLL for (int run = 0; run < RUNS; run++) {
    hadamard(values[run]);
    UNROLL for (int i = 0; i < 8; i++) largest = fmaxf(largest, fabsf(values[run][i]));
  }
  largest = reduce_token(largest, [](float own) { return reduce_lanes(own, Max()); });
  const float scale = largest < 1e-30f ? 1.0f : largest / 127.0f;
  const float inverse = 1.0f / scale;

  // Both passes finish a run before the next, or the longest rows would spill.
  int second_sum = 0;
  UNROLL for (int run = 0; run < RUNS; run++) {
    store_rounded(values[run], inverse, out.activations, run, totals.sum);
    if (!second.activations) continue;
    UNROLL for (int i = 0; i < 8; i++) values[run][i] = overshoot(values[run][i] * inverse);
    store_rounded(values[run], HEADROOM, second.activations, run, second_sum);
  }
  totals = reduce_token(totals, [](Totals own) { return Totals{reduce_lanes(own.squares, Sum()), reduce_lanes(own.sum, Sum())}; });

  // The norm scales the whole token, so it changes no integer.
  const float norm = epsilon > 0 ? sqrtf(totals.squares / COLUMNS + epsilon) : 1.0f;
  if (threadIdx.x == 0) out.summaries[blockIdx.x] = {scale / norm * (second.activations ? FIRST_SHARE : 1.0f), totals.sum};
  if (!second.activations) return;
  second_sum = reduce_token(second_sum, [](int own) { return reduce_lanes(own, Sum()); });
  if (threadIdx.x == 0) second.summaries[blockIdx.x] = {scale / norm, second_sum};
}
