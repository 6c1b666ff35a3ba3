// Sampling without a sort. A block takes a draw.
//
// A few passes over the vocabulary leave a shortlist that is sure to hold every token that the filters keep.
// The exact cut-offs of top_k and top_p are then found by bisection on the shortlist alone.
//
// Macros: VOCABULARY, WIDTH (the stride of rows of logits).
#include "reduce.cuh"
#include "step.cuh"

constexpr int THREADS = 1024, WARPS = 32;
// Loads that each thread keeps in flight. The others would spill with as many as Hopper.
constexpr int BATCH = __CUDA_ARCH__ == 900 ? 16 : 8;
constexpr int ID_BITS = VOCABULARY <= 1 << 17 ? 17 : 22;
constexpr u32 ID_MASK = (1u << ID_BITS) - 1;

// Unsigned integers in the order of the floats. Adding zero makes -0 equal to +0.
INLINE u32 ordered(float value) {
  const u32 bits = __float_as_uint(value + 0.0f);
  return bits >> 31 ? ~bits : bits | 0x80000000;
}

// Higher for a higher logit, and among equal logits for a lower id.
INLINE u64 rank_key(u32 id, float logit) { return u64(ordered(logit)) << ID_BITS | (~id & ID_MASK); }

INLINE float block_sum(float value) { return reduce_block<WARPS>(value, Sum()); }

INLINE bool mask_has(const Step* step, Span mask, u32 id) { return id / 32 < mask.end - mask.start && step->masks[mask.start + id / 32] >> id % 32 & 1; }

// Neighbouring ids go to different threads, so that the likeliest tokens, which cluster, do too.
template <typename Visit> INLINE void each_logit(const float* logits, Visit visit) {
#pragma unroll BATCH
  for (u32 id = threadIdx.x; id < VOCABULARY; id += THREADS) visit(id, logits[id]);
}

struct Distribution {
  const float* logits;
  float thread_best = -INFINITY, best;

  INLINE explicit Distribution(const float* logits) : logits(logits) {
    each_logit(logits, [&](u32, float logit) { thread_best = fmaxf(thread_best, logit); });
    best = reduce_block<WARPS>(thread_best, Max());
  }

  INLINE float weight(float logit, float inverse_temperature) const { return fast_exp2((logit - best) * inverse_temperature * LOG2_E); }

  INLINE float mass(float inverse_temperature) const {
    float sum = 0;
    each_logit(logits, [&](u32, float logit) { sum += weight(logit, inverse_temperature); });
    return block_sum(sum);
  }

  // An ordered logit that at least `count` tokens reach, since that many threads' best ones do.
  INLINE u32 reached_by(u32 count) const {
    if (count == 1) return ordered(best);
    u32 floor = 0;
    for (u32 bit = 1u << 31; bit >= 1u << 14 && count <= THREADS; bit >>= 1) {
      const float threads = block_sum(ordered(thread_best) >= (floor | bit));
      if (threads >= count) floor |= bit;
      if (threads == count) break;
    }
    return floor;
  }
};

// The tokens that reach a floor. Each warp lists those of its own range of ids, in order.
struct Shortlist {
  static constexpr int WARP_IDS = ceil_div(VOCABULARY, THREADS) * 32;
  const float* logits;
  u32* ids;
  u32 count = 0;

  INLINE Shortlist(const float* logits, u32* scratch, u32 floor) : logits(logits), ids(scratch + threadIdx.x / 32 * WARP_IDS) {
    const u32 lane = threadIdx.x % 32, first = threadIdx.x / 32 * WARP_IDS, end = min(first + WARP_IDS, VOCABULARY);
    for (u32 start = first; start < end; start += 32 * BATCH) {
      float batch[BATCH];
      UNROLL for (int i = 0; i < BATCH; i++) batch[i] = start + 32 * i + lane < end ? logits[start + 32 * i + lane] : -INFINITY;
      UNROLL for (int i = 0; i < BATCH; i++) {
        const bool listed = batch[i] > -INFINITY && ordered(batch[i]) >= floor;
        const u32 lanes = __ballot_sync(ALL_LANES, listed);
        if (listed) ids[count + __popc(lanes & ((1u << lane) - 1))] = start + 32 * i + lane;
        count += __popc(lanes);
      }
    }
    __syncthreads();
  }

  template <typename Visit> INLINE void each(Visit visit) const {
    for (u32 i = threadIdx.x % 32; i < count; i += 32) visit(ids[i], logits[ids[i]]);
  }

  // This thread's share of the weight of the tokens from a rank key up.
  template <typename Weight> INLINE float share(u64 cutoff, Weight weight) const {
    float sum = 0;
    each([&](u32 id, float logit) { sum += rank_key(id, logit) >= cutoff ? weight(logit) : 0.0f; });
    return sum;
  }

  // The rank key at which the weights, from the top, reach `target`. Zero if they never do.
  template <typename Weight> INLINE u64 cutoff(float target, Weight weight) const {
    u64 key = 0;
    for (u64 bit = 1ull << (31 + ID_BITS); bit != 0; bit >>= 1) {
      const float sum = block_sum(share(key | bit, weight));
      if (sum >= target) key |= bit;
      if (sum == target) break;
    }
    return key;
  }

  INLINE u64 cutoff_of_top(u32 tokens) const { return cutoff(tokens, [](float) { return 1.0f; }); }
};

// When a token of weight 1 arrives, as Noise in the model crate defines it.
INLINE float delay(const SampleParams& draw, u32 id) {
  u32 bits = id;
  UNROLL for (int half = 0; half < 2; half++) {
    bits ^= draw.noise[half];
    bits = (bits ^ bits >> 16) * 0x85ebca6b;
    bits = (bits ^ bits >> 13) * 0xc2b2ae35;
    bits ^= bits >> 16;
  }
  const float u = fminf((float(bits >> 1) + 0.5f) * 0x1p-31f, 0x1.fffffep-1f);
  // The hardware's logarithm is too coarse near 1, so a series takes over there.
  return u < 1.0f / 16 ? u * fmaf(u, fmaf(u, fmaf(u, fmaf(u, 0.2f, 0.25f), 1.0f / 3), 0.5f), 1.0f) : -__logf(1.0f - u);
}

INLINE u64 block_max(u64 key) { return reduce_block<WARPS>(key, [](u64 a, u64 b) { return max(a, b); }); }

// XTC drops the tokens above this rank key, which is that of the least likely of those that reach its threshold.
template <typename Weight> INLINE u64 xtc_ceiling(const Shortlist& list, u64 cutoff, Weight weight, float threshold) {
  const float likely = threshold * block_sum(list.share(cutoff, weight));
  u64 inverted = 0;
  list.each([&](u32 id, float logit) {
    if (rank_key(id, logit) >= cutoff && weight(logit) >= likely && weight(logit) > 0) inverted = max(inverted, ~rank_key(id, logit));
  });
  return ~block_max(inverted);
}

// The first of the kept tokens to arrive. It is 0 if the logits were not finite, which the log-probability will show.
template <typename Weight> INLINE u32 race(const Step* step, const Shortlist& list, u64 cutoff, Weight weight, const SampleParams& draw) {
  const u64 ceiling = draw.xtc_threshold < 1 ? xtc_ceiling(list, cutoff, weight, draw.xtc_threshold) : ~0ull;
  u64 leader = rank_key(0, -INFINITY);
  list.each([&](u32 id, float logit) {
    const u64 key = rank_key(id, logit);
    const float own = key >= cutoff && (key <= ceiling || mask_has(step, draw.spared, id)) ? weight(logit) : 0.0f;
    if (own > 0) leader = max(leader, rank_key(id, own * fast_reciprocal(delay(draw, id))));
  });
  return ~block_max(leader) & ID_MASK;
}

INLINE u32 choose(const Step* step, const Distribution& from, const SampleParams& draw, u32* scratch) {
  auto weight = [&](float logit) {
    const float weight = from.weight(logit, draw.inverse_temperature);
    return weight >= draw.min_p ? weight : 0.0f;
  };
  const bool has_top_k = draw.top_k < VOCABULARY, has_top_p = draw.top_p < 1;
  // With top_p alone, the tokens below this weight are together too light to hold the one that crosses it.
  const bool is_top_p_alone = has_top_p && !has_top_k && draw.min_p == 0;
  const float lightest = is_top_p_alone ? (1 - draw.top_p) / VOCABULARY : draw.min_p;
  const u32 floor = ordered(from.best + (__logf(lightest) - 0.01f) / draw.inverse_temperature);
  const Shortlist list(from.logits, scratch, has_top_k ? max(floor, from.reached_by(draw.top_k)) : floor);

  u64 cutoff = has_top_k ? list.cutoff_of_top(draw.top_k) : 0;
  if (has_top_p) {
    const float mass = is_top_p_alone ? from.mass(draw.inverse_temperature) : block_sum(list.share(cutoff, weight));
    // The likeliest token weighs 1, and always stays.
    cutoff = max(cutoff, list.cutoff(fmaxf(draw.top_p * mass, 0.5f), weight));
  }
  return race(step, list, cutoff, weight, draw);
}

INLINE void report_top(const Distribution& raw, float log_mass, u32 count, u32* scratch, TokenLogprob* top) {
  __shared__ u32 ids[MAX_TOP_LOGPROBS], found;
  if (threadIdx.x == 0) found = 0;
  const Shortlist list(raw.logits, scratch, raw.reached_by(count));
  const u64 cutoff = list.cutoff_of_top(count);
  list.each([&](u32 id, float logit) {
    if (rank_key(id, logit) >= cutoff) ids[atomicAdd(&found, 1)] = id;
  });
  __syncthreads();
  if (threadIdx.x < found) {
    const u32 id = ids[threadIdx.x];
    u32 rank = 0;
    for (u32 i = 0; i < found; i++) rank += rank_key(ids[i], raw.logits[ids[i]]) > rank_key(id, raw.logits[id]);
    top[rank] = {id, raw.logits[id] - raw.best - log_mass};
  }
  __syncthreads();
}

INLINE float penalized(const Penalties& penalties, float logit, u32 count) {
  const float scaled = logit > 0 ? logit / penalties.repetition : logit * penalties.repetition;
  const float penalty = count > 0 ? penalties.presence + count * penalties.frequency : 0.0f;
  return logit == -INFINITY ? logit : fminf(fmaxf(scaled - penalty, -1e30f), 1e30f);
}

// A token of the prompt counts 1, and one of the reply 2. `input` is the token of the draw's row.
template <typename Visit> INLINE void each_penalized(const Step* step, const Penalties& penalties, u32 input, Visit visit) {
  UNROLL for (u32 count = 1; count <= 2; count++) {
    const Span span = count == 1 ? penalties.prompt : penalties.reply;
    for (u32 i = span.start + threadIdx.x; i < span.end; i += THREADS) visit(step->penalized[i] & DRAWN ? input : step->penalized[i], count);
  }
  __syncthreads();
}

INLINE void add_biases(const Step* step, Span biases, float* logits) {
  for (u32 i = biases.start + threadIdx.x; i < biases.end; i += THREADS) logits[step->biases[i].token] += step->biases[i].bias;
}

// Bans the logits that are more than so many standard deviations below the best. Banned ones do not count.
INLINE void drop_outliers(float* logits, float deviations) {
  const float best = Distribution(logits).best;
  float count = 0, sum = 0, squares = 0;
  each_logit(logits, [&](u32, float logit) {
    if (logit > -INFINITY) count += 1, sum += logit;
  });
  count = block_sum(count);
  const float mean = block_sum(sum) / count;
  each_logit(logits, [&](u32, float logit) { squares += logit > -INFINITY ? (logit - mean) * (logit - mean) : 0.0f; });
  const float reach = deviations * sqrtf(block_sum(squares) / count);
  each_logit(logits, [&](u32 id, float logit) {
    if (best - logit > reach) logits[id] = -INFINITY;
  });
}

// Works on a copy, since several draws may share a row of logits.
INLINE void edit(const Step* step, const SampleParams& draw, u32 input, const float* raw, float* edited, u32* counts) {
  each_logit(raw, [&](u32 id, float logit) { edited[id] = logit; });
  if (!draw.mask.is_empty()) {
    for (u32 id = threadIdx.x; id < VOCABULARY; id += THREADS) {
      if (!mask_has(step, draw.mask, id)) edited[id] = -INFINITY;
    }
  }
  each_penalized(step, draw.penalties, input, [&](u32 id, u32) { counts[id] = 0; });
  add_biases(step, draw.biases, edited);
  each_penalized(step, draw.penalties, input, [&](u32 id, u32 count) { atomicAdd(counts + id, count); });
  // Of the threads that have a token, one finds its count.
  each_penalized(step, draw.penalties, input, [&](u32 id, u32) {
    if (const u32 count = atomicExch(counts + id, 0)) edited[id] = penalized(draw.penalties, edited[id], count / 2);
  });
  add_biases(step, draw.edits, edited);
  __syncthreads();
  if (draw.top_n_sigma > 0) drop_outliers(edited, draw.top_n_sigma);
}

// Each block has a row of both scratch buffers. Asking for one block a multiprocessor keeps sm_90 from spilling.
extern "C" __global__ void __launch_bounds__(THREADS, 1)
sample(const Step* __restrict__ step, const u32* inputs, const float* logits, float* edited_logits, u32* shortlists, Sample* __restrict__ samples) {
  float* edited = edited_logits + u64(blockIdx.x) * WIDTH;
  u32* scratch = shortlists + u64(blockIdx.x) * WIDTH;
  for (u32 index = blockIdx.x; index < step->draws.count; index += gridDim.x) {
    const SampleParams& draw = step->draws[index];
    const Distribution raw(logits + u64(draw.output) * WIDTH);
    const float log_mass = __logf(raw.mass(1.0f));
    if (draw.top_logprobs > 0) report_top(raw, log_mass, draw.top_logprobs, scratch, samples[index].top);

    u32 token = draw.forced;
    if (token == NONE) {
      const bool has_reply = !draw.penalties.reply.is_empty();
      const bool has_edits = has_reply || !draw.biases.is_empty() || !draw.penalties.prompt.is_empty() || !draw.edits.is_empty() ||
                             !draw.mask.is_empty() || draw.top_n_sigma > 0;
      if (has_edits) edit(step, draw, has_reply ? inputs[step->outputs[draw.output]] : 0, raw.logits, edited, scratch);
      token = choose(step, has_edits ? Distribution(edited) : raw, draw, scratch);
    }
    if (threadIdx.x == 0) samples[index].chosen = {token, raw.logits[token] - raw.best - log_mass};
  }
}
