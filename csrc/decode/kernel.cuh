// The decode kernel: plan, attend with one of the cores, merge. One persistent block per multiprocessor.
#pragma once

#include <cooperative_groups.h>

#include <cute/arch/cluster_sm90.hpp>

#include "common/launch.cuh"
#include "decode/core/concept.cuh"
#include "decode/load/prefetch.cuh"
#include "decode/merge/tree_merge.cuh"

namespace jax_mla::decode {

// Where both cores run at once, the narrow launch is the PDL secondary of the wide one, and one merge follows
// both.
template <class Core>
constexpr bool kMayBeSecondary =
    Core::kMergesInKernel && Core::kHopper && Core::kMayBeRagged && !Core::kInvariant;

template <class Core>
using MergerInKernel = std::conditional_t<
    Core::kInvariant,
    TreeMerger<Core, std::bit_floor(unsigned{Core::kThreads}), sizeof(Core::Shared::stages)>, Merger<Core>>;

template <class Core>
union KernelShared {
  typename Core::Shared core;
  // These two overlay the ring's stages, before and after its use. The first stage, under the planner,
  // starts with queries, so the other block of a cluster cannot write to it early.
  PlanScratch<Core::kThreads> plan;
  typename MergerInKernel<Core>::Scratch merge;
};

// The last two warps hold no cuts, and so have time for this.
template <class Core>
__device__ inline void prepare_block(const Problem& problem, typename Core::Shared& shared) {
  if (threadIdx.x == Core::kThreads - 1) {
    shared.init(problem);
    fence_barrier_init();
  } else if (Core::kHopper && threadIdx.x == Core::kThreads - 1 - kWarpThreads) {
    cute::prefetch_tma_descriptor(&problem.maps.queries[0]);
    if (problem.loads.has_cache_maps) {
      for (int part = 0; part < Core::kParts; ++part)
        cute::prefetch_tma_descriptor(&problem.maps.cache[part]);
    }
  }
  __syncwarp();
}

// Called by the first warp, which would otherwise be waiting for the first tile.
template <class Core>
__device__ inline void record_merge_task(const Problem& problem, typename Core::Shared& shared,
                                         const Cut* cuts, bool is_secondary) {
  const MergeTask task = find_merge_task<Core>(problem, cuts);
  if (!Core::kMergesInKernel || is_secondary) problem.partials.tasks[blockIdx.x] = task;
  Subtrees* subtrees = problem.partials.subtrees + blockIdx.x;
  if constexpr (Core::kMergesInKernel) {
    shared.merge.task = task;
    subtrees = &shared.merge.subtrees;
  }
  if (Core::kInvariant && warp_uniform(task.lines) > 0) find_subtrees<Core>(problem, cuts, task, *subtrees);
}

template <class Core>
__device__ inline void merge_in_kernel(const Problem& problem, KernelShared<Core>& shared) {
  const PendingMerge& pending = shared.core.merge;
  const bool idle = pending.task.lines == 0;
  if constexpr (Core::kPollsPartials) {
    if (idle) return;
  } else {
    const cooperative_groups::grid_group grid = cooperative_groups::this_grid();
    auto arrival = grid.barrier_arrive();
    if (idle) return;  // Blocks that poll without need delay the others' arrivals.
    grid.barrier_wait(std::move(arrival));
  }
  if constexpr (Core::kInvariant) {
    MergerInKernel<Core>::run(problem, pending.task, pending.subtrees, shared.merge);
  } else {
    Merger<Core>::run(problem, pending.task, shared.merge);
  }
}

// The merge kernel awaits only the secondary launch, which therefore must not end before the primary one.
template <class Core>
__device__ inline void await_primary(bool is_secondary) {
  if constexpr (kMayBeSecondary<Core>) {
    if (is_secondary && blockIdx.x + 1 == gridDim.x) cudaGridDependencySynchronize();
  }
}

template <class Core>
__global__ void __launch_bounds__(Core::kThreads, 1) decode_kernel(const __grid_constant__ Problem problem) {
  const bool is_secondary = kMayBeSecondary<Core> && problem.schedule.runs_both_cores;
  if constexpr (Core::kHopper) {
    if (!Core::kMergesInKernel || is_secondary) cudaTriggerProgrammaticLaunchCompletion();
  }
  const WorkerRange active = problem.active_workers<Core>();
  if (Core::kMayBeRagged && !active.has(problem.schedule.worker())) return await_primary<Core>(is_secondary);
  auto& shared = pinned_dynamic_shared<KernelShared<Core>>();
  // Only the first warp reads the cuts after its share, and no result can be stored without that warp.
  Cut* const cuts = reinterpret_cast<Cut*>(shared.core.staging);
  static_assert(kPlanCuts * sizeof(Cut) <= sizeof(shared.core.staging), "the cuts overrun it");
  const bool paired = problem.schedule.is_paired<Core>();

  const EarlyPrefetch<Core> prefetch(problem);
  prepare_block<Core>(problem, shared.core);
  if constexpr (Core::kGrouped) cudaGridDependencySynchronize();  // For the unions.
  if (leaves_call_to_other_launch<Core>(problem, reinterpret_cast<float*>(cuts))) {
    if (!Core::kMergesInKernel && threadIdx.x == 0) problem.partials.tasks[blockIdx.x] = {};
    return;
  }
  if (paired) cute::cluster_arrive_relaxed();
  const bool any_split = adopt_or_make_plan<Core>(problem, active, cuts, shared.plan);
  if constexpr (Core::kMergesInKernel) shared.core.merge.any_split = any_split && !is_secondary;
  const Share share(cuts + problem.schedule.worker());
  __syncthreads();
  prefetch.finish();
  if (paired) cute::cluster_wait();  // The other block's barriers now exist.

  if (warp_index() == 0) record_merge_task<Core>(problem, shared.core, cuts, is_secondary);
  Core::run(problem, shared.core, share);

  if constexpr (Core::kMergesInKernel) {
    if (!shared.core.merge.any_split) return await_primary<Core>(is_secondary);
    merge_in_kernel(problem, shared);
  } else if (paired) {
    // A block must outlive the other's last arrival at its barriers.
    __syncwarp();
    cute::cluster_arrive_relaxed();
    cute::cluster_wait();
  }
}

template <class Core>
__global__ void __launch_bounds__(Core::kThreads, 1) merge_kernel(const __grid_constant__ Problem problem) {
  cudaGridDependencySynchronize();
  Merger<Core>::run(problem, problem.partials.tasks[blockIdx.x],
                    dynamic_shared<typename Merger<Core>::Scratch>());
}

template <class Core>
using SmallTreeMerger = TreeMerger<Core, kTreeThreads, 25 * 1024>;

template <class Core>
__global__ void __launch_bounds__(kTreeThreads) tree_merge_kernel(const __grid_constant__ Problem problem) {
  cudaGridDependencySynchronize();
  if (Core::kMayBeRagged && problem.units() == 0) return;
  const int tasks = gridDim.x / kTreeParts, index = blockIdx.x % tasks;
  __shared__ Subtrees subtrees;
  MergeTask task = problem.partials.tasks[index];
  if (threadIdx.x < sizeof(Subtrees) / 8)
    reinterpret_cast<uint64_t*>(&subtrees)[threadIdx.x] =
        reinterpret_cast<uint64_t*>(problem.partials.subtrees + index)[threadIdx.x];
  __syncthreads();
  const int share = ceil_div(task.lines, kTreeParts), skipped = blockIdx.x / tasks * share;
  task.first_line += skipped;
  task.lines = min(share, task.lines - skipped);
  SmallTreeMerger<Core>::run(problem, task, subtrees,
                             dynamic_shared<typename SmallTreeMerger<Core>::Scratch>());
}

}  // namespace jax_mla::decode
