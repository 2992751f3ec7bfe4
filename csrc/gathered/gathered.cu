#include <algorithm>

#include "gathered/problem.cuh"

namespace jax_mla::gathered {
namespace {

constexpr int64_t kScratchBytes = 1 << 30, kL2Budget = 28 << 20;

int64_t bytes_per_token(const Shape& shape) {
  return int64_t{shape.head_blocks()} * shape.tiles_for(shape.topk) * shape.weight_kinds() * kSquareBytes;
}

// Tokens go in equal chunks whose weights fit the scratch.
int chunk_tokens(const Shape& shape) {
  const int most = std::max<int64_t>(kScratchBytes / bytes_per_token(shape), 1);
  return ceil_div(shape.tokens, ceil_div(shape.tokens, most));
}

}  // namespace

int64_t scratch_bytes(const Shape& shape) {
  return is_backward(shape.product) ? chunk_tokens(shape) * bytes_per_token(shape) : 0;
}

void launch_product(const Params& params, cudaStream_t stream) {
  Problem problem(params);
  if (!is_backward(params.product)) return launch_weigh(problem, stream);

  const int64_t sum_bytes = sizeof(float) * params.row_count * params.dim;
  check_cuda(cudaMemsetAsync(params.sums, 0, sum_bytes, stream), "clearing sums");
  // A cluster reads a token's weights once for all slices. But if the sums do not fit the L2, one slice of
  // them may, and then all tokens go through each slice in turn.
  if (sum_bytes <= kL2Budget) problem.cluster_blocks = ceil_div(params.dim, kSliceColumns);
  for (const int chunk = chunk_tokens(params); problem.first_token < params.tokens;
       problem.first_token += chunk) {
    problem.chunk_tokens = std::min(chunk, params.tokens - problem.first_token);
    launch_weigh(problem, stream);
    launch_scatter(problem, stream);
  }
}

}  // namespace jax_mla::gathered
