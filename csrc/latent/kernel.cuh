// The decode kernel: plan, attend with one of the cores, merge. One persistent block per multiprocessor.
#pragma once

#include <cooperative_groups.h>

#include <cute/arch/cluster_sm90.hpp>

#include "common/launch.cuh"
#include "latent/merge.cuh"
#include "latent/pipeline.cuh"

namespace jax_mla::latent {

// A barrier across the grid is quicker than a second launch, but it needs a cooperative launch, and Nsight
// Compute cannot profile one that has clusters.
template <class Core>
constexpr bool kMergesInPlace = !Core::kMayPair;

template <class Core>
struct KernelShared {
  union {
    typename Core::Shared core;
    // These two overlay the ring's stages, before and after its use. The first stage, under the planner,
    // starts with queries, so the other block of a cluster cannot write to it early.
    PlanScratch<Core::kThreads> plan;
    typename Merger<Core>::Scratch merge;
  };
  Cut cuts[kPlanCuts];
  Portion portions[kPartialsPerBlock];
  bool any_split;  // Kept here, since the cores have no register to spare.
};

template <class Core>
__global__ void __launch_bounds__(Core::kThreads, 1) decode_kernel(const __grid_constant__ Problem problem) {
  auto& shared = dynamic_shared<KernelShared<Core>>();
  const bool paired = Core::kMayPair && problem.geometry.cluster_blocks == 2;

  // The last two warps hold no cuts, and so have time for these.
  if (threadIdx.x == Core::kThreads - 1) {
    shared.core.init(problem);
    fence_barrier_init();
  } else if (threadIdx.x == Core::kThreads - 1 - kWarpThreads) {
    cute::prefetch_tma_descriptor(&problem.query_maps[0]);
    if (problem.has_cache_maps) {
      for (int part = 0; part < Core::kParts; ++part)
        cute::prefetch_tma_descriptor(&problem.cache_maps[part]);
    }
  }
  __syncwarp();
  if (paired) cute::cluster_arrive_relaxed();
  const bool any_split = adopt_or_make_plan<Core::kThreads, Core::kTileKeys>(problem, problem.geometry,
                                                                             shared.cuts, shared.plan);
  if (threadIdx.x == 0) shared.any_split = any_split;
  if (paired) cute::cluster_wait();  // The other block's barriers now exist.

  // These warps would otherwise be waiting for the first tile.
  if (const int warp = warp_index(); warp < kPartialsPerBlock) {
    const Portion portion = find_portion<Core>(problem, shared.cuts, warp);
    (kMergesInPlace<Core> ? shared.portions[warp] : problem.portions[partial_slot(blockIdx.x, warp)]) =
        portion;
  }
  if constexpr (!kMergesInPlace<Core>) cudaTriggerProgrammaticLaunchCompletion();
  Core::run(problem, shared.core, Share(shared.cuts + problem.worker()));

  if (kMergesInPlace<Core> && shared.any_split) {
    const cooperative_groups::grid_group grid = cooperative_groups::this_grid();
    auto arrival = grid.barrier_arrive();
    // Blocks that poll without need delay the others' arrivals.
    if (shared.portions[0].lines + shared.portions[1].lines == 0) return;
    grid.barrier_wait(std::move(arrival));
    Merger<Core>::run(problem, shared.portions, shared.merge);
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
  Merger<Core>::run(problem, problem.portions + partial_slot(blockIdx.x, false),
                    dynamic_shared<typename Merger<Core>::Scratch>());
}

template <class Core>
void launch_core(const Problem& problem, cudaStream_t stream) {
  const int cluster_blocks = problem.geometry.cluster_blocks;
  const Grid grid = {problem.geometry.workers * cluster_blocks, Core::kThreads, stream};
  if constexpr (kMergesInPlace<Core>) {
    launch<KernelShared<Core>>(decode_kernel<Core>, grid, cooperative(), problem);
  } else {
    launch<KernelShared<Core>>(decode_kernel<Core>, grid, in_clusters_of(cluster_blocks), problem);
    launch<typename Merger<Core>::Scratch>(merge_kernel<Core>, grid, overlapping_previous(), problem);
  }
}

// Calls body(RowShape) with the instantiation that serves the problem.
template <class Body>
void with_row_shape(const Problem& problem, Body body) {
#ifdef JAX_MLA_ONE_SHAPE
  if (problem.element == ElementType::kBf16 && problem.dim == 576) return body(RowShape<Bf16, 9, 8>{});
#else
  const auto with_dims = [&]<class Element>() {
    const int key_slabs = ceil_div(problem.dim, kSlabColumns), value_slabs = problem.dim_v / kSlabColumns;
    if (key_slabs == 9 && value_slabs == 8) return body(RowShape<Element, 9, 8>{}), true;
    if (key_slabs == 8 && value_slabs == 8) return body(RowShape<Element, 8, 8>{}), true;
    if (key_slabs == 5 && value_slabs == 4) return body(RowShape<Element, 5, 4>{}), true;
    return false;
  };
  if (problem.element == ElementType::kBf16 ? with_dims.template operator()<Bf16>()
                                            : with_dims.template operator()<Fp16>()) {
    return;
  }
#endif
  throw std::invalid_argument("this build has no decode kernel for this dtype with dims " +
                              std::to_string(problem.dim) + "/" + std::to_string(problem.dim_v));
}

}  // namespace jax_mla::latent
