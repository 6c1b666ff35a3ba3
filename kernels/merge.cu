// Merges a decode row's partial softmax results, in order. A thread takes four dimensions of one head.
//
// Macros: HEADS, HEAD_DIM, THREADS.
#include "step.cuh"

extern "C" __global__ void __launch_bounds__(THREADS)
merge(const Step* __restrict__ step, const float4* __restrict__ partial_sums, const float2* __restrict__ partial_weights,
      float4* __restrict__ attended) {
  constexpr u32 ROW_THREADS = HEADS * HEAD_DIM / 4;
  const u32 index = blockIdx.y * THREADS + threadIdx.x, head = index / (HEAD_DIM / 4);
  if (blockIdx.x >= step->rows.count || index >= ROW_THREADS) return;
  const Span partials = step->partials[blockIdx.x];
  if (partials.start == partials.end) return;

  // A partial's weights are its largest score, and its total relative to that.
  float largest = -INFINITY, total = 0;
#pragma unroll 4
  for (u64 i = partials.start; i < partials.end; i++) largest = fmaxf(largest, partial_weights[i * HEADS + head].x);
  float4 sum = {};
#pragma unroll 4
  for (u64 i = partials.start; i < partials.end; i++) {
    const float2 weights = partial_weights[i * HEADS + head];
    const float4 part = partial_sums[i * ROW_THREADS + index];
    const float scale = fast_exp2(weights.x - largest);
    total = fmaf(weights.y, scale, total);
    sum = make_float4(fmaf(part.x, scale, sum.x), fmaf(part.y, scale, sum.y), fmaf(part.z, scale, sum.z), fmaf(part.w, scale, sum.w));
  }
  const float inverse = 1.0f / total;
  attended[u64(blockIdx.x) * ROW_THREADS + index] = make_float4(sum.x * inverse, sum.y * inverse, sum.z * inverse, sum.w * inverse);
}
