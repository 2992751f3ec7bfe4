// Applies masks to accumulators.
#pragma once

#include <cmath>

#include "common/fragment.cuh"
#include "common/mask_rule.h"

namespace jax_mla {

__device__ inline int place_in_chunk(int position, int chunk) {
  const int remainder = position % chunk;
  return remainder + (remainder < 0 ? chunk : 0);
}

// The positions that `position` sees.
__device__ inline Interval visible_from(int position, const MaskRule& rule) {
  Interval visible = {position - rule.before, position + rule.after + 1};
  if (rule.chunk > 0) [[unlikely]] {
    const int first = position - place_in_chunk(position, rule.chunk);
    visible = {max(visible.begin, first), min(visible.end, first + rule.chunk)};
  }
  return visible;
}

// The same for a position that a caller gave, which may be any 32-bit number.
class VisiblePositions {
 public:
  __device__ VisiblePositions(int position, const MaskRule& rule) {
    int before = rule.before, after = rule.after;
    if (rule.chunk > 0) [[unlikely]] {
      const int in_chunk = place_in_chunk(position, rule.chunk);
      before = min(before, in_chunk);
      after = min(after, rule.chunk - 1 - in_chunk);
    }
    first = before == MaskRule::kUnbounded ? INT32_MIN : max(position, INT32_MIN + before) - before;
    span = (after == MaskRule::kUnbounded ? INT32_MAX : min(position, INT32_MAX - after) + after) - first;
  }

  __device__ bool has(int position) const { return position - first <= span; }

 private:
  unsigned first, span;
};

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
