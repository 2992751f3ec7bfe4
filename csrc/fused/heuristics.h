// How the steps are divided among blocks.
#pragma once

#include <algorithm>

#include "common/host.h"

namespace jax_mla {

constexpr int kFusedThreads = 256;
constexpr int kTileTokens = 16;  // The rows of one tensor-core product.

constexpr int kMostBlockTokens = 64;

// How a product by head is divided. A matrix has `parts`, each of which fills a block's registers.
struct Share {
  int tokens, parts;  // Of one block.

  // The smallest for which all blocks run at once. More tokens come first, which reads the matrices less
  // often.
  static Share of(int tokens, int heads, int parts) {
    Share share = {kTileTokens, 1};
    const auto is_too_small = [&] { return share.blocks(tokens, heads, parts) > 2 * multiprocessor_count(); };
    while (share.tokens < std::min(tokens, kMostBlockTokens) && is_too_small()) share.tokens *= 2;
    while (share.parts < parts && is_too_small()) share.parts *= 2;
    return share;
  }

  int blocks(int all_tokens, int heads, int all_parts) const {
    return heads * ceil_div(all_tokens, tokens) * ceil_div(all_parts, parts);
  }
};

}  // namespace jax_mla
