// What the W4A8 and W8A8 GEMMs share: their work, the expansion of 4-bit weights, split-K and the epilogue.
//
// Weights are the mma's A operand and tokens its B, so eight candidates fill an instruction with no padding.
// Nothing is rescaled inside the K loop. The sums are exact, and so the same under every tiling and split.
//
// Macros: WARP_TILES (of 16 rows; even), WARP_GROUPS (of 8 tokens), ROW_WARPS, TOKEN_WARPS, ADAPTS (whether some tokens have
// adapters).
#pragma once
#include "activation.cuh"
#include "expand.cuh"

constexpr int WARPS = ROW_WARPS * TOKEN_WARPS;
constexpr int TILES = ROW_WARPS * WARP_TILES;
constexpr int ROWS = 16 * TILES;
constexpr int TOKENS = 8 * TOKEN_WARPS * WARP_GROUPS;
// Whether the sums leave registers to load the epilogue's inputs early.
constexpr bool HAS_SPARE_REGISTERS = WARP_TILES * WARP_GROUPS <= 16;

enum EpilogueKind : u32 { STORE, ADD, GATE, GELU };

struct GemmArguments {
  const u8 *nibbles, *headers, *bytes;
  // Biases may be null.
  const float *row_scales, *biases;
  const u8* activations;
  const TokenSummary* summaries;
  // bf16 for GATE and GELU, and otherwise f32.
  void* out;
  // For split-K. The arrivals are zero between launches.
  int4* partial_sums;
  u32* arrivals;
  u32 rows, four_bit_rows, columns, tokens;
  EpilogueKind epilogue;
  // The output is cut into block tiles of ROWS × TOKENS. Those that fill whole waves of the GPU are a task each.
  // The rest are split along K, so that the last wave is full too.
  u32 whole_tiles, split_tiles, splits;
  // Whether the weights leave L2 before anything else does. Only the TMA takes that policy.
  u32 evicts_first, padding;
  Expand expand;
};

// A block tile, or one split of it. K is counted in steps of STEP_COLUMNS.
struct Task {
  bool is_four_bit, is_split;
  u32 slot, split;
  u32 first_row, end_row, first_token, first_step, steps;

  INLINE Task(const GemmArguments& p, u32 index, u32 step_columns) : is_split(index >= p.whole_tiles), slot(0), split(0), first_step(0) {
    steps = (p.columns + step_columns - 1) / step_columns;
    if (is_split) {
      slot = (index - p.whole_tiles) % p.split_tiles;
      split = (index - p.whole_tiles) / p.split_tiles;
      index = p.whole_tiles + slot;
      first_step = steps * split / p.splits;
      steps = steps * (split + 1) / p.splits - first_step;
    }
    // Neighbouring tasks share weights, which therefore cross the memory bus once. No task mixes precisions.
    const u32 across = (p.tokens + TOKENS - 1) / TOKENS;
    const u32 down = index / across;
    const u32 four_bit_tiles = (p.four_bit_rows + ROWS - 1) / ROWS;
    is_four_bit = down < four_bit_tiles;
    first_row = is_four_bit ? down * ROWS : p.four_bit_rows + (down - four_bit_tiles) * ROWS;
    end_row = is_four_bit ? p.four_bit_rows : p.rows;
    first_token = index % across * TOKENS;
  }

  // Among the tiles of its precision.
  INLINE u32 first_tile(const GemmArguments& p) const { return (is_four_bit ? first_row : first_row - p.four_bit_rows) / 16; }
};

using Sums = FragC<int>[WARP_TILES][WARP_GROUPS];

INLINE u32 warp_tile() { return threadIdx.x / 32 % ROW_WARPS * WARP_TILES; }
INLINE u32 warp_token() { return TOKEN_WARPS == 1 ? 0 : threadIdx.x / 32 / ROW_WARPS * WARP_GROUPS * 8; }

// A lane reads two neighbouring rows of a tile in one go, and they become the mma's rows g and g + 8. Swapping the
// upper two bits of g spreads each half of a warp over all the banks, under the TMA's swizzle and our own.
INLINE u32 row_pair() {
  const u32 g = threadIdx.x % 32 / 4;
  return g & 1 | g << 1 & 4 | g >> 1 & 2;
}

// A warp's 16 × 32 weights, as they come from shared memory.
template <int BITS> struct PackedWeights;

template <> struct PackedWeights<8> {
  uint2 words[2];

  INLINE FragA expand() const { return {{words[0].x, words[0].y, words[1].x, words[1].y}}; }
};

template <> struct PackedWeights<4> {
  uint2 words[1];
  u32 two_headers;

  // A weight is step × nibble + 128 − floor(step × zero / 4), and no legal header carries from one byte to the next.
  // So one multiply-add expands four. The offset is the second byte of 0x80e0 − 64 × step × zero, which is worked out
  // for both rows in the halves of a word: 0x80c0 would be exact, and the rest absorbs the carry between the halves.
  INLINE FragA expand() const {
    const u32 halves = __byte_perm(two_headers, 0, 0x4140);
    const u32 minus_zeros = (0x10000 - 64 * 23) * 0x10001u - 4 * (halves & 0x00f000f0);
    const u32 both_steps = (halves & 0x000f000f) + 0x00010001;
    const u32 steps[2] = {both_steps & 0xffff, both_steps >> 16};
    const u32 rows[2] = {words[0].x, words[0].y};
    FragA a;
    UNROLL for (int row = 0; row < 2; row++) {
      const u32 offsets = __byte_perm(steps[row] * minus_zeros + 0x80e080e0, 0, row ? 0x3333 : 0x1111);
      a.x[row] = (rows[row] & 0x0f0f0f0f) * steps[row] + offsets;
      a.x[row + 2] = (rows[row] >> 4 & 0x0f0f0f0f) * steps[row] + offsets;
    }
    return a;
  }
};

// Split-K. Each warp leaves its sums in L2, and the last of a block tile's splits to do so adds the others' to its own.
// No warp waits for another, so the splits need not run at the same time.
struct SplitSums {
  static constexpr int FRAGMENTS = WARP_TILES * WARP_GROUPS;
  const GemmArguments& p;
  const Task& task;

  INLINE u32 warp_slot() const { return task.slot * WARPS + threadIdx.x / 32; }
  INLINE int4* of_split(u32 split) const { return p.partial_sums + (u64(warp_slot()) * p.splits + split) * FRAGMENTS * 32 + threadIdx.x % 32; }

  // Returns whether this warp is the last.
  INLINE bool leave(const Sums& sums) const {
    int4* const ours = of_split(task.split);
    UNROLL for (int i = 0; i < FRAGMENTS; i++) {
      const int* sum = sums[i / WARP_GROUPS][i % WARP_GROUPS].x;
      __stcg(ours + i * 32, make_int4(sum[0], sum[1], sum[2], sum[3]));
    }
    __syncwarp();
    const bool is_first_lane = threadIdx.x % 32 == 0;
    const u32 earlier = is_first_lane ? count_arrival(p.arrivals + warp_slot()) : 0;
    if (__shfl_sync(ALL_LANES, earlier, 0) != p.splits - 1) return false;
    __syncwarp();
    if (is_first_lane) p.arrivals[warp_slot()] = 0;
    return true;
  }

  // About 16 loads are in flight: several splits of a small tile, or a part of one split of a large tile.
  INLINE void add_others(Sums& sums) const {
    constexpr int PART = ceil_div(FRAGMENTS, ceil_div(FRAGMENTS, 16));
    constexpr int AT_ONCE = 16 / PART;
    UNROLL for (int start = 0; start < FRAGMENTS; start += PART) {
#pragma unroll 1
      for (u32 first = 0; first < p.splits - 1; first += AT_ONCE) {
        UNROLL for (int next = 0; next < AT_ONCE; next++) {
          const u32 other = first + next;
          const int4* theirs = of_split(other + (other >= task.split));
          UNROLL for (int i = start; i < start + PART && i < FRAGMENTS; i++) {
            const int4 part = next == 0 || other < p.splits - 1 ? __ldcg(theirs + i * 32) : int4{};
            int* sum = sums[i / WARP_GROUPS][i % WARP_GROUPS].x;
            sum[0] += part.x, sum[1] += part.y, sum[2] += part.z, sum[3] += part.w;
          }
        }
      }
    }
  }
};

// Removes the weights' bias of 128, applies both scales, and puts a warp's results where they belong. It writes whole
// groups of tokens, for which the buffers are padded.
//
// `Residual` adds to the residual stream: `fetch` gives what its `add` needs of the old values.
template <typename Residual> struct Epilogue {
  // A token's inputs are loaded this many groups before their use, so that the loads overlap.
  static constexpr int AHEAD = clamp((WARP_GROUPS > 16 ? 4 : 6) / WARP_TILES, 1, WARP_GROUPS);

  struct __align__(16) Summaries { TokenSummary of_token[2]; };

  // What a lane needs for its two tokens of a group.
  struct Inputs {
    Summaries summaries;
    float2 before[2][WARP_TILES];
  };

  const GemmArguments& p;
  const Task& task;
  // The first of this lane's.
  const u32 row, token;
  // How many are left from the warp's first on. Row ranges are multiples of 64, so a warp has all its rows or none.
  const int groups;
  float2 row_scales[WARP_TILES] = {};

  INLINE Epilogue(const GemmArguments& p, const Task& task)
      : p(p), task(task), row(task.first_row + 16 * warp_tile() + 2 * row_pair()),
        token(task.first_token + warp_token() + threadIdx.x % 4 * 2),
        groups(row < task.end_row ? ceil_div(p.tokens, 8) - int(task.first_token + warp_token()) / 8 : 0) {
    UNROLL for (int tile = 0; tile < WARP_TILES; tile++) {
      if (groups > 0) row_scales[tile] = __ldg((const float2*)(p.row_scales + row + 16 * tile));
    }
  }

  // Where this lane's results go for one token after another.
  struct Cursor {
    u8* at;
    u32 stride;

    // Steps to the lane's second token of a group, or from there to the next group.
    template <typename T> INLINE T* take(int i) {
      T* here = (T*)at;
      at += i == 0 ? stride : 7 * stride;
      return here;
    }
  };

  INLINE Cursor cursor(u32 width, u32 column, u32 value_bytes) const {
    return {(u8*)p.out + (u64(token) * width + column) * value_bytes, width * value_bytes};
  }

  INLINE void load(Inputs& inputs, int group, EpilogueKind kind, Cursor& residual) const {
    if (group < groups) inputs.summaries = ((const Summaries*)(p.summaries + token))[4 * group];
    UNROLL for (int i = 0; i < 2; i++) {
      const float2* from = residual.template take<float2>(i);
      UNROLL for (int tile = 0; tile < WARP_TILES; tile++) {
        if (kind == ADD && group < groups) inputs.before[i][tile] = Residual::fetch(from + 8 * tile);
      }
    }
  }

  template <EpilogueKind KIND> static INLINE void store(u32* out, const float2 (&values)[WARP_TILES], const float2 (&before)[WARP_TILES]) {
    UNROLL for (int tile = 0; tile < WARP_TILES; tile++) {
      if constexpr (KIND == STORE) {
        ((float2*)out)[8 * tile] = values[tile];
      } else if constexpr (KIND == ADD) {
        Residual::add((float2*)out + 8 * tile, before[tile], values[tile]);
      } else if constexpr (KIND == GELU) {
        out[8 * tile] = pack_bf16(gelu(values[tile].x), gelu(values[tile].y));
      } else if (tile % 2 == 0) {
        // Tiles of gate and of up take turns.
        const float2 gate = values[tile], up = values[tile + 1];
        out[4 * tile] = pack_bf16(gated(gate.x, up.x), gated(gate.y, up.y));
      }
    }
  }

  INLINE void load_biases(float2 (&biases)[WARP_TILES]) const {
    UNROLL for (int tile = 0; tile < WARP_TILES; tile++) {
      if (p.biases) biases[tile] = __ldg((const float2*)(p.biases + row + 16 * tile));
    }
  }

  // One token's products with this lane's two rows of a tile.
  INLINE float2 products(const int* sum, int tile, TokenSummary summary, float2 bias) const {
    return make_float2(float(sum[0] - 128 * summary.sum) * (row_scales[tile].x * summary.scale) + bias.x,
                       float(sum[2] - 128 * summary.sum) * (row_scales[tile].y * summary.scale) + bias.y);
  }

  // Replaces each sum by the bits of its product, with the adapter's part added.
  INLINE void adapt(Sums& sums) const {
    float2 biases[WARP_TILES] = {};
    load_biases(biases);
    UNROLL for (int group = 0; group < WARP_GROUPS; group++) {
      if (group >= groups) break;
      const Summaries summaries = ((const Summaries*)(p.summaries + token))[4 * group];
      UNROLL for (int i = 0; i < 2 * WARP_TILES; i++) {
        int* sum = sums[i / 2][group].x + i % 2;
        const float2 both = products(sum, i / 2, summaries.of_token[i % 2], biases[i / 2]);
        sum[0] = __float_as_int(both.x), sum[2] = __float_as_int(both.y);
      }
    }
    Expander{p.expand, p.epilogue == GATE, task.first_row + 16 * warp_tile(), task.first_token + warp_token(), row_pair()}.add_to(sums);
  }

  // Compiled for each kind, so that a group's arithmetic has no branches.
  template <EpilogueKind KIND> INLINE void finish(const Sums& sums, Inputs (&inputs)[WARP_GROUPS], Cursor residual) const {
    float2 biases[WARP_TILES] = {};
    load_biases(biases);
    Cursor out = KIND == GATE ? cursor(p.rows / 2, row / 2 + row_pair(), sizeof(bf16)) : cursor(p.rows, row, KIND == GELU ? sizeof(bf16) : sizeof(float));
    UNROLL for (int group = 0; group < WARP_GROUPS; group++) {
      if (group >= groups) return;
      if (group + AHEAD < WARP_GROUPS) load(inputs[group + AHEAD], group + AHEAD, KIND, residual);
      UNROLL for (int i = 0; i < 2; i++) {
        const TokenSummary summary = inputs[group].summaries.of_token[i];
        float2 values[WARP_TILES];
        UNROLL for (int tile = 0; tile < WARP_TILES; tile++) {
          const int* sum = sums[tile][group].x + i;
          values[tile] = ADAPTS ? make_float2(__int_as_float(sum[0]), __int_as_float(sum[2])) : products(sum, tile, summary, biases[tile]);
        }
        store<KIND>(out.template take<u32>(i), values, inputs[group].before[i]);
      }
    }
  }

  INLINE void run(Sums& sums) const {
    if (groups <= 0) return;
    const SplitSums splits{p, task};
    if (task.is_split && !splits.leave(sums)) return;
    constexpr bool LOADS_FIRST = HAS_SPARE_REGISTERS && !ADAPTS;
    if (task.is_split && !LOADS_FIRST) splits.add_others(sums);
    if constexpr (ADAPTS) adapt(sums);
    Inputs inputs[WARP_GROUPS] = {};
    Cursor residual = cursor(p.rows, row, sizeof(float));
    UNROLL for (int group = 0; group < AHEAD; group++) load(inputs[group], group, p.epilogue, residual);
    if (task.is_split && LOADS_FIRST) splits.add_others(sums);
    switch (p.epilogue) {
      case STORE: return finish<STORE>(sums, inputs, residual);
      case ADD: return finish<ADD>(sums, inputs, residual);
      case GATE: return finish<GATE>(sums, inputs, residual);
      case GELU: return finish<GELU>(sums, inputs, residual);
    }
  }
};

// Runs a task, whose K loop is `accumulate(sums)`.
template <typename Residual, typename Accumulate> INLINE void run_task(const GemmArguments& p, const Task& task, Accumulate accumulate) {
  Sums sums = {};
  if constexpr (HAS_SPARE_REGISTERS) {
    // The loop hides the row scales' way from memory.
    const Epilogue<Residual> epilogue(p, task);
    accumulate(sums);
    epilogue.run(sums);
  } else {
    accumulate(sums);
    Epilogue<Residual>(p, task).run(sums);
  }
}

struct LoadedResidual {
  static INLINE float2 fetch(const float2* from) { return *from; }

  static INLINE void add(float2* to, float2 before, float2 values) {
    *to = make_float2(add_flushing(before.x, values.x), add_flushing(before.y, values.y));
  }
};
