// The 64-wide Hadamard transform, on four neighbouring lanes with 16 values each.
#pragma once
#include "ptx.cuh"

constexpr int RUN = 16;

INLINE void load_run(float (&values)[RUN], const float* from) {
  UNROLL for (int i = 0; i < RUN; i += 4) {
    float4 four = *(const float4*)(from + i);
    values[i] = four.x, values[i + 1] = four.y, values[i + 2] = four.z, values[i + 3] = four.w;
  }
}

// Narrowest stride first, as on every device, so the bits agree. The whole warp must call it.
INLINE void hadamard(float (&values)[RUN]) {
  UNROLL for (int stride = 1; stride < RUN; stride *= 2) {
    UNROLL for (int i = 0; i < RUN; i++) {
      if (i & stride) continue;
      float a = values[i], b = values[i + stride];
      values[i] = a + b, values[i + stride] = a - b;
    }
  }
  UNROLL for (int lanes = 1; lanes <= 2; lanes *= 2) {
    float sign = threadIdx.x & lanes ? -1.0f : 1.0f;
    UNROLL for (int i = 0; i < RUN; i++) values[i] = fmaf(values[i], sign, __shfl_xor_sync(ALL_LANES, values[i], lanes));
  }
}
