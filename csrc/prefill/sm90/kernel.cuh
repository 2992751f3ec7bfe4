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

template <class Math, class Params>
void launch_math(const Params& params, Stream stream) {
  launch_pass<Math>(pass_kernel<Math>, {typename Math::Shape{}, params}, params,
                    {multiprocessor_count(), kThreads, stream});
}

}  // namespace jax_mla::prefill::sm90
