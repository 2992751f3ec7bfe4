// Applies masks to accumulators.
#pragma once

#include <cmath>

#include "common/fragment.cuh"
#include "common/mask_rule.h"

namespace jax_mla {

// The positions that `position` sees.
__device__ inline Interval visible_from(int position, const MaskRule& rule) {
  Interval visible = {position - rule.before, position + rule.after + 1};
  if (rule.chunk > 0) [[unlikely]] {
    const int remainder = position % rule.chunk;
    const int first = position - remainder - (remainder < 0 ? rule.chunk : 0);
    visible = {max(visible.begin, first), min(visible.end, first + rule.chunk)};
  }
  return visible;
}

// One bit for each of this thread's scores in a row of the tile that starts at `first_key`: set if its key is
// `visible`. Testing bits takes a fraction of the instructions that comparing keys does.
__device__ inline uint32_t visible_bits(int first_key, Interval visible) {
  const auto bits_below = [&](int key) {
    const int column = max(key - first_key - lane_column(), 0);
    return __funnelshift_lc(~0u, 0u, column / 8 * 2 + min(column % 8, 2));
  };
  return bits_below(visible.end) & ~bits_below(visible.begin);
}

// Hides those scores of one of this thread's two rows whose bit is clear.
template <int kFloats>
__device__ inline void mask_row(float (&scores)[kFloats], int half, uint32_t kept) {
  static_assert(kFloats <= 64, "a row's scores must fit one word");
#pragma unroll
  for (int bit = 0; bit < kFloats / 2; ++bit) {
    if (!(kept & 1u << bit)) scores[bit / 2 * 4 + 2 * half + bit % 2] = -INFINITY;
  }
}

}  // namespace jax_mla
