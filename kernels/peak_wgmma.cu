// Issues int8 wgmma instructions and nothing else. Benchmarks use it as Hopper's ceiling, which mma.sync cannot reach.
//
// Macros: THREADS (whole warpgroups), CHAINS.
#include "hopper.cuh"

constexpr int TOKENS = 128;
constexpr int B_WORDS = TOKENS * 128 / 4;

extern "C" __global__ void __launch_bounds__(THREADS) peak_wgmma(u32 rounds, int* sink) {
  // Busy operands draw the power that real ones do, and so meet the same clock limit.
  __shared__ __align__(1024) u32 b[B_WORDS];
  const u32 noise = (threadIdx.x + 1) * 0x9e3779b9;
  for (u32 i = threadIdx.x; i < B_WORDS; i += THREADS) b[i] = noise * (2 * i + 9);
  asm volatile("fence.proxy.async;" ::: "memory");
  __syncthreads();

  FragA a = {{noise, noise * 3, noise * 5, noise * 7}};
  FragC<int> sums[TOKENS / 8] = {};
  const u64 descriptor = operand_descriptor(shared_address(b));
  UNROLL for (int i = 0; i < 4; i++) pin(a.x[i]);
  UNROLL for (int i = 0; i < TOKENS / 2; i++) pin(sums[i / 4].x[i % 4]);
#pragma unroll 1
  for (u32 round = 0; round < rounds; round++) {
    wgmma_fence();
    UNROLL for (int i = 0; i < CHAINS; i++) wgmma(sums, a, descriptor + i % 4 * 32 / 16);
    commit_wgmmas();
    await_wgmmas<1>();
  }
  await_wgmmas<0>();
  int digest = 0;
  UNROLL for (int i = 0; i < TOKENS / 2; i++) {
    pin(sums[i / 4].x[i % 4]);
    digest ^= sums[i / 4].x[i % 4];
  }
  if (digest == 0x6d6b6d6c) *sink = digest;
}
