// Hopper's GEMM: persistent and warp-specialized. One thread feeds a ring of stages by TMA, and runs on into the next
// task while the consumer warpgroups finish theirs. They expand the weights in registers, and issue wgmmas.
//
// Macros: those of gemm.cuh (with two tiles to a warp, and whole warpgroups along the rows), SHARED_BYTES,
// PRODUCER_WARPS (1, or 4 to give their registers to the consumers), BLOCKS (that share a multiprocessor).
#include "gemm.cuh"
#include "hopper.cuh"

constexpr int THREADS = 32 * (WARPS + PRODUCER_WARPS);
constexpr bool MOVES_REGISTERS = PRODUCER_WARPS == 4;
constexpr int PRODUCER_REGISTERS = 24, CONSUMER_REGISTERS = BLOCKS == 1 ? 240 : 232;
constexpr int STEP_COLUMNS = 128;
constexpr int MAX_STAGES = 16;

struct TensorMaps { TensorMap nibbles, headers, bytes, activations; };

extern __shared__ __align__(1024) u8 shared[];

// A stage holds one step of the block tile: activations, then weights, then headers. Swizzles repeat every 1,024 bytes.
template <int BITS> struct Stage {
  static constexpr int TILE_BYTES = 16 * STEP_COLUMNS * BITS / 8;
  static constexpr int TILE_HEADER_BYTES = BITS == 4 ? 64 : 0;
  static constexpr int WEIGHTS = TOKENS * STEP_COLUMNS;
  static constexpr int HEADERS = WEIGHTS + TILES * TILE_BYTES;
  static constexpr int BYTES = HEADERS + TILES * TILE_HEADER_BYTES;
  static constexpr int STRIDE = ceil_div(BYTES, 1024) * 1024;
  static constexpr int COUNT = clamp((SHARED_BYTES - 16 * MAX_STAGES) / STRIDE, 0, MAX_STAGES);
  static_assert(COUNT >= 3, "too few stages to hide a copy");
};

// A place in the ring. A stage's `full` barrier opens when its copies have landed, and `empty` when every warp has read it.
struct Ring {
  u32 stride, count;
  u32 index = 0, parity = 0;

  // Any 8-bit rows make all the stages large.
  INLINE explicit Ring(const GemmArguments& p)
      : stride(p.four_bit_rows < p.rows ? Stage<8>::STRIDE : Stage<4>::STRIDE), count(p.four_bit_rows < p.rows ? Stage<8>::COUNT : Stage<4>::COUNT) {}

  INLINE u32 offset() const { return index * stride; }
  INLINE Barrier full() const { return {shared_address(shared) + SHARED_BYTES - 16 * MAX_STAGES + 16 * index}; }
  INLINE Barrier empty() const { return {full().address + 8}; }

  INLINE void advance() {
    const bool wraps = index + 1 == count;
    index = wraps ? 0 : index + 1;
    parity ^= wraps;
  }
};

INLINE u32 task_count(const GemmArguments& p) { return p.whole_tiles + p.split_tiles * p.splits; }

struct Producer {
  const GemmArguments& p;
  const TensorMaps& maps;

  // The weights' maps have lines of 128 bytes, since a swizzled box can be no wider.
  INLINE void fetch_weights(const Task& task, u32 step, const Ring& ring) const {
    const u32 to = shared_address(shared) + ring.offset();
    const u32 at = task.first_step + step;
    const CachePolicy policy(p.evicts_first);
    ring.full().arrive_expecting(task.is_four_bit ? Stage<4>::BYTES : Stage<8>::BYTES);
    if (task.is_four_bit) {
      maps.nibbles.copy(to + Stage<4>::WEIGHTS, 0, at * (Stage<4>::TILE_BYTES / 128), task.first_tile(p), ring.full(), policy);
      maps.headers.copy(to + Stage<4>::HEADERS, at * Stage<4>::TILE_HEADER_BYTES, task.first_tile(p), ring.full(), policy);
    } else {
      maps.bytes.copy(to + Stage<8>::WEIGHTS, 0, at * (Stage<8>::TILE_BYTES / 128), task.first_tile(p), ring.full(), policy);
    }
  }

  INLINE void fetch_activations(const Task& task, u32 step, const Ring& ring) const {
    const u32 column = (task.first_step + step) * STEP_COLUMNS;
    maps.activations.copy(shared_address(shared) + ring.offset(), column, task.first_token, ring.full(), CachePolicy(false));
  }

  INLINE void run() const {
    // The ring fills with weights before the activations exist.
    Ring ring(p);
    const Task first(p, blockIdx.x, STEP_COLUMNS);
    const u32 early_steps = min(first.steps, ring.count);
    maps.activations.prefetch();
    for (Ring early(p); early.index < early_steps; early.index++) fetch_weights(first, early.index, early);
    await_earlier_kernels();

    for (u32 index = blockIdx.x; index < task_count(p); index += gridDim.x) {
      const Task task(p, index, STEP_COLUMNS);
#pragma unroll 1
      for (u32 step = 0; step < task.steps; step++, ring.advance()) {
        if (index != blockIdx.x || step >= early_steps) {
          ring.empty().await(ring.parity ^ 1);
          fetch_weights(task, step, ring);
        }
        fetch_activations(task, step, ring);
      }
    }
  }
};

// A warp's tile at the given 32 columns of a stage. The swizzle turns a line's chunks by the line's number.
template <int BITS> INLINE PackedWeights<BITS> load_weights(u32 stage, int tile, int block) {
  using S = Stage<BITS>;
  const u32 quad = threadIdx.x % 4;
  const u32 in_two_lines = (64 * quad + 8 * row_pair()) ^ quad / 2 * 16;
  PackedWeights<BITS> weights;
  UNROLL for (int i = 0; i < BITS / 4; i++) {
    const int lines = block * BITS / 4 + i;
    const u32 at = 256 * lines + (in_two_lines ^ lines % 4 * 32);
    weights.words[i] = *(const uint2*)(shared + stage + S::WEIGHTS + (warp_tile() + tile) * S::TILE_BYTES + at);
  }
  if constexpr (BITS == 4) {
    weights.two_headers = *(const u16*)(shared + stage + S::HEADERS + (warp_tile() + tile) * S::TILE_HEADER_BYTES + 16 * block + 2 * row_pair());
  }
  return weights;
}

INLINE void pin(Sums& sums) {
  UNROLL for (int i = 0; i < WARP_TILES * WARP_GROUPS * 4; i++) pin(sums[i / 4 / WARP_GROUPS][i / 4 % WARP_GROUPS].x[i % 4]);
}

// While one batch of wgmmas runs, the next one's weights are expanded into other registers.
template <int BITS> INLINE void accumulate(const Task& task, Ring& ring, Sums& sums) {
  constexpr int BATCH = WARP_GROUPS <= 16 ? 2 : 1;
  const bool is_first_lane = threadIdx.x % 32 == 0;
  Barrier last_read = ring.empty();
  pin(sums);
#pragma unroll 1
  for (u32 step = 0; step < task.steps; step++, ring.advance()) {
    ring.full().await(ring.parity);
    const u64 activations = operand_descriptor(shared_address(shared) + ring.offset());
    UNROLL for (int first = 0; first < STEP_COLUMNS / 32; first += BATCH) {
      FragA weights[BATCH * WARP_TILES];
      UNROLL for (int i = 0; i < BATCH * WARP_TILES; i++) {
        weights[i] = load_weights<BITS>(ring.offset(), i % WARP_TILES, first + i / WARP_TILES).expand();
      }
      UNROLL for (int i = 0; i < BATCH * WARP_TILES * 4; i++) pin(weights[i / 4].x[i % 4]);
      wgmma_fence();
      UNROLL for (int i = 0; i < BATCH * WARP_TILES; i++) {
        wgmma(sums[i % WARP_TILES], weights[i], activations + (first + i / WARP_TILES) * 32 / 16);
      }
      commit_wgmmas();
      await_wgmmas<1>();
      if (first == 0) last_read.arrive_if(is_first_lane && step > 0);
    }
    last_read = ring.empty();
  }
  await_wgmmas<0>();
  pin(sums);
  last_read.arrive_if(is_first_lane);
}

// Each value gets exactly one addend, so the result is that of a load, an add and a store.
struct ResidualInL2 {
  static INLINE float2 fetch(const float2*) { return {}; }
  static INLINE void add(float2* to, float2, float2 values) { add_in_place(to, values); }
};

INLINE void consume(const GemmArguments& p) {
  Ring ring(p);
  for (u32 index = blockIdx.x; index < task_count(p); index += gridDim.x) {
    const Task task(p, index, STEP_COLUMNS);
    run_task<ResidualInL2>(p, task, [&](Sums& sums) {
      await_earlier_kernels();
      if (task.is_four_bit) {
        accumulate<4>(task, ring, sums);
      } else {
        accumulate<8>(task, ring, sums);
      }
    });
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS) multiply_wgmma(const __grid_constant__ TensorMaps maps, const GemmArguments p) {
  admit_later_kernels();
  if (threadIdx.x == 0) {
    for (Ring ring(p); ring.index < ring.count; ring.index++) {
      ring.full().initialize(1);
      ring.empty().initialize(WARPS);
    }
    publish_barriers();
  }
  __syncthreads();

  // The shuffle tells the assembler that a warp stays together, and lets it use uniform registers.
  if (__shfl_sync(ALL_LANES, threadIdx.x / 32, 0) >= WARPS) {
    if constexpr (MOVES_REGISTERS) shrink_registers<PRODUCER_REGISTERS>();
    if (threadIdx.x == 32 * WARPS) Producer{p, maps}.run();
  } else {
    if constexpr (MOVES_REGISTERS) grow_registers<CONSUMER_REGISTERS>();
    consume(p);
  }
}
