// Gives each block an equal share of all the tiles that need scores, whatever the tokens' lengths (stream-K).
#pragma once

#include "common/copy.cuh"
#include "common/divisor.h"
#include "indexer/heuristics.h"

namespace jax_mla::indexer {

// How many keys a token must score. One that takes them all needs no scores.
__device__ inline int keys_to_score(const ScoreParams& params, int token) {
  const int end = __ldg(params.ends + min(token, params.tokens - 1));
  return token < params.tokens && end > params.unscored_keys ? end : 0;
}

// How the work is divided. A *group* is the neighbouring tokens that a block takes together.
struct Shares {
  int group_tokens, groups;
  Divisor by_blocks;
};

// A group's work, counted in tiles. It goes over the keys once for each source.
template <int kTokens>
struct GroupWork {
  int passes = 1, tiles = 0;

  __device__ GroupWork(const ScoreParams& params, const Shares& shares, int group) {
    int end = 0;
#pragma unroll
    for (int i = 0, previous = 0; i < kTokens; ++i) {
      const int token = group * shares.group_tokens + i;
      const int own_end = keys_to_score(params, token) * (i == 0 || i < shares.group_tokens);
      const int source = __ldg(params.sources + min(token, params.tokens - 1));
      passes += i > 0 && source != previous && own_end > 0;
      previous = source;
      end = max(end, own_end);
    }
    tiles = ceil_div<unsigned>(end, kTileKeys);
  }

  __device__ int cost() const { return kStartTiles + passes * tiles; }
  __device__ int first_key_after(int cost) const { return max(cost - kStartTiles, 0) / passes * kTileKeys; }
};

// Calls body(first_token, first_key, end_key) for each group that the block has a part of. A warp has a lane
// for each of 32 groups at a time. If there are more, each warp sums a quarter.
template <int kTokens, class Body>
__device__ inline void for_own_share(const ScoreParams& params, const Shares& shares, int4& quarter_costs,
                                     Body body) {
  using Work = GroupWork<kTokens>;
  const int groups = shares.groups, lane = lane_index();
  const int quarter = ceil_div<unsigned>(groups, kWarpgroupThreads) * kWarpThreads;
  const auto cost_of = [&](int group) { return Work(params, shares, group).cost() * (group < groups); };
  prefetch_to_l1(params.sources + min(lane * kTokens, params.tokens - 1));
  int cost = cost_of(lane), total = __reduce_add_sync(kAllLanes, cost);
  int4 quarters = {total, 0, 0, 0};
  if (groups > kWarpThreads) {
    const int warp = warp_index();
    int own = 0;
#pragma unroll 4
    for (int group = 0; group < quarter; group += kWarpThreads) own += cost_of(warp * quarter + group + lane);
    (&quarter_costs.x)[warp] = __reduce_add_sync(kAllLanes, own);
    __syncthreads();
    quarters = quarter_costs;
    __syncthreads();
    total = quarters.x + quarters.y + quarters.z + quarters.w;
  }
  int left = max(shares.by_blocks.divide(total + shares.by_blocks.value - 1).quotient, kLeastShare);
  int done = blockIdx.x * left, group = 0;
  if (done >= total) return;

  if (done >= quarters.x) {
    done -= quarters.x, group += quarter;
    if (done >= quarters.y) {
      done -= quarters.y, group += quarter;
      if (done >= quarters.z) done -= quarters.z, group += quarter;
    }
    cost = cost_of(group + lane);
  }
#pragma unroll 1
  for (int sum; done >= (sum = __reduce_add_sync(kAllLanes, cost)); cost = cost_of(group + lane)) {
    done -= sum;
    group += kWarpThreads;
  }
  if (groups > 1) {
    const bool is_earlier = warp_inclusive_sum(cost) <= done;
    group += __popc(__ballot_sync(kAllLanes, is_earlier));
    done -= __reduce_add_sync(kAllLanes, is_earlier ? cost : 0);
  }
#pragma unroll 1
  for (; left > 0 && group < groups; ++group, done = 0) {
    const Work work(params, shares, group);
    const int part = min(left, work.cost() - done);
    left -= part;
    body(group * shares.group_tokens, work.first_key_after(done), work.first_key_after(done + part));
  }
}

}  // namespace jax_mla::indexer
