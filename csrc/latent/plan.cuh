// The planner: cuts a step's work into equal shares, one per worker.
#pragma once

#include "common/warp.cuh"
#include "latent/problem.cuh"

namespace jax_mla::latent {

// Keeps key positions, tile padding included, within 32 bits.
constexpr int kMaxKeys = 1 << 30;

template <int kTileKeys>
__device__ inline int dense_tiles(const int* lengths, int request) {
  return ceil_div<unsigned>(min(max(__ldg(lengths + request), 0), kMaxKeys), kTileKeys);
}

template <int kThreads>
struct PlanScratch {
  int64_t cost_before[kThreads];
  int64_t warp_cost[kThreads / kWarpThreads];
};

// Called by a whole block. Thread w gets cut w, and threads past the last cut get copies of it.
// `tiles_of` gives a request's tiles.
template <int kThreads, class TilesOf>
__device__ inline Cut make_cut(TilesOf tiles_of, int batch, const Geometry& geometry,
                               PlanScratch<kThreads>& scratch) {
  static_assert(kThreads >= kPlanCuts, "each cut needs a thread");
  const auto cost_of = [&](int request) { return max(tiles_of(request), 1) + geometry.unit_cost; };

  // Each thread sums a run of requests, and a scan turns those sums into offsets.
  const int thread = threadIdx.x;
  const int run = ceil_div(batch, kThreads);
  int64_t own = 0;
#pragma unroll 2
  for (int request = thread * run; request < min(batch, (thread + 1) * run); ++request)
    own += cost_of(request);
  int64_t through = own;
#pragma unroll
  for (int distance = 1; distance < kWarpThreads; distance *= 2) {
    const int64_t earlier = __shfl_up_sync(kAllLanes, through, distance);
    if (lane_index() >= distance) through += earlier;
  }
  scratch.cost_before[thread] = through - own;
  if (lane_index() == kWarpThreads - 1) scratch.warp_cost[thread / kWarpThreads] = through;
  __syncthreads();
  const Cut end = {batch * geometry.groups, 0};
  if (thread >= geometry.workers) return end;

  int64_t group_cost = 0;
#pragma unroll
  for (const int64_t cost : scratch.warp_cost) group_cost += cost;

  // This cut lies thread / workers of the way through all groups, or `thread` tiles in if there are fewer
  // tiles than workers. The arithmetic avoids slow 64-bit divisions; rounding cannot reorder the cuts.
  const unsigned workers = geometry.workers;
  int group;
  int64_t offset;
  if (group_cost * geometry.groups < workers) {
    group = thread / static_cast<unsigned>(group_cost);
    offset = thread - group * group_cost;
    if (group >= geometry.groups) return end;
  } else {
    const unsigned spare_groups = thread * (geometry.groups % workers);
    group = thread * (geometry.groups / workers) + spare_groups / workers;
    offset = static_cast<double>(group_cost) * (spare_groups % workers) * geometry.worker_fraction;
  }

  int owner = 0;
#pragma unroll 1
  for (; offset >= scratch.warp_cost[owner / kWarpThreads]; owner += kWarpThreads) {
    offset -= scratch.warp_cost[owner / kWarpThreads];
  }
#pragma unroll
  for (int step = kWarpThreads / 2; step > 0; step /= 2) {
    if (scratch.cost_before[owner + step] <= offset) owner += step;
  }
  offset -= scratch.cost_before[owner];
  int request = owner * run;
#pragma unroll 1
  for (; run > 1 && offset >= cost_of(request); ++request) offset -= cost_of(request);
  return {group * batch + request, max(static_cast<int>(offset) - geometry.unit_cost, 0)};
}

__device__ inline bool operator<=(Cut a, Cut b) {
  return (a.unit < b.unit) | ((a.unit == b.unit) & (a.tile <= b.tile));
}

// Called by a whole block, to fill `cuts` in shared memory. Returns whether any unit is split.
//
// Any ascending cuts from the first unit to the last give the right result, since a unit's last piece runs
// to its true length. A stored plan that is anything else is replaced by a fresh one.
template <class Core>
__device__ inline bool adopt_or_make_plan(const Problem& problem, Cut* cuts,
                                          PlanScratch<Core::kThreads>& scratch) {
  constexpr int kTileKeys = Core::kTileKeys;
  const Geometry& geometry = problem.geometry;
  const auto tiles_of = [&](int request) -> int {
    if constexpr (!Core::kSparse) return dense_tiles<kTileKeys>(problem.keys[0].lengths, request);
    return ceil_div<unsigned>(problem.length<true>(0, request).value, kTileKeys) +
           ceil_div<unsigned>(problem.length<true>(1, request).value, kTileKeys);
  };
  const int thread = threadIdx.x;
  Cut cut;
  bool usable = false;
  if (!Core::kSparse && problem.cuts != nullptr) {
    const PlanStamp stamp = *problem.stamp;
    cut = problem.cuts[min(thread, geometry.workers)];
    const Cut next = problem.cuts[min(thread + 1, geometry.workers)];
    bool sound = cut <= next && cut.tile >= 0 && cut.tile <= kMaxKeys / kTileKeys;
    sound &= (stamp.workers == geometry.workers) & (stamp.tile_keys == kTileKeys);
    if (thread == 0) sound &= cut.unit == 0 && cut.tile == 0;
    if (thread == geometry.workers) sound &= cut.unit == problem.batch * geometry.groups && cut.tile == 0;
    usable = __syncthreads_and(sound);
  }
  if (!usable) cut = make_cut(tiles_of, problem.batch, geometry, scratch);
  if (thread < kPlanCuts) cuts[thread] = cut;
  return __syncthreads_or(cut.tile > 0);
}

}  // namespace jax_mla::latent
