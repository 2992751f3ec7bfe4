#include "prefill/sm90/backward.cuh"

namespace jax_mla::prefill::sm90 {

// These compile in a file of their own, in parallel.
extern template void launch_backward_pass<Pass::kKeys>(const BackwardParams&, Stream);
extern template void launch_backward_pass<Pass::kQueries>(const BackwardParams&, Stream);

void launch_backward(const BackwardParams& params, Stream stream) {
  if (params.pass == Pass::kKeys) return launch_backward_pass<Pass::kKeys>(params, stream);
  if (params.pass == Pass::kQueries) return launch_backward_pass<Pass::kQueries>(params, stream);
  with_query_sums<true>(params, stream, launch_backward_pass<Pass::kAll>);
}

}  // namespace jax_mla::prefill::sm90
