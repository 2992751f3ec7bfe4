// How the steps are divided among blocks.
#pragma once

#include <algorithm>

#include "common/host.h"

namespace jax_mla {

constexpr int kFusedThreads = 256;
constexpr int kTileTokens = 16;  // The rows of one tensor-core product.

// A kernel does not end before its prefetches have started, so it takes what arrives in the time that it runs
// anyway. One that fills the GPU has no such time.
inline int prefetched_bytes(int working_blocks) {
  return working_blocks <= multiprocessor_count() ? 7 << 20 : 0;
}

// How a product by head is divided. A block keeps one or two of a matrix's `parts` in its registers.
struct Share {
  int tokens, parts;  // Of one block.

  // As many blocks as can run at once. Each reads its parts once, so it takes all the tokens that it can.
  static Share of(int tokens, int heads, int parts, bool may_take_two) {
    const int resident = 2 * multiprocessor_count();
    const bool takes_two = may_take_two && Share{2 * kTileTokens, 1}.blocks(tokens, heads, parts) > resident;
    const int token_groups = std::max(resident / (heads * ceil_div(parts, 1 + takes_two)), 1);
    return {ceil_div(tokens, token_groups * kTileTokens) * kTileTokens, 1 + takes_two};
  }

  int blocks(int all_tokens, int heads, int all_parts) const {
    return heads * ceil_div(all_tokens, tokens) * ceil_div(all_parts, parts);
  }
};

}  // namespace jax_mla
