#include "latent/launch_cores.cuh"

namespace jax_mla::latent {

template void launch_cores<Cores::kWide, Kind::kPlain>(const Problem&, cudaStream_t, const Interlude&);

}  // namespace jax_mla::latent
