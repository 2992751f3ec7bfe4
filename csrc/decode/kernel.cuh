// The decode kernel: plan, attend with one of the cores, merge. One persistent block per multiprocessor.
#pragma once

#include <cooperative_groups.h>

#include <cute/arch/cluster_sm90.hpp>

#include "common/launch.cuh"
#include "decode/core/concept.cuh"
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

// The first two warps each find one of the block's merge tasks. They would otherwise be waiting for the first
// tile.
template <class Core>
__device__ inline void record_merge_tasks(const Problem& problem, typename Core::Shared& shared,
                                          const Cut* cuts, bool any_split, bool is_secondary) {
  const int warp = warp_index();
  if (warp >= kPartialsPerBlock) return;
  const MergeTask task = find_merge_task<Core>(problem, cuts, warp);
  Subtrees* subtrees;
  if constexpr (Core::kMergesInKernel) {
    shared.merge.tasks[warp] = task;
    shared.merge.any_split = any_split && !is_secondary;
    if (is_secondary) problem.partials.tasks[partial_buffer(blockIdx.x, warp)] = task;
    subtrees = shared.merge.subtrees + warp;
  } else {
    problem.partials.tasks[partial_buffer(blockIdx.x, warp)] = task;
    subtrees = problem.partials.subtrees + partial_buffer(blockIdx.x, warp);
  }
  if (Core::kInvariant && warp_uniform(task.lines) > 0)
    find_subtrees<Core>(problem, cuts, warp, task, *subtrees);
}

template <class Core>
__device__ inline void merge_in_kernel(const Problem& problem, KernelShared<Core>& shared) {
  const PendingMerge& pending = shared.core.merge;
  const cooperative_groups::grid_group grid = cooperative_groups::this_grid();
  auto arrival = grid.barrier_arrive();
  // Blocks that poll without need delay the others' arrivals.
  if (pending.tasks[0].lines + pending.tasks[1].lines == 0) return;
  grid.barrier_wait(std::move(arrival));
  if constexpr (Core::kInvariant) {
#pragma unroll 1
    for (int side = 0; side < kPartialsPerBlock; ++side)
      MergerInKernel<Core>::run(problem, pending.tasks[side], pending.subtrees[side], shared.merge);
  } else {
    Merger<Core>::run(problem, pending.tasks[0], pending.tasks[1], shared.merge);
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
  // Only the first two warps read the cuts after their share, and this is their own staging.
  Cut* const cuts = reinterpret_cast<Cut*>(shared.core.staging);
  static_assert(kPlanCuts * sizeof(Cut) <= kPartialsPerBlock * sizeof(StagingAtom), "the cuts overrun it");
  const bool paired = problem.schedule.is_paired<Core>();

  prepare_block<Core>(problem, shared.core);
  if (paired) cute::cluster_arrive_relaxed();
  const bool any_split = adopt_or_make_plan<Core>(problem, active, cuts, shared.plan);
  const Share share(cuts + problem.schedule.worker());
  __syncthreads();
  if (paired) cute::cluster_wait();  // The other block's barriers now exist.

  record_merge_tasks<Core>(problem, shared.core, cuts, any_split, is_secondary);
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
  const MergeTask* tasks = problem.partials.tasks + partial_buffer(blockIdx.x, false);
  Merger<Core>::run(problem, tasks[0], tasks[1], dynamic_shared<typename Merger<Core>::Scratch>());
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
