// Paged flash attention on tensor cores. A block takes a KV split: up to 64 queries of one KV head, 16 to a warp.
//
// In prefill those are neighbouring tokens. In decode they are a request's candidates, so the prompt's keys and
// values are read once for all of them, and the split gives a partial result for merge.cu (flash-decoding).
// Keys are taken a KV block at a time, and a masked key changes nothing, so a query's result is its own.
// The queries' norm, rope and scale are fused in, and so is the KV write of a step with one row for each candidate.
//
// Macros: those of rope.cuh, WINDOW, SCALES_QUERIES, SHARED_BYTES.
#include "prefetch.cuh"
#include "reduce.cuh"
#include "rope.cuh"

constexpr int THREADS = 128;
constexpr int SHARING = HEADS / KV_HEADS;
constexpr bool HAS_WINDOW = WINDOW < 1 << 30;
constexpr int ROW_CHUNKS = HEAD_DIM * sizeof(f16) / 16;
// A page is one KV block of one head: 32 keys, then 32 values.
constexpr int PAGE_BYTES = 2 * BLOCK_TOKENS * ROW_CHUNKS * 16;
constexpr int STAGES = SHARED_BYTES / PAGE_BYTES;

// Only the A100 and Hopper have the shared memory for a third.
constexpr int BLOCKS = __CUDA_ARCH__ == 800 || __CUDA_ARCH__ == 900 ? 3 : 2;

extern __shared__ __align__(128) u8 shared[];

// Swizzled, so that ldmatrix finds the same chunk of eight rows in different banks.
INLINE u32 chunk_address(u32 stage, u32 row, u32 chunk) {
  return shared_address(shared) + stage * PAGE_BYTES + (row * ROW_CHUNKS + (chunk ^ row % 8)) * 16;
}

// Slots that no token has filled become zeros, since a zero weight does not hide a NaN.
INLINE void fetch_page(u32 stage, const u8* page, u32 keys) {
  UNROLL for (int round = 0; round < PAGE_BYTES / 16 / THREADS; round++) {
    const u32 chunk = round * THREADS + threadIdx.x;
    const u32 row = chunk / ROW_CHUNKS;
    copy_async_or_zero(chunk_address(stage, row, chunk % ROW_CHUNKS), page + chunk * 16, row % BLOCK_TOKENS < keys);
  }
}

// A lane works on two queries, rows g and g + 8 of its warp's 16, together with the three lanes beside it.
struct Query {
  u32 row, head, position;
  bool is_real;
  // Just past its own key. With a window, the split's end is checked apart, which leaves Hopper enough registers.
  int end_key;
  // Finite from the start, so that a block with no visible key rescales by exactly 1.
  float largest = -1e30f, total = 0;

  INLINE Query(const Step* step, const KvSplit& split, u32 index) {
    is_real = split.queries.start + index < split.queries.end;
    index = min(split.queries.start + index, split.queries.end - 1);
    row = index / SHARING;
    head = blockIdx.x * SHARING + index % SHARING;
    position = step->rows[row].position;
    const int end = position + 1 - split.first_position;
    end_key = HAS_WINDOW ? end : min(end, int(split.keys.end));
  }

  // All that multiplies it: the layer's scale, and the softmax's, in powers of two.
  INLINE float scale(const LayerConstants* layer) const {
    constexpr float SOFTMAX_SCALE = LOG2_E * (HEAD_DIM == 64 ? 0.125f : 0.0883883476f);
    if (!SCALES_QUERIES) return SOFTMAX_SCALE;
    const float growth = __log2f(1 + position / __ldg(&layer->query_period)) / LOG2_E;
    return SOFTMAX_SCALE * __ldg(&layer->query_factor) * fmaf(__ldg(&layer->query_beta), growth, 1.0f);
  }
};

// RMSNorm of a query, of which this lane has every fourth pair of values.
INLINE void normalize_query(float2 (&values)[HEAD_DIM / 8], const LayerConstants* layer) {
  float squares = 0;
  UNROLL for (int i = 0; i < HEAD_DIM / 8; i++) squares = fmaf(values[i].x, values[i].x, fmaf(values[i].y, values[i].y, squares));
  const float factor = inverse_rms(reduce_lanes<4>(squares, Sum()), layer);
  UNROLL for (int i = 0; i < HEAD_DIM / 8; i++) {
    const float2 weights = __ldg((const float2*)layer->query_norm + 4 * i + threadIdx.x % 4);
    values[i] = make_float2(values[i].x * factor * weights.x, values[i].y * factor * weights.y);
  }
}

struct Warp {
  Query queries[2];
  FragA fragments[HEAD_DIM / 16];
  FragC<float> sums[HEAD_DIM / 8];

  INLINE Warp(const Step* step, const KvSplit& split, u32 index) : queries{{step, split, index}, {step, split, index + 8}}, sums{} {}

  // A lane holds both halves of each pair that rope turns.
  INLINE void load_queries(const float* qkv, const LayerConstants* layer) {
    const float scales[2] = {queries[0].scale(layer), queries[1].scale(layer)};
    float2 values[2][HEAD_DIM / 8];
    UNROLL for (int q = 0; q < 2; q++) {
      const float2* pairs = (const float2*)(qkv + (u64(queries[q].row) * QKV_HEADS + queries[q].head) * HEAD_DIM) + threadIdx.x % 4;
      UNROLL for (int i = 0; i < HEAD_DIM / 8; i++) values[q][i] = pairs[4 * i];
    }
    if (HAS_QK_NORM) {
      UNROLL for (int q = 0; q < 2; q++) normalize_query(values[q], layer);
    }
    UNROLL for (int i = 0; i < HALF / 8; i++) {
      const float2 frequency = __ldg((const float2*)layer->frequencies + 4 * i + threadIdx.x % 4);
      UNROLL for (int q = 0; q < 2; q++) {
        float2 low = values[q][i], high = values[q][i + HALF / 8];
        if (HAS_ROPE) {
          turn(low.x, high.x, queries[q].position * frequency.x);
          turn(low.y, high.y, queries[q].position * frequency.y);
        }
        fragments[i / 2].x[i % 2 * 2 + q] = narrow(low.x * scales[q], low.y * scales[q]);
        fragments[(i + HALF / 8) / 2].x[i % 2 * 2 + q] = narrow(high.x * scales[q], high.y * scales[q]);
      }
    }
  }

  INLINE void absorb(u32 stage, int first_key, int split_end) {
    const u32 lane = threadIdx.x % 32;
    FragC<float> scores[BLOCK_TOKENS / 8] = {};
    UNROLL for (int d = 0; d < HEAD_DIM / 16; d += 2) {
      UNROLL for (int n = 0; n < BLOCK_TOKENS / 8; n++) {
        FragB keys[2];
        load_matrices(keys[0], keys[1], chunk_address(stage, 8 * n + lane % 8, 2 * d + lane / 8));
        mma(scores[n], fragments[d], keys[0]);
        mma(scores[n], fragments[d + 1], keys[1]);
      }
    }

    UNROLL for (int q = 0; q < 2; q++) online_softmax(q, scores, first_key + 2 * (lane % 4), split_end);

    UNROLL for (int k = 0; k < BLOCK_TOKENS / 16; k++) {
      // Two accumulator fragments are laid out as one A fragment.
      const float *low = scores[2 * k].x, *high = scores[2 * k + 1].x;
      const FragA weights = {{pack_f16(low[0], low[1]), pack_f16(low[2], low[3]), pack_f16(high[0], high[1]), pack_f16(high[2], high[3])}};
      UNROLL for (int n = 0; n < HEAD_DIM / 8; n += 2) {
        FragB values[2];
        load_matrices_transposed(values[0], values[1], chunk_address(stage, BLOCK_TOKENS + 16 * k + lane % 16, n + lane / 16));
        mma(sums[n], weights, values[0]);
        mma(sums[n + 1], weights, values[1]);
      }
    }
  }

  // Masks a query's scores, turns them into weights, and rescales what it has.
  INLINE void online_softmax(int q, FragC<float> (&scores)[BLOCK_TOKENS / 8], int lane_key, int split_end) {
    Query& query = queries[q];
    float largest = query.largest;
    UNROLL for (int i = 0; i < BLOCK_TOKENS / 4; i++) {
      const int key = lane_key + i / 2 * 8 + i % 2;
      float& score = scores[i / 2].x[2 * q + i % 2];
      if constexpr (HAS_WINDOW) {
        // A later key's distance wraps around.
        if (u32(query.end_key - 1 - key) >= WINDOW || key >= split_end) score = -INFINITY;
      } else if (key >= query.end_key) {
        score = -INFINITY;
      }
      largest = fmaxf(largest, score);
    }
    largest = reduce_lanes<4>(largest, Max());
    const float rescale = fast_exp2(query.largest - largest);
    query.largest = largest;
    query.total *= rescale;
    UNROLL for (int i = 0; i < BLOCK_TOKENS / 4; i++) {
      float& score = scores[i / 2].x[2 * q + i % 2];
      score = fast_exp2(score - largest);
      query.total += score;
    }
    UNROLL for (int i = 0; i < HEAD_DIM / 4; i++) sums[i / 2].x[2 * q + i % 2] *= rescale;
  }

  INLINE void store(const Step* step, u32 partial, float* attended, float* partial_sums, float2* partial_weights) {
    UNROLL for (int q = 0; q < 2; q++) {
      const Query& query = queries[q];
      const float total = reduce_lanes<4>(query.total, Sum());
      if (!query.is_real) continue;
      const bool is_whole = partial == NONE;
      const u64 at = u64(is_whole ? query.row : step->partials[query.row].start + partial) * HEADS + query.head;
      if (!is_whole && threadIdx.x % 4 == 0) partial_weights[at] = make_float2(query.largest, total);
      float2* out = (float2*)((is_whole ? attended : partial_sums) + at * HEAD_DIM) + threadIdx.x % 4;
      const float scale = is_whole ? 1.0f / total : 1.0f;
      UNROLL for (int n = 0; n < HEAD_DIM / 8; n++) out[4 * n] = make_float2(sums[n].x[2 * q] * scale, sums[n].x[2 * q + 1] * scale);
    }
  }
};

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS)
attend(const Step* __restrict__ step, const float* qkv, const LayerConstants* __restrict__ layer, u8* pool, float* attended, float* partial_sums,
       float2* partial_weights, const Prefetch prefetch) {
  admit_later_kernels();
  if (prefetch.takes(blockIdx.y * KV_HEADS + blockIdx.x, gridDim.y * KV_HEADS)) return;
  for (u32 index = blockIdx.y; index < step->splits.count; index += gridDim.y - prefetch.blocks / KV_HEADS) {
    const KvSplit split = step->splits[index];
    const u32* table = &step->blocks[split.table];
    const u32 first = split.keys.start / BLOCK_TOKENS;
    const u32 end = (split.keys.end + BLOCK_TOKENS - 1) / BLOCK_TOKENS;
    const u32 first_query = threadIdx.x / 32 * 16;
    const bool has_queries = split.queries.start + first_query < split.queries.end;
    Warp warp(step, split, first_query + threadIdx.x % 32 / 4);

    // The table is read a block ahead, so that no copy waits for its address.
    u32 next_block = table[first];
    auto fetch = [&](u32 block) {
      if (block < end) {
        const u8* page = pool + (u64(next_block) * KV_HEADS + blockIdx.x) * PAGE_BYTES;
        fetch_page(block % STAGES, page, split.keys.end - block * BLOCK_TOKENS);
        next_block = table[min(block + 1, end - 1)];
      }
      commit_copies();
    };
    await_earlier_kernels();
    if (split.new_row != NONE) {
      // The last warp is the likeliest to have no queries.
      const u32 quad = THREADS - 1 - threadIdx.x;
      store_kv(quad < KV_QUADS, step, split.new_row, blockIdx.x, quad, qkv, layer, (f16*)pool);
      __syncthreads();
    }
    UNROLL for (int ahead = 0; ahead < STAGES - 1; ahead++) fetch(first + ahead);
    if (has_queries) warp.load_queries(qkv, layer);

#pragma unroll 1
    for (u32 block = first; block < end; block++) {
      await_copies<STAGES - 2>();
      __syncthreads();
      fetch(block + STAGES - 1);
      if (has_queries) warp.absorb(block % STAGES, block * BLOCK_TOKENS, split.keys.end);
    }
    if (has_queries) warp.store(step, split.partial, attended, partial_sums, partial_weights);
    __syncthreads();
  }
}
