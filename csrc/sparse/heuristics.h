// Every tuning choice of the gathered products.
#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>

#include "sparse/params.h"

namespace jax_mla::sparse {

// The most that stored weights and unions may take. More tokens go in several spans.
constexpr int64_t kScratchBytes = 1100 << 20;

// While the f32 sums of the rows in use fit the L2, an item's slices of the columns run side by side, and
// read its weights from memory once. Larger sums may still fit one slice at a time, so all items then go
// through each slice in turn.
constexpr bool slices_run_together(int rows_in_use, int dim) {
  return rows_in_use * dim * sizeof(float) <= 32 << 20;
}

// A span's fixed-point sums lose a bit whenever their terms double. This many keep about 14.
constexpr int kMostFixedPointGroups = 4096;

// Four blocks take twice the passes over their weights. That pays only where two cannot hold a pair of
// tokens.
constexpr int item_blocks_for(const Shape& shape) {
  const bool fills_two = shape.heads > kBlockRows && shape.heads <= kItemRows;
  return shape.product == Product::kAttentionGradients && fills_two && most_union_queries(shape.topk) >= 2
             ? 4
             : 2;
}

// As many tokens as an item has rows for. Tokens with nothing in common cost no more together than apart,
// because a block skips the other's tiles, and a lone token would fill a block with padding.
constexpr int group_tokens_for(const Shape& shape) {
  if (shape.product == Product::kIndexGradients) return 1;
  const int fitting = item_blocks_for(shape) * kBlockRows / shape.heads;
  return std::bit_floor<unsigned>(std::max(std::min(fitting, most_union_queries(shape.topk)), 1));
}

}  // namespace jax_mla::sparse
