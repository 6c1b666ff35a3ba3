// The GEMM of every card: mma.sync, fed by a pipeline of cp.async. A block takes a task.
//
// Macros: those of gemm.cuh, SHARED_BYTES.
#include "gemm.cuh"

constexpr int THREADS = 32 * WARPS;
constexpr int STEP_COLUMNS = 64;

extern __shared__ __align__(128) u8 shared[];

// A stage holds one step of the block tile: weights, then activations, then headers.
template <int BITS> struct Stage {
  static constexpr int TILE_BYTES = 16 * STEP_COLUMNS * BITS / 8;
  static constexpr int TILE_HEADER_BYTES = BITS == 4 ? 32 : 0;
  static constexpr int ACTIVATIONS = TILES * TILE_BYTES;
  static constexpr int HEADERS = ACTIVATIONS + TOKENS * STEP_COLUMNS;
  static constexpr int BYTES = HEADERS + TILES * TILE_HEADER_BYTES;
  static constexpr int COUNT = clamp(SHARED_BYTES / BYTES, 0, 8);
  static_assert(COUNT >= 3, "too few stages to hide a copy");

  static INLINE u32 after(u32 offset) { return offset == (COUNT - 1) * BYTES ? 0 : offset + BYTES; }

  // Swizzles, in 16-byte chunks. Half a warp reads two chunks from each of four 64-byte quads, and ldmatrix reads
  // one chunk of eight tokens. Either way, the pieces must fall in different banks.
  static INLINE u32 weight_chunk(u32 chunk) { return chunk ^ (chunk >> 3 & 1); }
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
  INLINE void copy_next(bool exists, u32 to) {
    const bool wanted = exists && (CHUNKS % THREADS == 0 || threadIdx.x < CHUNKS);
    UNROLL for (int round = 0; round < ROUNDS; round++) copy_async_if(wanted, to + round * THREADS * 16, from + offsets[round]);
    from += PIECE_BYTES;
  }
};

// A warp's operands for 32 columns.
template <int BITS> struct Operands {
  using S = Stage<BITS>;
  PackedWeights<BITS> weights[WARP_TILES];
  FragB tokens[WARP_GROUPS];

  INLINE void load(u32 stage, int half) {
    const u32 lane = threadIdx.x % 32;
    const u8* quads = shared + stage + warp_tile() * S::TILE_BYTES + S::weight_chunk(lane % 4 * 4 + row_pair() / 2) * 16 + row_pair() % 2 * 8;
    const u8* headers = shared + stage + S::HEADERS + warp_tile() * 32 + half * 16 + 2 * row_pair();
    UNROLL for (int tile = 0; tile < WARP_TILES; tile++) {
      UNROLL for (int i = 0; i < BITS / 4; i++) {
        weights[tile].words[i] = *(const uint2*)(quads + tile * S::TILE_BYTES + (half * BITS / 4 + i) * 256);
      }
      if constexpr (BITS == 4) weights[tile].two_headers = *(const u16*)(headers + tile * 32);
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

  INLINE void multiply(Sums& sums) const {
    UNROLL for (int tile = 0; tile < WARP_TILES; tile++) {
      const FragA a = weights[tile].expand();
      UNROLL for (int group = 0; group < WARP_GROUPS; group++) mma(sums[tile][group], a, tokens[group]);
    }
  }
};

// Copies run several stages ahead of the arithmetic, and loads from shared memory half a stage ahead.
template <int BITS> INLINE void accumulate(const GemmArguments& p, const Task& task, Sums& sums) {
  using S = Stage<BITS>;
  const u32 row_steps = p.columns / STEP_COLUMNS;
  const u32 tiles = (task.end_row - task.first_row) / 16;
  Copier<TILES, S::TILE_BYTES> weights(BITS == 4 ? p.nibbles : p.bytes, task.first_tile(p), tiles, row_steps, task.first_step);
  Copier<TILES, 32> headers(p.headers, task.first_tile(p), tiles, row_steps, task.first_step);
  Copier<TOKENS, STEP_COLUMNS> activations(p.activations, task.first_token, p.tokens - task.first_token, row_steps, task.first_step);

  const u32 weights_to = shared_address(shared) + S::weight_chunk(threadIdx.x) * 16;
  auto fetch_weights = [&](u32 step, u32 stage) {
    weights.copy_next(step < task.steps, weights_to + stage);
    if (BITS == 4) headers.copy_next(step < task.steps, shared_address(shared) + stage + S::HEADERS + threadIdx.x * 16);
  };
  // Commits even an empty group, so that a wait always counts the same number of them.
  auto fetch_activations = [&](u32 step, u32 stage) {
    activations.copy_next(step < task.steps, shared_address(shared) + stage + S::ACTIVATIONS + S::activation_chunk(threadIdx.x) * 16);
    commit_copies();
  };

  // The first weights are on their way before the activations exist.
  UNROLL for (int step = 0; step < S::COUNT - 1; step++) fetch_weights(step, step * S::BYTES);
  await_earlier_kernels();
  UNROLL for (int step = 0; step < S::COUNT - 1; step++) fetch_activations(step, step * S::BYTES);
  u32 filling = (S::COUNT - 1) * S::BYTES;
  u32 reading = 0;
  await_copies<S::COUNT - 2>();
  __syncthreads();
  Operands<BITS> first, second;
  first.load(reading, 0);

#pragma unroll 1
  for (u32 step = 0; step < task.steps; step++) {
    second.load(reading, 1);
    fetch_weights(step + S::COUNT - 1, filling);
    fetch_activations(step + S::COUNT - 1, filling);
    first.multiply(sums);
    await_copies<S::COUNT - 2>();
    __syncthreads();
    filling = reading;
    reading = S::after(reading);
    // After the last step this reads a stale stage, and nothing uses it.
    first.load(reading, 0);
    second.multiply(sums);
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, 1) multiply(const GemmArguments p) {
  admit_later_kernels();
  const Task task(p, blockIdx.x, STEP_COLUMNS);
  run_task<LoadedResidual>(p, task, [&](Sums& sums) {
    if (task.is_four_bit) {
      accumulate<4>(p, task, sums);
    } else {
      accumulate<8>(p, task, sums);
    }
  });
}
