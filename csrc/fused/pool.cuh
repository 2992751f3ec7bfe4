// DeepSeek V4's compressor: each column is a softmax-weighted mean over a group's members.
//
// A block takes one entry. Up to four teams of its threads divide the members, so that few wait for memory
// once.
#pragma once

#include <cfloat>

#include "fused/columns.cuh"
#include "fused/heuristics.h"

namespace jax_mla {

// Sums over some members, with weights that are relative to the largest gate.
struct PartialMean {
  Octet largest, total, sum;

  __device__ void add(int i, float gate, float weight, float weighted) {
    const float top = fmaxf(largest.value[i], gate);
    const float own = __expf(largest.value[i] - top), other = __expf(gate - top);
    total.value[i] = own * total.value[i] + other * weight;
    sum.value[i] = own * sum.value[i] + other * weighted;
    largest.value[i] = top;
  }
};

// The whole block calls this, and the first team gets the result. Absent members are not read, so a group
// that is not complete costs almost nothing.
__device__ inline Octet pool_octet(const Columns& state, const Pooling& pooling, int entry, int team,
                                   int team_threads, int column, PartialMean* scratch) {
  constexpr int kMostTeams = 4, kMembersAtOnce = 2;
  const int dim = state.dim, span = pooling.ratio * pooling.series,
            teams = min(kFusedThreads / team_threads, kMostTeams);
  const bool takes_part = team < teams && column < dim;
  PartialMean mean = {};
#pragma unroll
  for (float& gate : mean.largest.value) gate = -FLT_MAX;

#pragma unroll 1
  for (int first = takes_part ? team * kMembersAtOnce : span; first < span; first += teams * kMembersAtOnce) {
    unsigned rows[kMembersAtOnce];
#pragma unroll
    for (int m = 0; m < kMembersAtOnce; ++m)
      rows[m] = first + m < span ? __ldca(pooling.members + int64_t{entry} * span + first + m) : -1;
    StoredOctet values[kMembersAtOnce], gates[kMembersAtOnce], biases[kMembersAtOnce];
#pragma unroll
    for (int m = 0; m < kMembersAtOnce; ++m) {
      if (rows[m] >= pooling.rows) continue;
      const int series = (first + m) / pooling.ratio, place = first + m - series * pooling.ratio;
      const int64_t index = int64_t{rows[m]} * state.width + series * 2 * dim + column;
      values[m] = StoredOctet::load(state.data, index, true);
      gates[m] = StoredOctet::load(state.data, index + dim, true);
      biases[m] =
          StoredOctet::load(pooling.bias, (int64_t{place} * pooling.series + series) * dim + column, true);
    }
#pragma unroll
    for (int m = 0; m < kMembersAtOnce; ++m) {
      if (rows[m] >= pooling.rows) continue;
#pragma unroll
      for (int i = 0; i < kOctetColumns; ++i)
        mean.add(i, gates[m].floats().value[i] + biases[m].floats().value[i], 1.f,
                 values[m].floats().value[i]);
    }
  }

  scratch[threadIdx.x] = mean;
  __syncthreads();
  if (team > 0) return {};
#pragma unroll 1
  for (int later = 1; later < teams; ++later) {
    const PartialMean other = scratch[threadIdx.x + later * team_threads];
#pragma unroll
    for (int i = 0; i < kOctetColumns; ++i)
      mean.add(i, other.largest.value[i], other.total.value[i], other.sum.value[i]);
  }
#pragma unroll
  for (int i = 0; i < kOctetColumns; ++i)
    mean.sum.value[i] = mean.total.value[i] == 0.f ? 0.f : __fdividef(mean.sum.value[i], mean.total.value[i]);
  return mean.sum;
}

}  // namespace jax_mla
