// The order in which a batch-invariant call sums a unit.
//
// A unit's segments are the leaves of a binary tree, whose shape depends on their count alone. A worker joins
// the subtrees that lie within its share, and the merge joins the rest with the same arithmetic, so the bits
// do not depend on where the planner cuts. A subtree is named by its first segment.
#pragma once

#include "decode/schedule/units.cuh"

namespace jax_mla::decode {

struct Segments {
  int count, tiles;  // The last has fewer tiles.

  template <class Core>
  __device__ Segments(const Problem& problem, const Unit<Core>& unit) {
    const int cluster_shift = problem.schedule.geometry.cluster_blocks - 1;
    const unsigned all = max(unit.tiles(), 1);
    const int row_groups =
        (problem.queries.rows_of(unit.block) - 1) / Core::kRows + 1 + cluster_shift >> cluster_shift;
    tiles = ceil_div<unsigned>(all, problem.schedule.segment_rule.segments(all, row_groups));
    count = ceil_div<unsigned>(all, tiles);
  }
};

// For any subtree but the first. Its left sibling is this many segments earlier, and as large as it can get.
__device__ inline int sibling_distance(int subtree) { return subtree & -subtree; }

// The segments that one worker has finished, of a unit's `count`.
struct SegmentRun {
  int begin, end, count;

  __device__ bool holds_sibling(int subtree) const { return subtree - sibling_distance(subtree) >= begin; }

  __device__ bool joins_sibling(int subtree) const {
    return subtree > 0 && holds_sibling(subtree) && min(subtree + sibling_distance(subtree), count) <= end;
  }

  // At most two subtrees of each size wait at once: one for its own end, and one for the merge.
  __device__ int buffer(const Problem& problem, int block, int subtree) const {
    return block * problem.schedule.segment_rule.buffers_per_block +
           (subtree == 0 ? 0 : 2 * __ffs(subtree) - holds_sibling(subtree));
  }
};

// Joins the partial results of two siblings. Nothing here may round differently by where it is inlined.
template <class Result>
class Join {
 public:
  PartialHeader header;

  __device__ Join(PartialHeader left, PartialHeader right) {
    const float reference = fmaxf(fmaxf(left.log2_sum_exp, right.log2_sum_exp), -FLT_MAX);
    const float weights[2] = {fast_exp2(__fsub_rn(left.log2_sum_exp, reference)),
                              fast_exp2(__fsub_rn(right.log2_sum_exp, reference))};
    const RowTotal total = {reference, weights[0] + weights[1]};
    const float peaks[2] = {__fmul_rn(weights[0], left.scale), __fmul_rn(weights[1], right.scale)};
    const float peak = fmaxf(peaks[0] + peaks[1], FLT_MIN), per_peak = fast_reciprocal(peak);
    header = {total.log2_sum_exp(), peak * total.normaliser()};
    factors = {peaks[0] * per_peak, peaks[1] * per_peak};
  }

  __device__ Fragment operator()(const Fragment& left, const Fragment& right) const {
    Fragment joined;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if constexpr (std::is_same_v<Result, Bf16>) {
        // A third of the instructions, and their extra roundings vanish in the result's.
        const auto pair = [&](const Fragment& from) {
          return reinterpret_cast<const __half2&>(from.word[i]);
        };
        reinterpret_cast<__half2&>(joined.word[i]) = __hfma2(
            pair(left), __float2half2_rn(factors.x), __hmul2_rn(pair(right), __float2half2_rn(factors.y)));
      } else {
        const float2 a = unpack<Fp16>(left.word[i]), b = unpack<Fp16>(right.word[i]);
        joined.word[i] =
            pack<Fp16>(fmaf(a.x, factors.x, b.x * factors.y), fmaf(a.y, factors.x, b.y * factors.y));
      }
    }
    return joined;
  }

 private:
  float2 factors;
};

}  // namespace jax_mla::decode
