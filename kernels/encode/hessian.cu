// The lower triangle of each span's XᵀX. A block takes 64 × 64 of it, and a thread 4 × 4.
#include "floats.cuh"

constexpr u32 SIDE = 64, SIDES = SPAN / SIDE;

extern "C" __global__ void __launch_bounds__(256)
hessian(const float4* __restrict__ rotated, u32 tokens, u32 columns, float* __restrict__ hessians) {
  const u32 span = blockIdx.y, corner[] = {blockIdx.x / SIDES * SIDE, blockIdx.x % SIDES * SIDE};
  if (corner[1] > corner[0] || span * SPAN + corner[0] >= columns) return;

  // By side, token and quad. The spare quad puts neighbouring tokens in different banks.
  __shared__ float4 staged[2][16][17];
  const u32 high = threadIdx.x / 16, low = threadIdx.x % 16;
  float sums[4][4] = {};
  for (u32 first = 0; first < tokens; first += 16) {
    UNROLL for (int side = 0; side < 2; side++) {
      const u64 at = quad_index(first + low, span * SPAN + corner[side] + 4 * high, columns);
      staged[side][low][high] = first + low < tokens ? rotated[at] : float4{};
    }
    __syncthreads();
    UNROLL for (int token = 0; token < 16; token++) {
      const float4 a = staged[0][token][high], b = staged[1][token][low];
      const float left[] = {a.x, a.y, a.z, a.w}, right[] = {b.x, b.y, b.z, b.w};
      UNROLL for (int i = 0; i < 16; i++) sums[i / 4][i % 4] = fmaf(left[i / 4], right[i % 4], sums[i / 4][i % 4]);
    }
    __syncthreads();
  }
  float* out = hessians + (u64(span) * SPAN + corner[0] + 4 * high) * SPAN + corner[1] + 4 * low;
  UNROLL for (int i = 0; i < 4; i++) *(float4*)(out + i * SPAN) = make_float4(sums[i][0], sums[i][1], sums[i][2], sums[i][3]);
}
