// DeepSeek V4's compressor: each column is a softmax-weighted mean over a group's members.
#pragma once

#include <cfloat>

#include "common/copy.cuh"
#include "fused/columns.cuh"

namespace jax_mla {

// Absent members are not read, so a group that is not complete costs almost nothing.
__device__ inline Octet pool_octet(const Columns& state, const Pooling& pooling, int token, int column) {
  const int dim = state.dim, span = pooling.ratio * pooling.series;
  const int* const members = pooling.members + int64_t{token} * span;
  const auto is_present = [&](int row) { return static_cast<unsigned>(row) < pooling.rows; };
  const auto values_of = [&](int row, int series) {
    return static_cast<const float*>(state.data) + int64_t{row} * state.width + series * 2 * dim + column;
  };

  float largest[kOctetColumns], total[kOctetColumns] = {}, sum[kOctetColumns] = {};
#pragma unroll
  for (float& gate : largest) gate = -FLT_MAX;
  constexpr int kMembersAhead = 4 * kMembersAtOnce;
  const auto prefetch = [&](int first) {
    if (first >= span) return;
    const Fragment rows = load_vector(members + first);
#pragma unroll
    for (const int row : rows.word) {
      if (!is_present(row)) continue;
      prefetch_line(values_of(row, first / pooling.ratio));
      prefetch_line(values_of(row, first / pooling.ratio) + dim);
    }
  };
#pragma unroll 1
  for (int first = kMembersAtOnce; first < kMembersAhead; first += kMembersAtOnce) prefetch(first);

#pragma unroll 1
  for (int first = 0; first < span; first += kMembersAtOnce) {
    prefetch(first + kMembersAhead);
    const Fragment rows = load_vector(members + first);
    const int series = first / pooling.ratio, place = first - series * pooling.ratio;
    bool has_any = false;
#pragma unroll
    for (const int row : rows.word) has_any |= is_present(row);
    if (!has_any) continue;

    // Half of the columns at a time, which keeps all their loads in registers.
#pragma unroll
    for (int half = 0; half < kOctetColumns; half += 4) {
      Fragment values[kMembersAtOnce] = {}, gates[kMembersAtOnce] = {}, biases[kMembersAtOnce];
#pragma unroll
      for (int m = 0; m < kMembersAtOnce; ++m) {
        biases[m] = load_vector(pooling.bias + ((place + m) * pooling.series + series) * dim + column + half);
        if (!is_present(rows.word[m])) continue;
        values[m] = load_vector(values_of(rows.word[m], series) + half);
        gates[m] = load_vector(values_of(rows.word[m], series) + dim + half);
      }
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        float logits[kMembersAtOnce], top = largest[half + i];
#pragma unroll
        for (int m = 0; m < kMembersAtOnce; ++m) {
          const float logit = __uint_as_float(gates[m].word[i]) + __uint_as_float(biases[m].word[i]);
          logits[m] = is_present(rows.word[m]) ? logit : -INFINITY;
          top = fmaxf(top, logits[m]);
        }
        const float rescale = __expf(largest[half + i] - top);
        largest[half + i] = top, total[half + i] *= rescale, sum[half + i] *= rescale;
#pragma unroll
        for (int m = 0; m < kMembersAtOnce; ++m) {
          const float weight = __expf(logits[m] - top);
          total[half + i] += weight, sum[half + i] += weight * __uint_as_float(values[m].word[i]);
        }
      }
    }
  }
  Octet mean;
#pragma unroll
  for (int i = 0; i < kOctetColumns; ++i)
    mean.value[i] = total[i] == 0.f ? 0.f : __fdividef(sum[i], total[i]);
  return mean;
}

}  // namespace jax_mla
