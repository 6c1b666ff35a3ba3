// Reads a buffer once, as fast as the card can. Benchmarks use it as their ceiling.
//
// Macros: THREADS.
#include "ptx.cuh"

extern "C" __global__ void __launch_bounds__(THREADS) peak_bandwidth(const uint4* __restrict__ buffer, u32 count, u32* sink) {
  u32 digest = 0;
#pragma unroll 8
  for (u32 i = blockIdx.x * THREADS + threadIdx.x; i < count; i += gridDim.x * THREADS) {
    const uint4 chunk = buffer[i];
    digest += chunk.x ^ chunk.y ^ chunk.z ^ chunk.w;
  }
  // A store that might happen keeps the loads alive.
  if (digest == 0x6d6b6d6c) *sink = digest;
}
