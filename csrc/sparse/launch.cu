#include <algorithm>

#include "sparse/heuristics.h"
#include "sparse/problem.cuh"

namespace jax_mla::sparse {
namespace {

int64_t bytes_per_token(const Shape& shape) {
  return int64_t{shape.head_blocks()} * shape.tiles_for(shape.topk) * shape.weight_kinds() * kSquareBytes;
}

// Tokens go in equal spans whose weights fit the scratch.
int span_tokens(const Shape& shape) {
  const int most = std::max<int64_t>(kScratchBytes / bytes_per_token(shape), 1);
  return ceil_div(shape.tokens, ceil_div(shape.tokens, most));
}

}  // namespace

int64_t scratch_bytes(const Shape& shape) {
  return is_backward(shape.product) ? span_tokens(shape) * bytes_per_token(shape) : 0;
}

void launch_product(const Params& params, Stream stream) {
  Problem problem(params);
  if (!is_backward(params.product)) return launch_weigh(problem, stream);

  const int64_t sum_bytes = sizeof(float) * params.row_count * params.dim;
  stream.fill_bytes(params.sums, 0, sum_bytes);
  if (sum_bytes <= kL2Budget) problem.cluster_blocks = ceil_div(params.dim, kSliceColumns);
  for (const int span = span_tokens(params); problem.first_token < params.tokens;
       problem.first_token += span) {
    problem.span_tokens = std::min(span, params.tokens - problem.first_token);
    launch_weigh(problem, stream);
    launch_scatter(problem, stream);
  }
}

}  // namespace jax_mla::sparse
