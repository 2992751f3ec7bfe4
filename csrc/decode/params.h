// Attention of a few query rows over a stream of latent rows: what the FFI layer calls.
#pragma once

#include <cstdint>

#include "cache/cache.h"
#include "common/mask_rule.h"

namespace jax_mla::decode {

// Plans and scratch are sized before the device is known, for the multiprocessors of a full GH100.
constexpr int kMaxBlocks = 144;

// Keeps key positions, tile padding included, within 32 bits.
constexpr int kMaxKeys = 1 << 30;

struct Dims {
  int dim, dim_v;
};

// 288 runs as 320, padded with zeros.
constexpr Dims kServedDims[] = {{576, 512}, {512, 512}, {320, 256}, {288, 256}};

// A place in a step's work: a tile of keys within a unit. A unit is one group of query rows of one
// request, and units are numbered group by group, so that neighbours in a group are neighbouring requests.
struct alignas(8) Cut {
  int unit, tile;

  __device__ bool operator<=(Cut other) const {
    return (unit < other.unit) | ((unit == other.unit) & (tile <= other.tile));
  }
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

// The rows of a unit that one block handles.
struct RowBlock {
  int request, kv_head;
  int first_row;           // Within the request. Rows count tokens, then heads within the kv head's group.
  int first_token, q_len;  // The request's, among all queries.
};

// A unit of ragged queries.
struct alignas(8) ListedUnit {
  RowBlock block;  // That of a cluster's first block.
  int length;
};

struct UnitLists {
  ListedUnit* units;  // [2, room]
  int* counts;        // [3]: of each list, then the pairs of multiprocessors that the narrow core gets
  int room;
};

// Which keys a dense call's queries see. Any pointer may be null.
struct MaskParams {
  MaskRule rule;
  const int* starts;       // [batch]
  const Interval* bounds;  // [queries]: replaces the rule
  const bool* tree;        // [queries, tree_width]
  const bool* unseen;      // [queries], with a tree: no query sees the key at this one's position
  int tree_width;
};

// A cache, and which of its rows each request attends.
struct KeyParams {
  Cache cache;
  const int* table;  // [batch, table_width]: pages, or if sparse, slots
  int table_width;
  const int* lengths;  // [batch / tokens]. If sparse, it may be null.
};

enum class Mode { kDense, kRagged, kSparse, kSparsePrefill };

// What the choice of cores and the size of the scratch depend on.
struct DecodeShape {
  ElementType element;  // Of q. With e4m3, the call is not sparse, the cache is kFp8, and the output is bf16.
  Mode mode;
  bool hopper, batch_invariant;
  // Each token of a sparse call has its own keys, and so counts as a request with a q_len of 1. `tokens` says
  // how many of those make one of the caller's requests.
  int tokens;
  int batch;
  int q_len;  // If ragged, of all requests together.
  int heads, kv_heads, dim, dim_v;
  int capacity;  // The keys that a request's tables have room for.

  constexpr bool is_ragged() const { return mode == Mode::kRagged; }
  constexpr bool is_sparse() const { return mode == Mode::kSparse || mode == Mode::kSparsePrefill; }
  constexpr int group_heads() const { return heads / kv_heads; }
  constexpr int rows() const { return q_len * group_heads(); }
};

struct SoftmaxParams {
  float scale;
  const float* descale_q;  // Null for 1.
  const float* sink;       // [heads], or null
};

struct Results {
  void* out;          // [batch, q_len, heads, dim_v]
  float* lse;         // [batch / tokens, heads, q_len * tokens], or if ragged, [q_len, heads]
  float* max_logits;  // [batch, heads] for sparse prefill, or null
};

struct ListParams : DecodeShape {
  int max_q_len;  // A request with more queries is invalid.
  const int* boundaries;
  const int* lengths;
  MaskParams mask;
  UnitLists lists;
};

struct DecodeParams : DecodeShape {
  // [batch, kv_heads, rows, nope_dim], and likewise the other dim - nope_dim columns if there are any.
  // Rows count tokens, then the heads that share the kv head. Ragged queries have a batch of one.
  const void* q_nope;
  const void* q_rope;
  int nope_dim;

  KeyParams keys[2];  // The second is for sparse calls, and may have a table_width of 0.

  SoftmaxParams softmax;
  MaskParams mask;
  UnitLists lists;  // If ragged.

  const Cut* cuts;  // Both null without a plan.
  const PlanStamp* stamp;

  Results results;
  void* scratch;  // Of scratch_bytes.
};

int64_t scratch_bytes(const DecodeShape& shape);
void launch_list_units(const ListParams& params, Stream stream);
void launch_plan(const PlanParams& params, Stream stream);
void launch_decode(const DecodeParams& params, Stream stream);

}  // namespace jax_mla::decode
