#include "latent/kernel.cuh"
#include "latent/narrow_core.cuh"

namespace jax_mla::latent {

void launch_narrow(const Problem& problem, cudaStream_t stream) {
  with_row_shape(problem, [&]<class Shape>(Shape) {
    if (problem.geometry.block_rows == 16) return launch_core<NarrowCore<Shape, 1>>(problem, stream);
    launch_core<NarrowCore<Shape, 2>>(problem, stream);
  });
}

}  // namespace jax_mla::latent
