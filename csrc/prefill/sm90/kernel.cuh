// The kernel of a pass on Hopper: two warpgroups multiply, and a third loads.
#pragma once

#include "common/registers.cuh"
#include "prefill/sm90/loader.cuh"

namespace jax_mla::prefill::sm90 {

template <class Math>
__global__ void __launch_bounds__(kThreads, 1)
    pass_kernel(const __grid_constant__ typename Math::Problem problem) {
  if (has_nothing_to_isolate(problem.loads)) return;
  auto& shared = dynamic_shared<typename Math::Shared>();
  if (threadIdx.x == 0) {
    shared.pipe.init();
    if constexpr (requires { shared.init(); }) shared.init();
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
    Loader<typename Math::Shape> loader(problem.loads, shared.pipe);
    if (warp == kMathWarps) return loader.load_own_tiles();
    if (warp == kMathWarps + 1) return loader.stream_other_tiles();
    const int spare = warp - kMathWarps - 2;
    fill_gaps<true>(problem.loads.schedule, problem.loads.fills, 2 * blockIdx.x + spare, 2 * gridDim.x);
    if constexpr (requires { &Math::run_spare; }) Math::run_spare(problem, shared, spare);
  }
}

template <class Math, class Params>
void launch_math(const Params& params, Stream stream, size_t counters = 0) {
  using Shape = typename Math::Shape;
  const Grid grid = {multiprocessor_count(), kThreads, stream};
  launch_pass<Shape>(typename Math::Problem{Shape{}, params}, params, grid, counters,
                     [&](const auto& problem) {
                       launch<typename Math::Shared>(pass_kernel<Math>, grid, ordinary(), problem);
                     });
}

}  // namespace jax_mla::prefill::sm90
