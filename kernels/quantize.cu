// Quantizes the rows of a buffer.
//
// Macros: COLUMNS, THREADS, IS_BF16, ADAPTS (whether the blocks after the rows' shrink them for their adapters).
#include "prefetch.cuh"
#include "quantize.cuh"
#include "shrink.cuh"

#if IS_BF16
using Input = bf16;
#else
using Input = float;
#endif

extern "C" __global__ void __launch_bounds__(THREADS, 1)
quantize(const Input* input, const float* gains, float epsilon, const Quantized out, const Quantized second, const Prefetch prefetch, const Shrink shrink) {
  admit_later_kernels();
  if (prefetch.takes(blockIdx.x, gridDim.x)) return;
#if ADAPTS
  if (blockIdx.x >= shrink.first_block) return shrink_tokens(shrink, input, epsilon);
#endif
  auto load = [=](Run& run, int column) { load_run(run, input + u64(blockIdx.x) * COLUMNS + column); };
  quantize_token(load, gains, epsilon, out, second);
}
