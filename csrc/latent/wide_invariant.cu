#include "latent/kernel.cuh"

namespace jax_mla::latent {

template void launch_cores<Cores::kWide, Kind::kInvariant>(const Problem&, cudaStream_t);

}  // namespace jax_mla::latent
