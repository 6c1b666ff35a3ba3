// Damps a span's Hessian and factors it in place as (I + U) D (I + U)ᵀ, from its last row up. Row j ends up with
// column j of U, then Dⱼ on the diagonal. A block takes a span, and a thread a column.
#include "floats.cuh"
#include "reduce.cuh"

extern "C" __global__ void __launch_bounds__(SPAN) factor(float* hessians, u32 columns, float damping) {
  __shared__ float weights[SPAN], pivot;
  float* matrix = hessians + u64(blockIdx.x) * SPAN * SPAN;
  const u32 size = min(SPAN, columns - blockIdx.x * SPAN), own = threadIdx.x;
  const float mean = reduce_block<SPAN / 32>(own < size ? matrix[own * SPAN + own] : 0.0f, Sum()) / size;
  // A span that calibration left silent gets the identity, and so no feedback.
  damping = mean > 1e-30f ? damping * mean : 1.0f;

  float diagonal = 0;
  for (u32 row = size; row-- > 0;) {
    if (own > row && own < size) weights[own] = matrix[own * SPAN + row] * diagonal;
    __syncthreads();
    float value = 0;
    if (own <= row) {
      value = matrix[row * SPAN + own] + (own == row ? damping : 0.0f);
#pragma unroll 16
      for (u32 later = row + 1; later < size; later++) value = fmaf(matrix[later * SPAN + own], -weights[later], value);
    }
    if (own == row) matrix[row * SPAN + own] = pivot = diagonal = value;
    __syncthreads();
    if (own < row) matrix[row * SPAN + own] = value / pivot;
    __syncthreads();
  }
}
