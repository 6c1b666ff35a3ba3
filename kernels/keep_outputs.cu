// Moves the step's output rows to the top of two buffers, in place. A thread takes four columns, and goes down
// the rows in order, so that no row is overwritten before it has moved.
//
// Macros: THREADS.
#include "step.cuh"

// Widths count groups of four. Rows before `first_moved` are in place already.
extern "C" __global__ void __launch_bounds__(THREADS)
keep_outputs(const Step* __restrict__ step, u32 first_moved, float4* residual, u32 residual_width, float4* attended,
             u32 attended_width) {
  const u32 column = blockIdx.x * THREADS + threadIdx.x;
  const u64 width = blockIdx.y == 0 ? residual_width : attended_width;
  float4* buffer = blockIdx.y == 0 ? residual : attended;
  if (column >= width) return;
  for (u32 row = first_moved; row < step->outputs.count; row++) {
    buffer[row * width + column] = buffer[step->outputs[row] * width + column];
  }
}
