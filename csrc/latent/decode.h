// Attention of a few query rows over a stream of latent rows: what the FFI layer calls.
#pragma once

#include <cstdint>

#include "common/host.h"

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

struct DecodeParams {
  ElementType element;
  int batch, q_len, heads, kv_heads, dim, dim_v;

  // [batch, kv_heads, rows, nope_dim], and likewise the other dim - nope_dim columns if there are any.
  // Rows count tokens, then the heads that share the kv head.
  const void* q_nope;
  const void* q_rope;
  int nope_dim;

  const void* cache;  // [pages, page_size, kv_heads, row_width]
  int pages, page_size, row_width;
  const int* block_table;  // [batch, max_pages]
  int max_pages;
  const int* lengths;  // [batch]

  const float* sink;  // [heads], or null
  float softmax_scale;
  bool causal;

  const Cut* cuts;  // Both null without a plan.
  const PlanStamp* stamp;

  void* out;      // [batch, q_len, heads, dim_v]
  float* lse;     // [batch, heads, q_len]
  void* scratch;  // decode_scratch_bytes
};

int64_t decode_scratch_bytes(int rows, int dim_v);
void launch_plan(const PlanParams& params, cudaStream_t stream);
void launch_decode(const DecodeParams& params, cudaStream_t stream);

}  // namespace jax_mla::latent
