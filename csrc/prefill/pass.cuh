// The kernel of a pass, and its launch.
#pragma once

#include <algorithm>

#include "common/launch.cuh"
#include "common/registers.cuh"
#include "prefill/loader.cuh"

namespace jax_mla::prefill {

template <class Math>
__global__ void __launch_bounds__(kThreads, 1)
    pass_kernel(const __grid_constant__ typename Math::Problem problem) {
  auto& shared = dynamic_shared<typename Math::Shared>();
  if (threadIdx.x == 0) {
    shared.pipe.init();
    fence_barrier_init();
  } else if (threadIdx.x == kWarpThreads) {
    for (const MatrixReader* reader : {problem.loads.own, problem.loads.other, problem.loads.other + 1})
      cute::prefetch_tma_descriptor(reader->maps);
  }
  __syncthreads();
  const int warp = warp_index();
  if (warp < kMathWarps) {
    resize_registers<even_registers(kThreads), 240>();
    Math::run(problem, shared, warp);
  } else {
    resize_registers<even_registers(kThreads), 24>();
    Loader<typename Math::Shape>(problem.loads, shared.pipe).run(warp - kMathWarps);
  }
}

// Describes the inputs of a pass. `d_out` is null in the forward one.
template <class Shape>
LoadParams make_load_params(const Inputs& inputs, const Matrix* d_out, int streamed_bytes_per_token) {
  const int heads = inputs.q.nope.heads, kv_heads = inputs.v.nope.heads, group = heads / kv_heads;
  const int tokens = kL2Budget / streamed_bytes_per_token;
  LoadParams loads = {
      .schedule = inputs.schedule,
      .own_heads = Shape::kOwnsQueries ? heads : kv_heads,
      .group = group,
      .section_tokens = Shape::kOwnsQueries ? tokens * std::min(group, 1024) : tokens / group};
  const int own_tokens = (Shape::kOwnsQueries ? inputs.q : inputs.k).nope.tokens;
  const int64_t most_padding = int64_t{inputs.schedule.sequence_count} * (Shape::kOwnRows - 1);
  loads.most_items = (own_tokens + most_padding) / Shape::kOwnRows * loads.own_heads;
  loads.schedule.claimed_items = &inputs.scratch->claimed_items;
  constexpr bool kOwn = Shape::kOwnsQueries;
  MatrixReader* const of_queries = kOwn ? loads.own : loads.other;
  MatrixReader* const of_keys = kOwn ? loads.other : loads.own;
  constexpr int kQueryRows = kOwn ? Shape::kOwnRows : Shape::kOtherRows;
  constexpr int kKeyRows = kOwn ? Shape::kOtherRows : Shape::kOwnRows;
  of_queries[0] = {inputs.q, kQueryRows};
  if (d_out != nullptr) of_queries[1] = {*d_out, kQueryRows};
  of_keys[0] = {inputs.k, kKeyRows};
  of_keys[1] = {inputs.v, kKeyRows};
  return loads;
}

template <class Math>
void launch_pass(typename Math::Problem problem, Stream stream) {
  const int blocks = multiprocessor_count();
  LoadParams& loads = problem.loads;
  if (loads.most_items <= blocks) {
    loads.schedule.claimed_items = nullptr;  // Saves a launch, which a call this small would notice.
  } else {
    stream.fill_bytes(loads.schedule.claimed_items, 0, sizeof(int));
  }
  launch<typename Math::Shared>(pass_kernel<Math>, {blocks, kThreads, stream}, ordinary(), problem);
}

template <class Element_, int kDim_, int kDimV_, bool kIsBackward_, bool kOwnsQueries_>
struct PassShape {
  using Element = Element_;
  static constexpr int kDim = kDim_, kDimV = kDimV_;
  static constexpr bool kIsBackward = kIsBackward_, kOwnsQueries = kOwnsQueries_;
  static constexpr int kOwnRows = tiling_for(kDim, kDimV, kIsBackward).own_rows;
  static constexpr int kOtherRows = tiling_for(kDim, kDimV, kIsBackward).other_rows;
};

// Calls body(PassShape) with the instantiation that serves the inputs.
template <bool kIsBackward, bool kOwnsQueries, class Body>
void with_pass_shape(const Inputs& inputs, Body body) {
  const Tiling tiling = tiling_for(inputs.q.width(), inputs.v.width(), kIsBackward);
  const int dim = tiling.dim;
#ifdef JAX_MLA_ONE_SHAPE
  if (inputs.element != ElementType::kBf16 || dim != 192)
    throw std::invalid_argument("this build has one shape");
  body(PassShape<Bf16, 192, 128, kIsBackward, kOwnsQueries>{});
#else
  const auto with_dims = [&]<class Element>(Element) {
    if constexpr (!kIsBackward) {
      if (tiling.dim_v == 64) return body(PassShape<Element, 128, 64, kIsBackward, kOwnsQueries>{});
    }
    if (dim == 128) return body(PassShape<Element, 128, 128, kIsBackward, kOwnsQueries>{});
    if (dim == 192) return body(PassShape<Element, 192, 128, kIsBackward, kOwnsQueries>{});
    body(PassShape<Element, 256, 256, kIsBackward, kOwnsQueries>{});
  };
  inputs.element == ElementType::kBf16 ? with_dims(Bf16{}) : with_dims(Fp16{});
#endif
}

}  // namespace jax_mla::prefill
