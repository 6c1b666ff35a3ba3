// Merges each decode row's partial softmax results, in order, and quantizes every row for the next GEMM.
//
// Macros: HEADS, HEAD_DIM, COLUMNS (their product), THREADS.
#include "prefetch.cuh"
#include "quantize.cuh"

// Partial results that a thread has in flight: those of a 1,024-token prompt and its tail.
constexpr int BATCH = 9;

// A partial's weights are its largest score, and its total relative to that.
INLINE void merge_run(Run& sum, int column, Span partials, const float* partial_sums, const float2* partial_weights) {
  float largest = -1e30f, total = 0;
  UNROLL for (int i = 0; i < 8; i++) sum[i] = 0;
  // Batches are counted from the end. So the empty partials of keys that only another row's window still holds move no
  // boundary, and change no rounding.
  const int start = partials.start, end = partials.end;
#pragma unroll 1
  for (int first = end - (end - start + BATCH - 1) / BATCH * BATCH; first < end; first += BATCH) {
    Run parts[BATCH] = {};
    float2 weights[BATCH];
    UNROLL for (int b = 0; b < BATCH; b++) {
      weights[b] = make_float2(-INFINITY, 0);
      if (first + b < start) continue;
      weights[b] = partial_weights[u64(first + b) * HEADS + column / HEAD_DIM];
      load_run(parts[b], partial_sums + u64(first + b) * COLUMNS + column);
    }
    const float before = largest;
    UNROLL for (int b = 0; b < BATCH; b++) largest = fmaxf(largest, weights[b].x);
    const float rescale = fast_exp2(before - largest);
    total *= rescale;
    UNROLL for (int i = 0; i < 8; i++) sum[i] *= rescale;
    UNROLL for (int b = 0; b < BATCH; b++) {
      const float scale = fast_exp2(weights[b].x - largest);
      total = fmaf(weights[b].y, scale, total);
      UNROLL for (int i = 0; i < 8; i++) sum[i] = fmaf(parts[b][i], scale, sum[i]);
    }
  }
  const float inverse = 1.0f / total;
  UNROLL for (int i = 0; i < 8; i++) sum[i] *= inverse;
}

// Without gains, the merged rows go to `attended` instead, where a prompt's are already.
extern "C" __global__ void __launch_bounds__(THREADS, 1)
merge(const Step* __restrict__ step, const float* partial_sums, const float2* partial_weights, float* attended, const float* gains,
      const Quantized out, const Quantized second, const Prefetch prefetch) {
  admit_later_kernels();
  if (prefetch.takes(blockIdx.x, gridDim.x)) return;
  if (blockIdx.x >= step->rows.count) return;
  const Span partials = step->partials[blockIdx.x];
  float* row = attended + u64(blockIdx.x) * COLUMNS;
  auto load = [=](Run& run, int column) {
    if (partials.start == partials.end) return load_run(run, row + column);
    merge_run(run, column, partials, partial_sums, partial_weights);
  };
  if (gains) return quantize_token(load, gains, 0, out, second);
  await_earlier_kernels();
  for (int run = 0; run_column(run) < COLUMNS; run++) {
    Run values;
    load(values, run_column(run));
    store_run(row + run_column(run), values);
  }
}
