#include "latent/kernel.cuh"

namespace jax_mla::latent {

template void launch_cores<Cores::kNarrow, Kind::kSparseInvariant>(const Problem&, cudaStream_t);

}  // namespace jax_mla::latent
