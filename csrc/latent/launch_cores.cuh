// Chooses the instantiation of the decode kernel that serves a call, and launches it with its merge.
#pragma once

#include "latent/kernel.cuh"
#include "latent/narrow_core.cuh"
#include "latent/wide_core.cuh"

namespace jax_mla::latent {

template <class Core>
void launch_core(const Problem& problem, cudaStream_t stream, const Interlude& before_merge) {
  const Geometry& geometry = problem.geometry;
  const Grid grid = {geometry.workers * geometry.cluster_blocks, Core::kThreads, stream};
  if (kMayBeGuest<Core> && problem.shares)
    return launch<KernelShared<Core>>(decode_kernel<Core>, grid, overlapping_previous(), problem);
  launch<KernelShared<Core>>(decode_kernel<Core>, grid,
                             kMergesInPlace<Core> ? cooperative() : in_clusters_of(geometry.cluster_blocks),
                             problem);
  if (before_merge) before_merge();
  if constexpr (!kMergesInPlace<Core> && Core::kInvariant) {
    launch<typename SmallTreeMerger<Core>::Scratch>(
        tree_merge_kernel<Core>, {grid.blocks * kPartialsPerBlock * kTreeParts, kTreeThreads, stream},
        overlapping_previous(), problem);
  } else if constexpr (!kMergesInPlace<Core>) {
    launch<typename Merger<Core>::Scratch>(merge_kernel<Core>, grid, overlapping_previous(), problem);
  }
}

template <Cores kCores, class Shape>
void launch_shape(const Problem& problem, cudaStream_t stream, const Interlude& before_merge) {
  if constexpr (kCores == Cores::kWide) {
    launch_core<WideCore<Shape>>(problem, stream, before_merge);
  } else if constexpr (kCores == Cores::kAmpere) {
    launch_core<NarrowCore<Shape, 2>>(problem, stream, before_merge);
  } else if (problem.geometry.block_rows == 16) {
    launch_core<NarrowCore<Shape, 1>>(problem, stream, before_merge);
  } else {
    launch_core<NarrowCore<Shape, 2>>(problem, stream, before_merge);
  }
}

template <Cores kCores, Kind kKind>
void launch_cores(const Problem& problem, cudaStream_t stream, const Interlude& before_merge) {
  constexpr bool kHopper = kCores != Cores::kAmpere;
  const auto launch_dims = [&]<int kDim, int kDimV>() {
    if (problem.element == ElementType::kBf16)
      return launch_shape<kCores, RowShape<Bf16, kDim, kDimV, kKind, kHopper>>(problem, stream, before_merge);
    if constexpr (kCores == Cores::kWide && kKind != Kind::kSparse && kKind != Kind::kSparseInvariant) {
      if (problem.element == ElementType::kE4m3)
        return launch_shape<kCores, RowShape<Fp16, kDim, kDimV, kKind, true, true>>(problem, stream,
                                                                                    before_merge);
    }
#ifdef JAX_MLA_ONE_SHAPE
    throw std::invalid_argument("this build has no kernels for float16");
#else
    launch_shape<kCores, RowShape<Fp16, kDim, kDimV, kKind, kHopper>>(problem, stream, before_merge);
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
