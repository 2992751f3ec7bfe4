// The decode kernel: plan, attend with one of the cores, merge. One persistent block per multiprocessor.
#pragma once

#include <cooperative_groups.h>

#include <cute/arch/cluster_sm90.hpp>

#include "common/launch.cuh"
#include "latent/tree_merge.cuh"

namespace jax_mla::latent {

// A barrier across the grid is quicker than a second launch, but it needs a cooperative launch, and Nsight
// Compute cannot profile one that has clusters.
template <class Core>
constexpr bool kMergesInPlace = !Core::kMayPair;

template <class Core>
constexpr bool kMayBeGuest = kMergesInPlace<Core> && Core::kHopper && Core::kMasked && !Core::kInvariant;

template <class Core>
using MergerInPlace = std::conditional_t<
    Core::kInvariant,
    TreeMerger<Core, std::bit_floor(unsigned{Core::kThreads}), sizeof(Core::Shared::stages)>, Merger<Core>>;

template <class Core>
union KernelShared {
  typename Core::Shared core;
  // These two overlay the ring's stages, before and after its use. The first stage, under the planner,
  // starts with queries, so the other block of a cluster cannot write to it early.
  PlanScratch<Core::kThreads> plan;
  typename MergerInPlace<Core>::Scratch merge;
};

template <class Core>
__global__ void __launch_bounds__(Core::kThreads, 1) decode_kernel(const __grid_constant__ Problem problem) {
  // Where the cores share the device, the narrow launch starts beside the wide one, and one merge follows
  // both.
  const bool is_guest = kMayBeGuest<Core> && problem.shares;
  if constexpr (Core::kHopper) {
    if (!kMergesInPlace<Core> || is_guest) cudaTriggerProgrammaticLaunchCompletion();
  }
  // That merge awaits only the guest, which therefore must not end before its host.
  const auto await_host = [&] {
    if constexpr (kMayBeGuest<Core>) {
      if (is_guest && blockIdx.x + 1 == gridDim.x) cudaGridDependencySynchronize();
    }
  };
  const Crew crew = problem.crew<Core>();
  if (Core::kMasked && !crew.has(problem.worker())) return await_host();
  auto& shared = pinned_dynamic_shared<KernelShared<Core>>();
  // Only the first two warps read the cuts after their share, and this is their own staging.
  Cut* const cuts = reinterpret_cast<Cut*>(shared.core.staging);
  static_assert(kPlanCuts * sizeof(Cut) <= kPartialsPerBlock * sizeof(StagingAtom), "the cuts overrun it");
  const bool paired = Core::kMayPair && problem.geometry.cluster_blocks == 2;

  // The last two warps hold no cuts, and so have time for these.
  if (threadIdx.x == Core::kThreads - 1) {
    shared.core.init(problem);
    fence_barrier_init();
  } else if (Core::kHopper && threadIdx.x == Core::kThreads - 1 - kWarpThreads) {
    cute::prefetch_tma_descriptor(&problem.query_maps[0]);
    if (problem.has_cache_maps) {
      for (int part = 0; part < Core::kParts; ++part)
        cute::prefetch_tma_descriptor(&problem.cache_maps[part]);
    }
  }
  __syncwarp();
  if (paired) cute::cluster_arrive_relaxed();
  const bool any_split = adopt_or_make_plan<Core>(problem, crew, cuts, shared.plan);
  const Share share(cuts + problem.worker());
  __syncthreads();
  if (paired) cute::cluster_wait();  // The other block's barriers now exist.

  // These warps would otherwise be waiting for the first tile.
  if (const int warp = warp_index(); warp < kPartialsPerBlock) {
    const Portion portion = find_portion<Core>(problem, cuts, warp);
    Subtrees* subtrees;
    if constexpr (kMergesInPlace<Core>) {
      shared.core.portions[warp] = portion;
      shared.core.any_split = any_split && !is_guest;
      if (is_guest) problem.portions[partial_slot(blockIdx.x, warp)] = portion;
      subtrees = shared.core.subtrees + warp;
    } else {
      problem.portions[partial_slot(blockIdx.x, warp)] = portion;
      subtrees = problem.subtrees + partial_slot(blockIdx.x, warp);
    }
    if (Core::kInvariant && warp_uniform(portion.lines) > 0)
      find_subtrees<Core>(problem, cuts, warp, portion, *subtrees);
  }
  Core::run(problem, shared.core, share);

  if constexpr (kMergesInPlace<Core>) {
    if (!shared.core.any_split) return await_host();
    const cooperative_groups::grid_group grid = cooperative_groups::this_grid();
    auto arrival = grid.barrier_arrive();
    // Blocks that poll without need delay the others' arrivals.
    if (shared.core.portions[0].lines + shared.core.portions[1].lines == 0) return;
    grid.barrier_wait(std::move(arrival));
    if constexpr (Core::kInvariant) {
#pragma unroll 1
      for (int side = 0; side < kPartialsPerBlock; ++side)
        MergerInPlace<Core>::run(problem, shared.core.portions[side], shared.core.subtrees[side],
                                 shared.merge);
    } else {
      Merger<Core>::run(problem, shared.core.portions[0], shared.core.portions[1], shared.merge);
    }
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
  const Portion* portions = problem.portions + partial_slot(blockIdx.x, false);
  Merger<Core>::run(problem, portions[0], portions[1], dynamic_shared<typename Merger<Core>::Scratch>());
}

// Portions of trees differ in size, and their loads and joins take turns. So each is divided among small
// blocks, which even out on a multiprocessor.
constexpr int kTreeParts = 4, kTreeThreads = 128;
template <class Core>
using SmallTreeMerger = TreeMerger<Core, kTreeThreads, 25 * 1024>;

template <class Core>
__global__ void __launch_bounds__(kTreeThreads) tree_merge_kernel(const __grid_constant__ Problem problem) {
  cudaGridDependencySynchronize();
  if (Core::kMasked && problem.units() == 0) return;
  const int portions = gridDim.x / kTreeParts, index = blockIdx.x % portions;
  __shared__ Subtrees subtrees;
  Portion portion = problem.portions[index];
  if (threadIdx.x < sizeof(Subtrees) / 8)
    reinterpret_cast<uint64_t*>(&subtrees)[threadIdx.x] =
        reinterpret_cast<uint64_t*>(problem.subtrees + index)[threadIdx.x];
  __syncthreads();
  const int share = ceil_div(portion.lines, kTreeParts), skipped = blockIdx.x / portions * share;
  portion.first_line += skipped;
  portion.lines = min(share, portion.lines - skipped);
  SmallTreeMerger<Core>::run(problem, portion, subtrees,
                             dynamic_shared<typename SmallTreeMerger<Core>::Scratch>());
}

}  // namespace jax_mla::latent
