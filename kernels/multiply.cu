// W4A8 and W8A8 matrix products on int8 tensor cores, with the residual add or the activation fused in.
//
// Weights are the mma's A operand and tokens its B, so eight candidates fill an instruction with no padding.
// Nothing is rescaled inside the K loop. The sums are exact, and so the same under every tiling and split.
//
// Macros: WARP_TILES (of 16 rows; even), WARP_GROUPS (of 8 tokens), ROW_WARPS, TOKEN_WARPS, SHARED_BYTES.
#include "step.cuh"

constexpr int THREADS = 32 * ROW_WARPS * TOKEN_WARPS;
constexpr int TILES = ROW_WARPS * WARP_TILES;
constexpr int ROWS = 16 * TILES;
constexpr int TOKENS = 8 * TOKEN_WARPS * WARP_GROUPS;
constexpr int STEP_COLUMNS = 64;

enum Sink : u32 { STORE, ADD, GATE, GELU };

struct Product {
  const u8 *nibbles, *headers, *bytes;
  // Biases may be null.
  const float *row_scales, *biases;
  const u8* activations;
  const TokenSummary* summaries;
  float* out;
  // For split patches. Both are zero between launches.
  int *partial_sums, *arrivals;
  u32 rows, four_bit_rows, columns, tokens;
  Sink sink;
  // The output is cut into patches of ROWS × TOKENS. Those that fill whole waves of the GPU get a block each.
  // The rest are split along K, so that the last wave is full too.
  u32 whole_patches, split_patches, splits;
};

// What one block computes.
struct Patch {
  u32 first_row, end_row, first_token, first_step, steps;
};

using Sums = FragC<int>[WARP_TILES][WARP_GROUPS];

extern __shared__ __align__(128) u8 shared[];

INLINE u32 warp_tile() { return threadIdx.x / 32 % ROW_WARPS * WARP_TILES; }
INLINE u32 warp_token() { return threadIdx.x / 32 / ROW_WARPS * WARP_GROUPS * 8; }

// A stage holds 64 columns of the patch: weights, then activations, then headers.
template <int BITS> struct Stage {
  static constexpr int TILE_BYTES = 16 * STEP_COLUMNS * BITS / 8;
  static constexpr int TILE_HEADER_BYTES = BITS == 4 ? 32 : 0;
  static constexpr int ACTIVATIONS = TILES * TILE_BYTES;
  static constexpr int HEADERS = ACTIVATIONS + TOKENS * STEP_COLUMNS;
  static constexpr int BYTES = HEADERS + TILES * TILE_HEADER_BYTES;
  static constexpr int COUNT = SHARED_BYTES / BYTES < 8 ? SHARED_BYTES / BYTES : 8;
  static_assert(COUNT >= 3, "too few stages to hide a copy");

  static INLINE u32 after(u32 offset) { return offset == (COUNT - 1) * BYTES ? 0 : offset + BYTES; }

  // Swizzles, in 16-byte chunks. Half a warp reads 32 bytes from each of four 64-byte quads, and ldmatrix reads
  // one chunk of eight tokens. Either way, the pieces must fall in different banks.
  static INLINE u32 weight_chunk(u32 chunk) { return chunk ^ (chunk >> 2 & 2); }
  static INLINE u32 activation_chunk(u32 chunk) { return chunk ^ (chunk >> 3 & 3); }
};

// One thread's share of copying equal pieces of several rows, 16 bytes at a time.
template <int PIECES, int PIECE_BYTES> struct Copier {
  static constexpr int PIECE_CHUNKS = PIECE_BYTES / 16, CHUNKS = PIECES * PIECE_CHUNKS;
  static constexpr int ROUNDS = ceil_div(CHUNKS, THREADS);
  const u8* from;
  u32 offsets[ROUNDS];

  // Rows from `present` on repeat the last one, whose results are then not stored.
  INLINE Copier(const u8* rows, u32 first, u32 present, u32 row_steps, u32 first_step)
      : from(rows + (u64(first) * row_steps + first_step) * PIECE_BYTES) {
    UNROLL for (int round = 0; round < ROUNDS; round++) {
      u32 chunk = round * THREADS + threadIdx.x;
      offsets[round] = min(chunk / PIECE_CHUNKS, present - 1) * row_steps * PIECE_BYTES + chunk % PIECE_CHUNKS * 16;
    }
  }

  // `to` is where this thread's first chunk goes. The swizzles repeat within a round.
  INLINE void copy_next(u32 to) {
    UNROLL for (int round = 0; round < ROUNDS; round++) {
      if (CHUNKS % THREADS == 0 || threadIdx.x < CHUNKS) copy_async(to + round * THREADS * 16, from + offsets[round]);
    }
    from += PIECE_BYTES;
  }
};

// A warp's operands for 32 columns, as they come from shared memory.
//
// A lane reads two neighbouring rows in one go, so the mma's rows g and g + 8 are the tile's rows 2g and 2g + 1.
template <int BITS> struct Operands {
  using S = Stage<BITS>;
  uint2 weights[WARP_TILES][BITS / 4];
  u32 headers[WARP_TILES];
  FragB tokens[WARP_GROUPS];

  INLINE void load(u32 stage, int half) {
    const u32 lane = threadIdx.x % 32, g = lane / 4, t = lane % 4;
    const u8* quads = shared + stage + warp_tile() * S::TILE_BYTES + S::weight_chunk(4 * t + g / 2) * 16 + g % 2 * 8;
    UNROLL for (int tile = 0; tile < WARP_TILES; tile++) {
      UNROLL for (int i = 0; i < BITS / 4; i++) {
        weights[tile][i] = *(const uint2*)(quads + tile * S::TILE_BYTES + (half * BITS / 4 + i) * 256);
      }
      if (BITS == 4) headers[tile] = *(const u16*)(shared + stage + S::HEADERS + (warp_tile() + tile) * 32 + half * 16 + 2 * g);
    }
    const u32 token = warp_token() + lane % 8 + (WARP_GROUPS > 1 ? lane / 16 * 8 : 0);
    const u32 address = shared_address(shared) + stage + S::ACTIVATIONS + S::activation_chunk(4 * token + 2 * half + lane / 8 % 2) * 16;
    if constexpr (WARP_GROUPS == 1) {
      load_matrices(tokens[0], address);
    } else {
      UNROLL for (int group = 0; group < WARP_GROUPS; group += 2) {
        load_matrices(tokens[group], tokens[group + 1], address + group * 8 * STEP_COLUMNS);
      }
    }
  }

  // A weight is step × nibble + 128 − floor(step × zero / 4), and no legal header carries from one byte to the next.
  // So one multiply-add expands four. The offset is the second byte of 0x80e0 − 64 × step × zero, which is worked out
  // for both rows in the halves of a word: 0x80c0 would be exact, and the rest absorbs the carry between the halves.
  static INLINE FragA expand(uint2 nibbles, u32 two_headers) {
    const u32 halves = __byte_perm(two_headers, 0, 0x4140);
    const u32 minus_zeros = (0x10000 - 64 * 23) * 0x10001u - 4 * (halves & 0x00f000f0);
    const u32 both_steps = (halves & 0x000f000f) + 0x00010001;
    const u32 steps[2] = {both_steps & 0xffff, both_steps >> 16}, rows[2] = {nibbles.x, nibbles.y};
    FragA a;
    UNROLL for (int row = 0; row < 2; row++) {
      const u32 offsets = __byte_perm(steps[row] * minus_zeros + 0x80e080e0, 0, row ? 0x3333 : 0x1111);
      a.x[row] = (rows[row] & 0x0f0f0f0f) * steps[row] + offsets;
      a.x[row + 2] = (rows[row] >> 4 & 0x0f0f0f0f) * steps[row] + offsets;
    }
    return a;
  }

  INLINE void multiply(Sums& sums) const {
    UNROLL for (int tile = 0; tile < WARP_TILES; tile++) {
      FragA a;
      if constexpr (BITS == 4) {
        a = expand(weights[tile][0], headers[tile]);
      } else {
        a = {{weights[tile][0].x, weights[tile][0].y, weights[tile][1].x, weights[tile][1].y}};
      }
      UNROLL for (int group = 0; group < WARP_GROUPS; group++) mma(sums[tile][group], a, tokens[group]);
    }
  }
};

// Copies run several stages ahead of the arithmetic, and loads from shared memory half a stage ahead.
template <int BITS> INLINE void accumulate(const Product& p, const Patch& patch, Sums& sums) {
  using S = Stage<BITS>;
  const u32 row_steps = p.columns / STEP_COLUMNS, tiles = (patch.end_row - patch.first_row) / 16;
  const u32 first_tile = (BITS == 4 ? patch.first_row : patch.first_row - p.four_bit_rows) / 16;
  Copier<TILES, S::TILE_BYTES> weights(BITS == 4 ? p.nibbles : p.bytes, first_tile, tiles, row_steps, patch.first_step);
  Copier<TILES, 32> headers(p.headers, first_tile, tiles, row_steps, patch.first_step);
  Copier<TOKENS, STEP_COLUMNS> activations(p.activations, patch.first_token, p.tokens - patch.first_token, row_steps, patch.first_step);

  auto fetch_weights = [&](u32 stage) {
    weights.copy_next(shared_address(shared) + stage + S::weight_chunk(threadIdx.x) * 16);
    if (BITS == 4) headers.copy_next(shared_address(shared) + stage + S::HEADERS + threadIdx.x * 16);
  };
  auto fetch_activations = [&](u32 stage) {
    activations.copy_next(shared_address(shared) + stage + S::ACTIVATIONS + S::activation_chunk(threadIdx.x) * 16);
  };

  // The first weights are on their way before the activations exist.
  UNROLL for (int step = 0; step < S::COUNT - 1; step++) {
    if (step < patch.steps) fetch_weights(step * S::BYTES);
  }
  await_earlier_kernels();
  UNROLL for (int step = 0; step < S::COUNT - 1; step++) {
    if (step < patch.steps) fetch_activations(step * S::BYTES);
    // Committed even if empty, so that a wait always counts the same number of groups.
    commit_copies();
  }
  u32 filling = (S::COUNT - 1) * S::BYTES, reading = 0;
  await_copies<S::COUNT - 2>();
  __syncthreads();
  Operands<BITS> first, second;
  first.load(reading, 0);

#pragma unroll 1
  for (u32 step = 0; step < patch.steps; step++) {
    second.load(reading, 1);
    if (step + S::COUNT - 1 < patch.steps) fetch_weights(filling), fetch_activations(filling);
    commit_copies();
    first.multiply(sums);
    await_copies<S::COUNT - 2>();
    __syncthreads();
    filling = reading, reading = S::after(reading);
    // After the last step this reads a stale stage, and nothing uses it.
    first.load(reading, 0);
    second.multiply(sums);
  }
}

// Pairs each of a thread's sums with its place among a patch's totals.
template <typename Visit> INLINE void each_sum(Sums& sums, int* totals, Visit visit) {
  UNROLL for (int i = 0; i < WARP_TILES * WARP_GROUPS * 4; i++) {
    visit(sums[i / 4 / WARP_GROUPS][i / 4 % WARP_GROUPS].x[i % 4], totals + i * THREADS + threadIdx.x);
  }
}

// Adds a block's sums to its patch's. The last block to arrive gets the totals, and true.
INLINE bool combine(const Product& p, u32 slot, Sums& sums) {
  __shared__ bool is_last;
  int* totals = p.partial_sums + u64(slot) * ROWS * TOKENS;
  each_sum(sums, totals, [](int sum, int* total) { atomicAdd(total, sum); });
  __threadfence();
  __syncthreads();
  if (threadIdx.x == 0) is_last = atomicAdd(p.arrivals + slot, 1) == p.splits - 1;
  __syncthreads();
  if (!is_last) return false;
  __threadfence();
  each_sum(sums, totals, [](int& sum, int* total) { sum = __ldcg(total); });
  each_sum(sums, totals, [](int, int* total) { *total = 0; });
  if (threadIdx.x == 0) p.arrivals[slot] = 0;
  return true;
}

INLINE float times_sigmoid(float value, float of) { return __fdividef(value, 1.0f + fast_exp2(-LOG2_E * of)); }
INLINE float gated(float gate, float up) { return times_sigmoid(gate, gate) * up; }
INLINE float gelu(float x) { return times_sigmoid(x, x * fmaf(x * x, 0.071354816f, 1.5957692f)); }

// Removes the weights' bias of 128, applies both scales, and puts the results where they belong.
INLINE void deliver(const Product& p, const Patch& patch, const Sums& sums) {
  const u32 g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
  const u32 first_row = patch.first_row + 16 * warp_tile();
  // Row ranges are multiples of 64, and so of a warp's rows.
  if (first_row >= patch.end_row) return;
  float2 row_scales[WARP_TILES], biases[WARP_TILES] = {};
  UNROLL for (int tile = 0; tile < WARP_TILES; tile++) {
    row_scales[tile] = __ldg((const float2*)(p.row_scales + first_row + 16 * tile) + g);
    if (p.biases) biases[tile] = __ldg((const float2*)(p.biases + first_row + 16 * tile) + g);
  }

  UNROLL for (int i = 0; i < 2 * WARP_GROUPS; i++) {
    const u32 token = patch.first_token + warp_token() + i / 2 * 8 + 2 * t + i % 2;
    if (token >= p.tokens) continue;
    const TokenSummary summary = p.summaries[token];
    float2 values[WARP_TILES];
    UNROLL for (int tile = 0; tile < WARP_TILES; tile++) {
      const int* sum = sums[tile][i / 2].x + i % 2;
      values[tile].x = float(sum[0] - 128 * summary.sum) * (row_scales[tile].x * summary.scale) + biases[tile].x;
      values[tile].y = float(sum[2] - 128 * summary.sum) * (row_scales[tile].y * summary.scale) + biases[tile].y;
    }
    const u64 at = u64(token) * p.rows + first_row;
    if (p.sink == GATE) {
      UNROLL for (int pair = 0; pair < WARP_TILES / 2; pair++) {
        const float2 gate = values[2 * pair], up = values[2 * pair + 1];
        ((float2*)(p.out + at / 2))[8 * pair + g] = make_float2(gated(gate.x, up.x), gated(gate.y, up.y));
      }
      continue;
    }
    float2* out = (float2*)(p.out + at) + g;
    if (p.sink == ADD) {
      UNROLL for (int tile = 0; tile < WARP_TILES; tile++) {
        const float2 before = out[8 * tile];
        values[tile].x += before.x, values[tile].y += before.y;
      }
    } else if (p.sink == GELU) {
      UNROLL for (int tile = 0; tile < WARP_TILES; tile++) values[tile] = make_float2(gelu(values[tile].x), gelu(values[tile].y));
    }
    UNROLL for (int tile = 0; tile < WARP_TILES; tile++) out[8 * tile] = values[tile];
  }
}

extern "C" __global__ void __launch_bounds__(THREADS) multiply(const Product p) {
  const bool is_split = blockIdx.x >= p.whole_patches;
  const u32 slot = is_split ? (blockIdx.x - p.whole_patches) % p.split_patches : 0;
  const u32 part = is_split ? (blockIdx.x - p.whole_patches) / p.split_patches : 0, parts = is_split ? p.splits : 1;
  const u32 index = is_split ? p.whole_patches + slot : blockIdx.x;

  // Neighbouring blocks share weights, which therefore cross the memory bus once. No patch mixes precisions.
  const u32 token_patches = (p.tokens + TOKENS - 1) / TOKENS, row_patch = index / token_patches;
  const u32 four_bit_patches = (p.four_bit_rows + ROWS - 1) / ROWS, row_steps = p.columns / STEP_COLUMNS;
  const bool is_four_bit = row_patch < four_bit_patches;
  Patch patch;
  patch.first_row = is_four_bit ? row_patch * ROWS : p.four_bit_rows + (row_patch - four_bit_patches) * ROWS;
  patch.end_row = is_four_bit ? p.four_bit_rows : p.rows;
  patch.first_token = index % token_patches * TOKENS;
  patch.first_step = row_steps * part / parts;
  patch.steps = row_steps * (part + 1) / parts - patch.first_step;

  Sums sums = {};
  if (is_four_bit) {
    accumulate<4>(p, patch, sums);
  } else {
    accumulate<8>(p, patch, sums);
  }
  if (!is_split || combine(p, slot, sums)) deliver(p, patch, sums);
}
