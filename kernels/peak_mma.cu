// Issues int8 mma instructions and nothing else. Benchmarks use it as their ceiling.
//
// Macros: THREADS, CHAINS.
#include "ptx.cuh"

extern "C" __global__ void __launch_bounds__(THREADS) peak_mma(u32 rounds, int* sink) {
  // Busy operands draw the power that real ones do, and so meet the same clock limit.
  const u32 noise = (threadIdx.x + 1) * 0x9e3779b9;
  const FragA a = {{noise, noise * 3, noise * 5, noise * 7}};
  FragB b[CHAINS];
  UNROLL for (int i = 0; i < CHAINS; i++) b[i] = {{noise * (4 * i + 9), noise * (4 * i + 11)}};
  FragC<int> sums[CHAINS] = {};
  for (u32 round = 0; round < rounds; round++) {
    UNROLL for (int i = 0; i < CHAINS; i++) mma(sums[i], a, b[i]);
  }
  int digest = 0;
  UNROLL for (int i = 0; i < 4 * CHAINS; i++) digest ^= sums[i / 4].x[i % 4];
  if (digest == 0x6d6b6d6c) *sink = digest;
}
