// Every tuning choice of the gathered products.
#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>

#include "sparse/params.h"

namespace jax_mla::sparse {

// The most that stored weights and unions may take. More tokens go in several spans.
constexpr int64_t kScratchBytes = 1100 << 20;

// While the rows' f32 sums fit in this much of the L2, an item's slices of the columns run side by side, and
// read its weights from memory once. Larger sums may still fit one slice at a time, so all items then go
// through each slice in turn.
constexpr int64_t kL2Budget = 28 << 20;

// A span's fixed-point sums lose a bit whenever their terms double. This many keep about 14.
constexpr int kMostFixedPointGroups = 4096;

// As many tokens as an item has rows for. Tokens with nothing in common cost no more together than apart,
// because a block skips the other's tiles, and a lone token would fill a block with padding.
constexpr int group_tokens_for(const Shape& shape) {
  if (shape.product == Product::kIndexGradients) return 1;
  return std::bit_floor<unsigned>(
      std::max(std::min(kItemRows / shape.heads, most_union_queries(shape.topk)), 1));
}

}  // namespace jax_mla::sparse
