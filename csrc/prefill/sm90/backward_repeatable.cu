#include "prefill/sm90/backward.cuh"

namespace jax_mla::prefill::sm90 {

template void launch_backward_pass<Pass::kKeys>(const BackwardParams&, Stream);
template void launch_backward_pass<Pass::kQueries>(const BackwardParams&, Stream);

}  // namespace jax_mla::prefill::sm90
