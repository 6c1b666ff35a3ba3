// Sums the squares of each column over a run of rows. A thread takes 16 columns, and the host adds the runs up.
//
// Macros: THREADS, RUN_ROWS.
#include "floats.cuh"

extern "C" __global__ void __launch_bounds__(THREADS) column_squares(const Rows rows, float* __restrict__ out) {
  const u32 column = (blockIdx.y * THREADS + threadIdx.x) * RUN, end = min(rows.count, (blockIdx.x + 1) * RUN_ROWS);
  if (column >= rows.columns) return;
  float sums[RUN] = {}, values[RUN];
#pragma unroll 2
  for (u32 row = blockIdx.x * RUN_ROWS; row < end; row++) {
    rows.load(values, row, column);
    UNROLL for (int i = 0; i < RUN; i++) sums[i] += values[i] * values[i];
  }
  UNROLL for (int i = 0; i < RUN; i++) out[u64(blockIdx.x) * rows.columns + column + i] = sums[i];
}
