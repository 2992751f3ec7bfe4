// The decode kernel: plan, attend with one of the cores, merge. One persistent block per multiprocessor.
#pragma once

#include <cooperative_groups.h>

#include <cute/arch/cluster_sm90.hpp>

#include "common/launch.cuh"
#include "latent/narrow_core.cuh"
#include "latent/tree_merge.cuh"
#include "latent/wide_core.cuh"

namespace jax_mla::latent {

// A barrier across the grid is quicker than a second launch, but it needs a cooperative launch, and Nsight
// Compute cannot profile one that has clusters.
template <class Core>
constexpr bool kMergesInPlace = !Core::kMayPair;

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
  if (Core::kMasked && problem.units() == 0) return;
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
  const bool any_split = adopt_or_make_plan<Core>(problem, cuts, shared.plan);
  const Share share(cuts + problem.worker());
  __syncthreads();
  if (paired) cute::cluster_wait();  // The other block's barriers now exist.

  // These warps would otherwise be waiting for the first tile.
  if (const int warp = warp_index(); warp < kPartialsPerBlock) {
    const Portion portion = find_portion<Core>(problem, cuts, warp);
    Subtrees* subtrees;
    if constexpr (kMergesInPlace<Core>) {
      shared.core.portions[warp] = portion;
      shared.core.any_split = any_split;
      subtrees = shared.core.subtrees + warp;
    } else {
      problem.portions[partial_slot(blockIdx.x, warp)] = portion;
      subtrees = problem.subtrees + partial_slot(blockIdx.x, warp);
    }
    if (Core::kInvariant && warp_uniform(portion.lines) > 0)
      find_subtrees<Core>(problem, cuts, warp, portion, *subtrees);
  }
  if constexpr (!kMergesInPlace<Core>) cudaTriggerProgrammaticLaunchCompletion();
  Core::run(problem, shared.core, share);

  if constexpr (kMergesInPlace<Core>) {
    if (!shared.core.any_split) return;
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
  if (Core::kMasked && problem.units() == 0) return;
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

template <class Core>
void launch_core(const Problem& problem, cudaStream_t stream) {
  const Geometry& geometry = problem.geometry;
  const Grid grid = {geometry.workers * geometry.cluster_blocks, Core::kThreads, stream};
  launch<KernelShared<Core>>(decode_kernel<Core>, grid,
                             kMergesInPlace<Core> ? cooperative() : in_clusters_of(geometry.cluster_blocks),
                             problem);
  if constexpr (!kMergesInPlace<Core> && Core::kInvariant) {
    launch<typename SmallTreeMerger<Core>::Scratch>(
        tree_merge_kernel<Core>, {grid.blocks * kPartialsPerBlock * kTreeParts, kTreeThreads, stream},
        overlapping_previous(), problem);
  } else if constexpr (!kMergesInPlace<Core>) {
    launch<typename Merger<Core>::Scratch>(merge_kernel<Core>, grid, overlapping_previous(), problem);
  }
}

template <Cores kCores, class Shape>
void launch_shape(const Problem& problem, cudaStream_t stream) {
  if constexpr (kCores == Cores::kWide) {
    launch_core<WideCore<Shape>>(problem, stream);
  } else if constexpr (kCores == Cores::kAmpere) {
    launch_core<NarrowCore<Shape, 2>>(problem, stream);
  } else if (problem.geometry.block_rows == 16) {
    launch_core<NarrowCore<Shape, 1>>(problem, stream);
  } else {
    launch_core<NarrowCore<Shape, 2>>(problem, stream);
  }
}

template <Cores kCores, Kind kKind>
void launch_cores(const Problem& problem, cudaStream_t stream) {
  constexpr bool kHopper = kCores != Cores::kAmpere;
  const auto launch_dims = [&]<int kDim, int kDimV>() {
    if (problem.element == ElementType::kBf16)
      return launch_shape<kCores, RowShape<Bf16, kDim, kDimV, kKind, kHopper>>(problem, stream);
    if constexpr (kCores == Cores::kWide && kKind != Kind::kSparse && kKind != Kind::kSparseInvariant) {
      if (problem.element == ElementType::kE4m3)
        return launch_shape<kCores, RowShape<Fp16, kDim, kDimV, kKind, true, true>>(problem, stream);
    }
#ifdef JAX_MLA_ONE_SHAPE
    throw std::invalid_argument("this build has no kernels for float16");
#else
    launch_shape<kCores, RowShape<Fp16, kDim, kDimV, kKind, kHopper>>(problem, stream);
#endif
  };
  if (problem.dim == 576) return launch_dims.template operator()<576, 512>();
#ifndef JAX_MLA_ONE_SHAPE
  if (problem.dim == 512) return launch_dims.template operator()<512, 512>();
  if (problem.dim <= 320) return launch_dims.template operator()<320, 256>();
#endif
  throw std::invalid_argument("this build has no decode kernel with a dim of " + std::to_string(problem.dim));
}

}  // namespace jax_mla::latent
