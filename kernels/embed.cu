// Looks tokens up in an 8-bit matrix, and undoes its rotation and smoothing. A block takes a row.
//
// Macros: HIDDEN, THREADS.
#include "rotate.cuh"
#include "step.cuh"

extern "C" __global__ void __launch_bounds__(THREADS)
embed(const Step* __restrict__ step, const Sample* __restrict__ previous, const u8* __restrict__ table,
      const float* __restrict__ scales, const float* __restrict__ lookup_gains, float* __restrict__ residual, u32* __restrict__ inputs) {
  if (blockIdx.x >= step->rows.count) return;
  u32 token = step->rows[blockIdx.x].token;
  if (token & DRAWN) token = previous[token & ~DRAWN].chosen.token;
  // For the penalties, since sampling overwrites the previous draws.
  if (threadIdx.x == 0) inputs[blockIdx.x] = token;
  // A tile has 16 rows, whose groups of four columns take turns.
  const u32* quads = (const u32*)(table + u64(token / 16) * 16 * HIDDEN) + token % 16;
  const float scale = scales[token];

  for (int first = 0; first < HIDDEN; first += THREADS * RUN) {
    const int column = first + threadIdx.x * RUN;
    float values[RUN], gains[RUN];
    UNROLL for (int i = 0; i < RUN; i += 4) {
      u32 quad = column < HIDDEN ? quads[(column + i) / 4 * 16] : 0;
      UNROLL for (int byte = 0; byte < 4; byte++) values[i + byte] = int(quad >> 8 * byte & 0xff) - 128;
    }
    hadamard(values);
    if (column < HIDDEN) {
      load_run(gains, lookup_gains + column);
      UNROLL for (int i = 0; i < RUN; i++) values[i] *= gains[i] * scale;
      store_run(residual + u64(blockIdx.x) * HIDDEN + column, values);
    }
  }
}
