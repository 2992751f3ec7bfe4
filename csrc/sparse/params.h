// Products of each query's heads with the rows that it picks: the training side of sparse attention.
//
// The kernels take a *group* of neighbouring tokens against the union of their keys, or 128 heads of one
// token. Such an *item* has two halves, each of one *block* of 64 rows or two. A block skips the tiles of
// keys that only the other half picks.
//
// A backward pass has two kernels. The first stores each pair's weights, and the second multiplies them out,
// a slice of the columns at a time. A single one would have room for only 64 rows, and would so multiply the
// atomic additions, which are what bounds the speed.
#pragma once

#include <cstdint>

#include "common/host.h"
#include "common/unions.h"

namespace jax_mla::sparse {

enum class Product {
  kAttentionGradients,  // per_head: log2_sum_exp. Also takes `second` as the output's gradient, and `delta`.
  kProbabilities,       // per_head: log2_sum_exp
  kIndexGradients,      // Takes `second` as the weighted queries, and `per_key` as the scores' gradient.
  kIndexScores,         // per_head: weights
};

constexpr bool is_backward(Product product) {
  return product == Product::kAttentionGradients || product == Product::kIndexGradients;
}

constexpr int kTileKeys = 64, kBlockRows = 64, kItemRows = 2 * kBlockRows;
// The dim is a multiple of the f32 sums in a cache line.
constexpr int kMaxDim = 576, kLineColumns = 32;

// An array [tokens, heads, columns] in one part or two. With two, the first is a whole number of slabs wide.
struct Heads {
  void* parts[2];
  int widths[2];
};

struct Shape {
  Product product;
  int tokens, heads, topk, row_count, dim;
  bool is_deterministic;

  // The items of one group.
  constexpr int head_groups() const { return ceil_div(heads, kItemRows); }
  constexpr int weight_kinds() const { return product == Product::kAttentionGradients ? 2 : 1; }
};

struct Params : Shape {
  ElementType element;
  Heads q, second;
  const void* rows;       // [row_count, dim]
  const int* indices;     // [tokens, topk]
  const int* lengths;     // [tokens], or null
  const float* per_head;  // [tokens, heads]
  const float* delta;     // Likewise.
  const float* per_key;   // [tokens, topk]
  // If deterministic, [tokens, weight_kinds]: the largest magnitude that those weights are multiplied with.
  const float* largest_factors;
  float scale;
  float weight_gain;  // A power of two, which keeps small weights clear of fp16's underflow.

  // Forward, [tokens, head_groups, topk]. Backward, the rows' gradient [row_count, dim] times weight_gain. Of
  // every 16 columns it holds pairs from the two halves in turn.
  float* sums;
  Heads dq;
  uint8_t* scratch;  // scratch_bytes
};

int64_t scratch_bytes(const Shape& shape);
void launch_product(const Params& params, Stream stream);

}  // namespace jax_mla::sparse
