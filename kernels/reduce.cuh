// Reductions in a fixed order, so that a row's result never varies. Every thread gets the result.
#pragma once
#include "ptx.cuh"

struct Sum {
  template <typename T> INLINE T operator()(T a, T b) const { return a + b; }
};

struct Max {
  INLINE float operator()(float a, float b) const { return fmaxf(a, b); }
};

template <int LANES = 32, typename T, typename Op> INLINE T reduce_lanes(T value, Op op, u32 members = ALL_LANES) {
  UNROLL for (int stride = 1; stride < LANES; stride *= 2) value = op(value, __shfl_xor_sync(members, value, stride));
  return value;
}

// WARPS is a power of two.
template <int WARPS, typename T, typename Op> INLINE T reduce_block(T value, Op op) {
  __shared__ T of_warp[WARPS];
  value = reduce_lanes(value, op);
  if (threadIdx.x % 32 == 0) of_warp[threadIdx.x / 32] = value;
  __syncthreads();
  value = of_warp[threadIdx.x % WARPS];
  __syncthreads();
  return reduce_lanes<WARPS>(value, op);
}
