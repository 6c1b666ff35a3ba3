// Quantizes the rows of a buffer.
//
// Macros: COLUMNS, THREADS.
#include "quantize.cuh"

extern "C" __global__ void __launch_bounds__(THREADS)
quantize(const float* input, const float* gains, float epsilon, u8* quantized, TokenSummary* summaries) {
  await_earlier_kernels();
  auto load = [=](Run& run, int column) { load_run(run, input + u64(blockIdx.x) * COLUMNS + column); };
  quantize_token(load, gains, epsilon, quantized, summaries);
}
