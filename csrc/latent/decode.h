// Attention of a few query rows over a stream of latent rows: what the FFI layer calls.
#pragma once

#include <cstdint>

#include "latent/cache.h"

namespace jax_mla::latent {

// Plans and scratch are sized before the device is known, for the multiprocessors of a full GH100.
constexpr int kMaxBlocks = 144;

// A place in a step's work: a tile of keys within a unit. A unit is one group of query rows of one
// request, and units are numbered group by group, so that neighbours in a group are neighbouring requests.
struct alignas(8) Cut {
  int unit, tile;
};

// Worker w takes the work from cuts[w] up to cuts[w + 1]. The stamp says what they were computed for.
struct alignas(8) PlanStamp {
  int workers, tile_keys;
};
constexpr int kPlanCuts = kMaxBlocks + 1;

struct PlanParams {
  int batch;
  int rows;  // Query rows that share one key: q_len * heads / kv_heads.
  int kv_heads;
  const int* lengths;
  Cut* cuts;
  PlanStamp* stamp;
};

// A cache, and which of its rows each request attends.
struct KeyParams {
  Cache cache;
  const int* table;  // [batch, table_width]: pages, or if sparse, slots
  int table_width;
  const int* lengths;  // [batch / tokens]. If sparse, it may be null.
};

struct DecodeParams {
  ElementType element;  // Of q. With e4m3, the call is dense, the cache is kFp8, and the output is bf16.
  // Each token of a sparse call has its own keys, and so counts as a request with a q_len of 1. `tokens` says
  // how many of those make one of the caller's requests.
  bool sparse;
  int tokens;
  int batch, q_len, heads, kv_heads, dim, dim_v;

  // [batch, kv_heads, rows, nope_dim], and likewise the other dim - nope_dim columns if there are any.
  // Rows count tokens, then the heads that share the kv head.
  const void* q_nope;
  const void* q_rope;
  int nope_dim;

  KeyParams key_params[2];  // The second is for sparse calls, and may have a table_width of 0.

  const float* descale_q;  // Null for 1.
  const float* sink;       // [heads], or null
  float softmax_scale;
  bool causal;

  const Cut* cuts;  // Both null without a plan.
  const PlanStamp* stamp;

  void* out;          // [batch, q_len, heads, dim_v]
  float* lse;         // [batch / tokens, heads, q_len * tokens]
  float* max_logits;  // [batch, heads] for a sparse call, or null
  void* scratch;      // decode_scratch_bytes
};

// Only the wide core takes FP8 queries or finds max_logits. Sparse prefill, which wants those, reads its keys
// from the L2, faster than the narrow core could use them.
constexpr bool needs_wide_core(bool fp8_queries, bool wants_max_logits) {
  return fp8_queries || wants_max_logits;
}

int64_t decode_scratch_bytes(int rows, int dim_v, bool fp8_queries, bool wants_max_logits);
void launch_plan(const PlanParams& params, cudaStream_t stream);
void launch_decode(const DecodeParams& params, cudaStream_t stream);

}  // namespace jax_mla::latent
