// Divides each calibration token by its RMS. A block takes a token.
//
// Macros: THREADS.
#include "reduce.cuh"

extern "C" __global__ void __launch_bounds__(THREADS) normalize(const float* __restrict__ tokens, u32 columns, float* __restrict__ out) {
  const u64 first = u64(blockIdx.x) * columns;
  float squares = 0;
  for (u32 i = threadIdx.x; i < columns; i += THREADS) squares = fmaf(tokens[first + i], tokens[first + i], squares);
  const float factor = 1.0f / sqrtf(reduce_block<THREADS / 32>(squares, Sum()) / columns + 1e-30f);
  for (u32 i = threadIdx.x; i < columns; i += THREADS) out[first + i] = tokens[first + i] * factor;
}
