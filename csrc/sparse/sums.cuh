// Adds a warp's accumulator to the rows' gradients.
#pragma once

#include "common/store.cuh"
#include "sparse/problem.cuh"

namespace jax_mla::sparse {

__device__ inline void add_if(bool condition, float* target, const float (&four)[4]) {
  asm volatile(
      "{ .reg .pred p; setp.ne.u32 p, %5, 0; @p red.global.add.v4.f32 [%0], {%1, %2, %3, %4}; }" ::"l"(
          target),
      "f"(four[0]), "f"(four[1]), "f"(four[2]), "f"(four[3]), "r"(int{condition}));
}

__device__ inline void add_if(bool condition, int64_t* target, int64_t pair) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %2, 0; @p red.global.add.u64 [%0], %1; }" ::"l"(target),
               "l"(pair), "r"(int{condition}));
}

// `entries` name this thread's two rows, and `scales` are theirs if in fixed point. The L2 adds a fifth
// faster in whole lines, which take 8 lanes. So those of two rows swap half their values.
template <bool kFixedPoint, int kFloats>
__device__ inline void add_to_sums(const Problem& problem, const float (&values)[kFloats],
                                   const int (&entries)[2], const float (&scales)[2], int first_column) {
  const bool odd = lane_row() % 2;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    int64_t starts[2];
    int columns[2];
    float row_scales[2];
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const int owner = lane_index() & ~4 | 4 * row, entry = __shfl_sync(kAllLanes, entries[half], owner);
      if constexpr (kFixedPoint) row_scales[row] = __shfl_sync(kAllLanes, scales[half], owner);
      starts[row] = int64_t{entry} * problem.dim + first_column + lane_index() % 8 * (kFixedPoint ? 2 : 4);
      columns[row] = problem.picks_row(entry) ? problem.dim - first_column : 0;
    }
#pragma unroll
    for (int line = 0; line < 2 * kFloats / kLineColumns; ++line) {
      float fours[2][4];
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        const int i = line * 16 + 2 * half + j / 2 * 4 + j % 2;
        const float low = values[i], high = values[i + 8];
        const float swapped = __shfl_xor_sync(kAllLanes, select(odd, low, high), 4);
        fours[0][j] = select(odd, swapped, low);
        fours[1][j] = select(odd, high, swapped);
      }
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        const bool counts = line * kLineColumns < columns[row];
        if constexpr (kFixedPoint) {
          int64_t* const target = reinterpret_cast<int64_t*>(reinterpret_cast<int*>(problem.fixed.pairs) +
                                                             starts[row] + line * kLineColumns);
          add_if(counts, target, to_fixed_pair(fours[row][0], fours[row][1], row_scales[row]));
          add_if(counts, target + kLineColumns / 4,
                 to_fixed_pair(fours[row][2], fours[row][3], row_scales[row]));
        } else {
          add_if(counts, problem.sums + starts[row] + line * kLineColumns, fours[row]);
        }
      }
    }
  }
}

}  // namespace jax_mla::sparse
