// RMSNorm, smoothing, Hadamard and int8 rounding in one pass. A block takes a token, and keeps it in registers.
//
// Macros: COLUMNS, THREADS.
#include "reduce.cuh"
#include "rotate.cuh"
#include "step.cuh"

constexpr int WARPS = THREADS / 32;
constexpr int RUNS = ceil_div(COLUMNS, THREADS * RUN);

// An epsilon of zero means no norm.
extern "C" __global__ void __launch_bounds__(THREADS)
quantize(const float* __restrict__ input, const float* __restrict__ gains, float epsilon, u8* __restrict__ quantized,
         TokenSummary* __restrict__ summaries) {
  const u64 first = u64(blockIdx.x) * COLUMNS;
  float values[RUNS][RUN] = {}, squares = 0, largest = 0;
  UNROLL for (int run = 0; run < RUNS; run++) {
    const int column = (run * THREADS + threadIdx.x) * RUN;
    if (column < COLUMNS) {
      float factors[RUN];
      load_run(values[run], input + first + column);
      load_run(factors, gains + column);
      UNROLL for (int i = 0; i < RUN; i++) {
        squares = fmaf(values[run][i], values[run][i], squares);
        values[run][i] *= factors[i];
      }
    }
    hadamard(values[run]);
    UNROLL for (int i = 0; i < RUN; i++) largest = fmaxf(largest, fabsf(values[run][i]));
  }
  largest = reduce_block<WARPS>(largest, Max());
  const float scale = largest < 1e-30f ? 1.0f : largest / 127.0f, inverse = 1.0f / scale;

  int sum = 0;
  UNROLL for (int run = 0; run < RUNS; run++) {
    const int column = (run * THREADS + threadIdx.x) * RUN;
    u32 packed[4] = {};
    UNROLL for (int i = 0; i < RUN; i++) {
      int rounded = __float2int_rn(values[run][i] * inverse);
      sum += rounded;
      packed[i / 4] |= u32(rounded & 0xff) << 8 * (i % 4);
    }
    if (column < COLUMNS) *(uint4*)(quantized + first + column) = make_uint4(packed[0], packed[1], packed[2], packed[3]);
  }
  sum = reduce_block<WARPS>(sum, Sum());

  // The norm scales the whole token, so it changes no integer.
  const float norm = epsilon > 0 ? sqrtf(reduce_block<WARPS>(squares, Sum()) / COLUMNS + epsilon) : 1.0f;
  if (threadIdx.x == 0) summaries[blockIdx.x] = {scale / norm, sum};
}
