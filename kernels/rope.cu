// Stores every row's key and value, in a step with prompts or drafts. Other rows attend to those in the same step, so
// attend.cu cannot.
//
// Macros: those of rope.cuh, THREADS.
#include "rope.cuh"

extern "C" __global__ void __launch_bounds__(THREADS)
rope(const Step* __restrict__ step, const float* qkv, const LayerConstants* __restrict__ layer, f16* pool) {
  admit_later_kernels();
  const u32 index = blockIdx.y * THREADS + threadIdx.x;
  await_earlier_kernels();
  const bool has_quad = blockIdx.x < step->rows.count && index < KV_HEADS * KV_QUADS;
  store_kv(has_quad, step, blockIdx.x, index / KV_QUADS, index % KV_QUADS, qkv, layer, pool);
}
