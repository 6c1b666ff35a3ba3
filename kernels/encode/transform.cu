// Smooths and rotates weights or tokens. A block takes a row.
//
// Macros: THREADS.
#include "floats.cuh"
#include "reduce.cuh"

template <typename Visit> INLINE void each_rotated(const Rows& rows, const float* gains, Visit visit) {
  for (u32 first = 0; first < rows.columns; first += THREADS * RUN) {
    const u32 column = first + threadIdx.x * RUN;
    float values[RUN] = {}, factors[RUN];
    if (column < rows.columns) {
      rows.load(values, blockIdx.x, column);
      load_run(factors, gains + column);
      UNROLL for (int i = 0; i < RUN; i++) values[i] *= factors[i];
    }
    hadamard(values);
    if (column < rows.columns) visit(column, values);
  }
}

// Tokens are multiplied by their `scales`. Weights are brought to their range, and `scales` gets what undoes that.
// The second pass finds the row in cache.
extern "C" __global__ void __launch_bounds__(THREADS)
transform(const Rows rows, const float* __restrict__ gains, u32 are_tokens, u32 four_bit_rows, float four_bit_range, float* scales,
          float4* __restrict__ rotated) {
  float factor;
  if (are_tokens) {
    factor = scales[blockIdx.x];
  } else {
    float largest = 0;
    each_rotated(rows, gains, [&](u32, const float* values) {
      UNROLL for (int i = 0; i < RUN; i++) largest = fmaxf(largest, fabsf(values[i]));
    });
    largest = reduce_block<THREADS / 32>(largest, Max());
    const float range = blockIdx.x < four_bit_rows ? four_bit_range : 127.0f;
    factor = largest < 1e-30f ? 0.0f : range / largest;
    if (threadIdx.x == 0) scales[blockIdx.x] = largest < 1e-30f ? 0.0f : largest / range;
  }
  each_rotated(rows, gains, [&](u32 column, const float* values) {
    UNROLL for (int i = 0; i < RUN; i += 4) {
      rotated[quad_index(blockIdx.x, column + i, rows.columns)] =
          make_float4(values[i] * factor, values[i + 1] * factor, values[i + 2] * factor, values[i + 3] * factor);
    }
  });
}
