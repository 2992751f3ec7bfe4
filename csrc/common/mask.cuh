// Masks by position. Each leaves a query one interval of keys.
#pragma once

#include <cmath>

#include "common/fragment.cuh"

namespace jax_mla {

struct Interval {
  int begin, end;

  __device__ bool covers(int first, int count) const { return begin <= first && first + count <= end; }
};

// The keys, out of `length`, that the query at `position` attends.
__device__ inline Interval visible_keys(int position, int length, bool causal) {
  return {0, causal ? min(length, position + 1) : length};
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
