// The planner: cuts a step's work into equal shares, one per worker, as in stream-K.
#pragma once

#include "common/warp.cuh"
#include "decode/schedule/segments.cuh"

namespace jax_mla::decode {

template <int kTileKeys>
__device__ inline int dense_tiles(const int* lengths, int request) {
  return ceil_div<unsigned>(min(max(__ldg(lengths + request), 0), kMaxKeys), kTileKeys);
}

template <int kThreads>
struct PlanScratch {
  int64_t cost[kThreads], cost_before[kThreads];
  int64_t warp_cost[kThreads / kWarpThreads];
  int moves[kPlanCuts];
};

// A cut in proportion to cost, and the boundary between units that is nearest to it.
struct CutChoice {
  Cut even, whole;
  int move;  // From the first to the second, in tiles.
};

// Called by a whole block. Thread w gets cut w, and threads outside the range get copies of the first or
// last. The work is `groups` times the same `batch` of units, whose tiles `tiles_of` gives.
template <int kThreads, class TilesOf>
__device__ inline CutChoice choose_cut(TilesOf tiles_of, int batch, int groups, const Geometry& geometry,
                                       WorkerRange active, PlanScratch<kThreads>& scratch) {
  static_assert(kThreads >= kPlanCuts, "each cut needs a thread");
  const auto cost_of = [&](int request) { return max(tiles_of(request), 1) + geometry.unit_cost; };

  // Each thread sums a run of requests, and a scan turns those sums into offsets.
  const int thread = threadIdx.x;
  const int run = ceil_div(batch, kThreads);
  int64_t own = 0;
#pragma unroll 1
  for (int request = thread * run; request < min(batch, (thread + 1) * run); ++request)
    own += cost_of(request);
  const int64_t through = warp_inclusive_sum(own);
  scratch.cost[thread] = own;
  scratch.cost_before[thread] = through - own;
  if (lane_index() == kWarpThreads - 1) scratch.warp_cost[thread / kWarpThreads] = through;
  __syncthreads();
  const CutChoice end = {{batch * groups, 0}, {batch * groups, 0}, 0};
  const int member = max(thread - active.first, 0);
  if (member >= active.size) return end;

  int64_t group_cost = 0;
#pragma unroll
  for (const int64_t cost : scratch.warp_cost) group_cost += cost;

  // This cut lies member / workers of the way through all groups, or `member` tiles in if there are fewer
  // tiles than workers. The arithmetic avoids slow 64-bit divisions; rounding cannot reorder the cuts.
  const unsigned workers = active.size;
  int group;
  int64_t offset;
  if (group_cost * groups < workers) {
    group = member / static_cast<unsigned>(group_cost);
    offset = member - group * group_cost;
    if (group >= groups) return end;
  } else {
    const unsigned spare_groups = member * (groups % workers);
    group = member * (groups / workers) + spare_groups / workers;
    const double fraction = __fdividef(1.0000005f, workers);  // Exact multiples must not be rounded down.
    offset = static_cast<double>(group_cost) * (spare_groups % workers) * fraction;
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
  int request = owner * run, cost = scratch.cost[owner];
  if (run > 1) [[unlikely]] {
#pragma unroll 1
    for (; offset >= (cost = cost_of(request)); ++request) offset -= cost;
  }
  const int unit = group * batch + request, before = offset, after = cost - before;
  return {{unit, max(before - geometry.unit_cost, 0)},
          {unit + (after < before), 0},
          after < before ? after : -before};
}

// Like choose_cut. All units stay whole if no share grows by more than splitting and merging would cost.
template <int kThreads, class TilesOf>
__device__ inline Cut make_cut(TilesOf tiles_of, int batch, int groups, const Geometry& geometry,
                               WorkerRange active, PlanScratch<kThreads>& scratch) {
  const CutChoice choice = choose_cut(tiles_of, batch, groups, geometry, active, scratch);
  if (threadIdx.x < kPlanCuts) scratch.moves[threadIdx.x] = choice.move;
  __syncthreads();
  const int growth = threadIdx.x + 1 < kPlanCuts ? scratch.moves[threadIdx.x + 1] - choice.move : 0;
  return __syncthreads_and(growth <= geometry.merge_cost) ? choice.whole : choice.even;
}

template <class Core>
__device__ inline Cut nearest_segment_boundary(const Problem& problem, Cut cut) {
  if (cut.tile == 0) return cut;
  const Segments segments(problem, Unit<Core>(problem, cut.unit));
  const int segment = (cut.tile + segments.tiles / 2u) / segments.tiles;
  return segment < segments.count ? Cut{cut.unit, segment * segments.tiles} : Cut{cut.unit + 1, 0};
}

// Called by a whole block, to fill `cuts` in shared memory. Returns whether workers must merge any unit.
//
// Any ascending cuts from the first unit to the last give the right result, since a unit's last piece runs
// to its true length. A stored plan that is anything else is replaced by a fresh one.
template <class Core>
__device__ inline bool adopt_or_make_plan(const Problem& problem, WorkerRange active, Cut* cuts,
                                          PlanScratch<Core::kThreads>& scratch) {
  constexpr int kTileKeys = Core::kTileKeys;
  const Geometry& geometry = problem.schedule.geometry;
  const auto tiles_of = [&](int unit) {
    if constexpr (Core::kSparse || Core::kTrimsUnits) return Unit<Core>(problem, unit).tiles();
    return dense_tiles<kTileKeys>(problem.keys[0].lengths, unit);
  };
  const int thread = threadIdx.x;
  Cut cut;
  bool usable = false;
  if (!Core::kSparse && Core::kHopper && problem.schedule.cuts != nullptr) {
    // The first piece will want its length.
    if (thread * kWarpThreads < problem.queries.batch)
      prefetch_to_l1(problem.keys[0].lengths + thread * kWarpThreads);
    const PlanStamp stamp = *problem.schedule.stamp;
    cut = problem.schedule.cuts[min(thread, geometry.workers)];
    const Cut next = problem.schedule.cuts[min(thread + 1, geometry.workers)];
    bool sound = cut <= next && cut.tile >= 0 && cut.tile <= kMaxKeys / kTileKeys;
    sound &= (stamp.workers == geometry.workers) & (stamp.tile_keys == kTileKeys);
    if (thread == 0) sound &= cut.unit == 0 && cut.tile == 0;
    if (thread == geometry.workers)
      sound &= cut.unit == problem.queries.batch * geometry.groups && cut.tile == 0;
    usable = __syncthreads_and(sound);
  }
  if (!usable) {
    // Unless they are masked, the units of a request are all alike.
    cut = make_cut(tiles_of, Core::kTrimsUnits ? problem.units() : problem.queries.batch,
                   Core::kTrimsUnits ? 1 : geometry.groups, geometry, active, scratch);
  }
  if (Core::kInvariant) cut = nearest_segment_boundary<Core>(problem, cut);
  if (thread < kPlanCuts) cuts[thread] = cut;
  return __syncthreads_or(cut.tile > 0);
}

}  // namespace jax_mla::decode
