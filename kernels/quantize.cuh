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

INLINE int run_column(int run) { return (run * THREADS + threadIdx.x) * 8; }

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

// `load(run, column)` gives the token's values. An epsilon of zero means no norm.
template <typename Load> INLINE void quantize_token(Load load, const float* gains, float epsilon, u8* quantized, TokenSummary* summaries) {
  Run values[RUNS] = {};
  Totals totals = {};
  float largest = 0;
  UNROLL for (int run = 0; run < RUNS; run++) {
    if (run_column(run) < COLUMNS) {
      Run factors;
      load_run(factors, gains + run_column(run));
      load(values[run], run_column(run));
      UNROLL for (int i = 0; i < 8; i++) {
        totals.squares = fmaf(values[run][i], values[run][i], totals.squares);
        values[run][i] *= factors[i];
      }
    }
  }
  UNROLL for (int run = 0; run < RUNS; run++) {
    hadamard(values[run]);
    UNROLL for (int i = 0; i < 8; i++) largest = fmaxf(largest, fabsf(values[run][i]));
  }
  largest = reduce_token(largest, [](float own) { return reduce_lanes(own, Max()); });
  const float scale = largest < 1e-30f ? 1.0f : largest / 127.0f, inverse = 1.0f / scale;

  UNROLL for (int run = 0; run < RUNS; run++) {
    u32 packed[2] = {};
    UNROLL for (int i = 0; i < 8; i++) {
      const int rounded = __float2int_rn(values[run][i] * inverse);
      totals.sum += rounded;
      packed[i / 4] |= u32(rounded & 0xff) << 8 * (i % 4);
    }
    if (run_column(run) < COLUMNS) *(uint2*)(quantized + u64(blockIdx.x) * COLUMNS + run_column(run)) = make_uint2(packed[0], packed[1]);
  }
  totals = reduce_token(totals, [](Totals own) { return Totals{reduce_lanes(own.squares, Sum()), reduce_lanes(own.sum, Sum())}; });

  // The norm scales the whole token, so it changes no integer.
  const float norm = epsilon > 0 ? sqrtf(totals.squares / COLUMNS + epsilon) : 1.0f;
  if (threadIdx.x == 0) summaries[blockIdx.x] = {scale / norm, totals.sum};
}
