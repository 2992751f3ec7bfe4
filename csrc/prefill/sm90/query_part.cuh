// How a warpgroup adds to the queries' gradient.
#pragma once

#include "common/wgmma.cuh"
#include "prefill/query_sums.cuh"

namespace jax_mla::prefill::sm90 {

// One warp's room for a slab of sums, which TMA then adds while the warp goes on.
union SumStaging {
  float4 fragments[QuerySums::kSlabFragments];
  StagingAtom atom;
};

// A warpgroup's part of one tile's dQ = dS^T K: slab `slab`, and with a dim of 192, half of the last slab
// too.
template <class Element, int kDim>
struct QueryPart {
  static constexpr int kColumns = kDim == 192 ? 96 : kSlabColumns;
  int slab;
  float sums[kColumns / 2];

  explicit __device__ QueryPart(int slab) : slab(slab) {}

  template <class Swap, class Keys>
  __device__ void start(const Swap& d_scores, const Keys& keys) {
    const int to_last_half = (2 - slab) * Keys::kSlabStride + slab * kSlabBytes / 2;
    const auto left = summed_over_rows(d_scores.at(), 0);
    const auto right = summed_over_rows(keys.at(0, slab), kColumns > kSlabColumns ? to_last_half : 0);
    cute::warpgroup_arrive();
#pragma unroll
    for (int step = 0; step < Keys::kRows / 16; ++step) {
      wgmma<Element>(sums, left + 16 * step * kSlabBytes, right + 16 * step * kSlabBytes, step > 0);
    }
    wgmma_commit();
  }

  // Atomics from registers hold up the loads from shared memory behind them, so `staging` is used if there is
  // any.
  template <bool kStaged>
  __device__ void add_to(float4* of_warp, SumStaging* staging) const {
    const auto fragment = [&](int block) { return reinterpret_cast<const float4*>(sums)[block]; };
    float4* const whole = of_warp + slab * QuerySums::kSlabFragments;
#pragma unroll
    for (int block = 0; block < 8; ++block) {
      if constexpr (kStaged) {
        staging->fragments[block * kWarpThreads + lane_index()] = fragment(block);
      } else {
        add_atomically(whole + lane_index() + block * kWarpThreads, fragment(block));
      }
    }
    if constexpr (kStaged) add_from_shared(whole, staging->fragments);
    float4* const half = of_warp + (4 + slab) * QuerySums::kSlabFragments / 2 + lane_index();
#pragma unroll
    for (int block = 8; block < kColumns / 8; ++block)
      add_atomically(half + (block - 8) * kWarpThreads, fragment(block));
  }
};

}  // namespace jax_mla::prefill::sm90
