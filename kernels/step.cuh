// A step, as the host packs it. The cuda crate's layout test holds these to their repr(C) twins.
//
// Kernels read counts from here and not from their arguments, so one CUDA graph serves every step of its size.
#pragma once
#include "ptx.cuh"

constexpr int BLOCK_TOKENS = 32;
constexpr int MAX_TOP_LOGPROBS = 20;
constexpr u32 NONE = 0xffffffff;

struct Span {
  u32 start, end;
  INLINE bool is_empty() const { return start == end; }
};

// With this bit, the rest of a row's token is the index of the previous step's draw that gave it.
constexpr u32 DRAWN = 0x80000000;

// A prompt's rows have no tail.
struct Row { u32 token, position, slot; Span tail; };

// Up to 64 queries of one KV head, against some of the keys of one block table.
struct KvSplit {
  Span queries;        // numbered by row, then by head
  Span keys;           // indices into the table; the start is that of a block
  u32 table;           // where the table starts in the step's blocks
  u32 first_position;  // of the table's first key
  u32 partial;         // which of each row's partial results this gives, or NONE if it is the whole result
  u32 new_row;         // the decode row whose own key is the last, and has yet to be stored; or NONE
};

// Consecutive rows that use the adapter in one slot.
struct AdapterRun { Span rows; u32 slot; };

struct LogitBias { u32 token; float bias; };

struct Penalties {
  float repetition, presence, frequency;
  Span prompt, reply;
};

struct SampleParams {
  u32 output, forced;
  float inverse_temperature, min_p;
  u32 top_k;
  float top_p;
  u32 noise[2];
  u32 top_logprobs;
  Span biases;
  Penalties penalties;
  Span edits, mask;
  float top_n_sigma, xtc_threshold;
  Span spared;
};

struct TokenLogprob { u32 token; float logprob; };

struct Sample { TokenLogprob chosen, top[MAX_TOP_LOGPROBS]; };

// The offset is in bytes, from the list itself.
template <typename T> struct List {
  u32 offset, count;
  INLINE const T& operator[](u32 index) const { return ((const T*)((const char*)this + offset))[index]; }
};

// Layers with different windows are given different splits and partials.
struct Step {
  List<Row> rows;
  List<u32> blocks;
  List<u32> outputs;
  List<SampleParams> draws;
  List<LogitBias> biases;
  List<u32> penalized, masks;
  List<AdapterRun> adapters[4];  // runs and their pieces, among the rows and then among the outputs
  List<KvSplit> splits;
  List<Span> partials;  // for each row; empty for a prompt's
};

// The numbers of a layer's attention. A narrower head uses the start of each array.
struct __align__(16) LayerConstants {
  float frequencies[64];
  float query_norm[128], key_norm[128];
  float norm_epsilon;
  // A query is multiplied by factor × (1 + beta × ln(1 + floor(position / period))).
  float query_factor, query_beta;
  u32 query_period;
};

// What a GEMM needs to know of a quantized token.
struct __align__(8) TokenSummary { float scale; int sum; };

// A GEMM's input.
struct Quantized { u8* activations; TokenSummary* summaries; };

// Of a matrix's second pass, as docs/format.md defines it.
constexpr float OVERSHOOT = 7, FIRST_SHARE = OVERSHOOT / (OVERSHOOT + 1), HEADROOM = 31.0f / 32;
