#include "latent/kernel.cuh"
#include "latent/wide_core.cuh"

namespace jax_mla::latent {

void launch_wide(const Problem& problem, cudaStream_t stream) {
  with_row_shape(problem, [&]<class Shape>(Shape) { launch_core<WideCore<Shape>>(problem, stream); });
}

}  // namespace jax_mla::latent
