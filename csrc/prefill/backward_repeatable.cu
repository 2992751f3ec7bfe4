#include "prefill/backward.cuh"

namespace jax_mla::prefill {

template void launch_backward_pass<Pass::kKeys>(const BackwardParams&, cudaStream_t);
template void launch_backward_pass<Pass::kQueries>(const BackwardParams&, cudaStream_t);

}  // namespace jax_mla::prefill
