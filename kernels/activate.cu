// Applies the MLP's activation to the sum of two passes, which no one GEMM's epilogue sees. A thread takes two results.
//
// Macros: THREADS, IS_GATED.
#include "activation.cuh"

extern "C" __global__ void __launch_bounds__(THREADS) activate(const float2* products, u32 pairs, u32* out) {
  const u32 pair = blockIdx.x * THREADS + threadIdx.x;
  if (pair >= pairs) return;
#if IS_GATED
  // Tiles of gate and of up take turns.
  const float2 gate = products[2 * pair - pair % 8], up = products[2 * pair - pair % 8 + 8];
  out[pair] = pack_bf16(gated(gate.x, up.x), gated(gate.y, up.y));
#else
  const float2 values = products[pair];
  out[pair] = pack_bf16(gelu(values.x), gelu(values.y));
#endif
}
