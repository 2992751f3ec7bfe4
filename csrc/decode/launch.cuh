// Chooses the instantiation of the decode kernel that serves a call, and launches it with its merge.
#pragma once

#include "decode/core/narrow.cuh"
#include "decode/core/wide.cuh"
#include "decode/kernel.cuh"

namespace jax_mla::decode {

template <DecodeCore Core>
void launch_core(const Problem& problem, Stream stream, const SecondaryLaunch& launch_secondary) {
  const Geometry& geometry = problem.schedule.geometry;
  const Grid grid = {geometry.workers * geometry.cluster_blocks, Core::kThreads, stream};
  if (kMayBeSecondary<Core> && problem.schedule.runs_both_cores)
    return launch<KernelShared<Core>>(decode_kernel<Core>, grid, with_pdl(), problem);
  launch<KernelShared<Core>>(decode_kernel<Core>, grid,
                             Core::kMergesInKernel ? cooperative() : in_clusters_of(geometry.cluster_blocks),
                             problem);
  if (launch_secondary) launch_secondary();
  if constexpr (!Core::kMergesInKernel && Core::kInvariant) {
    launch<typename SmallTreeMerger<Core>::Scratch>(
        tree_merge_kernel<Core>, {grid.blocks * kPartialsPerBlock * kTreeParts, kTreeThreads, stream},
        with_pdl(), problem);
  } else if constexpr (!Core::kMergesInKernel) {
    launch<typename Merger<Core>::Scratch>(merge_kernel<Core>, grid, with_pdl(), problem);
  }
}

template <CoreKind kCore, class Shape>
void launch_shape(const Problem& problem, Stream stream, const SecondaryLaunch& launch_secondary) {
  if constexpr (kCore == CoreKind::kWide) {
    launch_core<WideCore<Shape>>(problem, stream, launch_secondary);
  } else if constexpr (kCore == CoreKind::kSm80) {
    launch_core<NarrowCore<Shape, 2>>(problem, stream, launch_secondary);
  } else if (problem.schedule.geometry.block_rows == 16) {
    launch_core<NarrowCore<Shape, 1>>(problem, stream, launch_secondary);
  } else {
    launch_core<NarrowCore<Shape, 2>>(problem, stream, launch_secondary);
  }
}

template <CoreKind kCore, Kind kKind>
void launch_cores(const Problem& problem, ElementType element, Stream stream,
                  const SecondaryLaunch& launch_secondary) {
  constexpr bool kHopper = kCore != CoreKind::kSm80;
  const auto launch_dims = [&]<int kDim, int kDimV>() {
    if (element == ElementType::kBf16)
      return launch_shape<kCore, RowShape<Bf16, kDim, kDimV, kKind, kHopper>>(problem, stream,
                                                                              launch_secondary);
    if constexpr (kCore == CoreKind::kWide && kKind != Kind::kSparse && kKind != Kind::kSparseInvariant) {
      if (element == ElementType::kE4m3)
        return launch_shape<kCore, RowShape<Fp16, kDim, kDimV, kKind, true, true>>(problem, stream,
                                                                                   launch_secondary);
    }
#ifdef JAX_MLA_ONE_SHAPE
    throw std::invalid_argument("this build has no kernels for float16");
#else
    launch_shape<kCore, RowShape<Fp16, kDim, kDimV, kKind, kHopper>>(problem, stream, launch_secondary);
#endif
  };
  if (problem.queries.dim == 576) return launch_dims.template operator()<576, 512>();
#ifndef JAX_MLA_ONE_SHAPE
  if (problem.queries.dim == 512) return launch_dims.template operator()<512, 512>();
  if (problem.queries.dim <= 320) return launch_dims.template operator()<320, 256>();
#endif
  throw std::invalid_argument("this build has no decode kernel with a dim of " +
                              std::to_string(problem.queries.dim));
}

}  // namespace jax_mla::decode
