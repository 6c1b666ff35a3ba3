// Turns queries and keys to their positions, rounds them and the values to f16, and stores the KV.
// A thread takes four pairs of dimensions of one head of one row.
//
// Macros: HEADS, KV_HEADS, HEAD_DIM, THREADS.
#include "step.cuh"

constexpr int HALF = HEAD_DIM / 2;

// sincosf would be exact for any angle, but its slow path needs a stack frame. The hardware's own is
// accurate within one turn, so whole turns are taken off first, with 2π split into two floats.
INLINE void turn(float& x, float& y, float angle) {
  const float turns = rintf(angle * 0.159154943f);
  const float rest = fmaf(turns, 1.74845553e-7f, fmaf(turns, -6.28318548f, angle));
  const float sin = __sinf(rest), cos = __cosf(rest), turned = x * cos - y * sin;
  y = y * cos + x * sin;
  x = turned;
}

// Saturates, and drops NaN: attention relies on a zero weight hiding any stored value.
INLINE uint2 narrow(float4 values, float scale) {
  auto finite = [=](float value) { return fminf(fmaxf(value * scale, -65504.0f), 65504.0f); };
  return make_uint2(pack_f16(finite(values.x), finite(values.y)), pack_f16(finite(values.z), finite(values.w)));
}

// A layer's pool is ordered by block, KV head, key or value, token and dimension.
extern "C" __global__ void __launch_bounds__(THREADS)
rope(const Step* __restrict__ step, const float* qkv, const float* __restrict__ frequencies, f16* queries, f16* pool) {
  const u32 index = blockIdx.y * THREADS + threadIdx.x, head = index / (HALF / 4), dim = index % (HALF / 4) * 4;
  if (blockIdx.x >= step->rows.count || head >= HEADS + 2 * KV_HEADS) return;
  const Row row = step->rows[blockIdx.x];
  await_earlier_kernels();
  const float* from = qkv + (u64(blockIdx.x) * (HEADS + 2 * KV_HEADS) + head) * HEAD_DIM + dim;
  float4 low = *(const float4*)from, high = *(const float4*)(from + HALF);

  if (head < HEADS + KV_HEADS) {
    const float4 frequency = *(const float4*)(frequencies + dim);
    const float position = row.position;
    turn(low.x, high.x, position * frequency.x);
    turn(low.y, high.y, position * frequency.y);
    turn(low.z, high.z, position * frequency.z);
    turn(low.w, high.w, position * frequency.w);
  }

  f16* to = queries + (u64(blockIdx.x) * HEADS + head) * HEAD_DIM;
  if (head >= HEADS) {
    const u32 kv_head = (head - HEADS) % KV_HEADS, is_value = (head - HEADS) / KV_HEADS;
    const u64 page = (u64(row.slot / BLOCK_TOKENS) * KV_HEADS + kv_head) * 2 + is_value;
    to = pool + (page * BLOCK_TOKENS + row.slot % BLOCK_TOKENS) * HEAD_DIM;
  }
  // Queries carry the softmax's scale, in powers of two.
  const float scale = head < HEADS ? LOG2_E * (HEAD_DIM == 64 ? 0.125f : 0.0883883476f) : 1.0f;
  *(uint2*)(to + dim) = narrow(low, scale);
  *(uint2*)(to + dim + HALF) = narrow(high, scale);
}
