#include "latent/launch_cores.cuh"

namespace jax_mla::latent {

template void launch_cores<Cores::kNarrow, Kind::kInvariant>(const Problem&, cudaStream_t, const Interlude&);

}  // namespace jax_mla::latent
