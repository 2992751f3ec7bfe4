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

// Hides the scores of one of this thread's two rows outside `visible`, in a tile that starts at `first_key`.
template <int kFloats>
__device__ inline void mask_row(float (&scores)[kFloats], int half, int first_key, Interval visible) {
  const int begin = visible.begin - first_key - lane_column();
  const int end = visible.end - first_key - lane_column();
#pragma unroll
  for (int i = 0; i < kFloats; ++i) {
    if (half_of(i) == half && (column_of(i) < begin || column_of(i) >= end)) scores[i] = -INFINITY;
  }
}

}  // namespace jax_mla
