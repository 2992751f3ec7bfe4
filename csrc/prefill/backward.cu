#include "prefill/backward.cuh"

namespace jax_mla::prefill {

// These compile in a file of their own, in parallel.
extern template void launch_backward_pass<Pass::kKeys>(const BackwardParams&, cudaStream_t);
extern template void launch_backward_pass<Pass::kQueries>(const BackwardParams&, cudaStream_t);

namespace {

constexpr int kRoundThreads = 256, kRoundTokens = 64;

// Scales and rounds the summed gradient of the queries. A thread takes 16 columns of one row.
template <class Element>
__global__ void __launch_bounds__(kRoundThreads) round_sums(float* const sums, const Matrix dq, const int groups, const float scale) {
  const int heads = dq.nope.heads, tokens = dq.nope.tokens;
  const int head = blockIdx.x % heads, token = blockIdx.x / heads * kRoundTokens + threadIdx.x / 4;
  if (token >= tokens) return;
  for (int group = threadIdx.x % 4; group < groups; group += 4) {
    const float4* source = sum_group(sums, head, groups, group, tokens, token);
    uint32_t low[4], high[4];
#pragma unroll
    for (int lane = 0; lane < 4; ++lane) {
      const float4 four = source[lane];
      low[lane] = pack<Element>(four.x * scale, four.y * scale);
      high[lane] = pack<Element>(four.z * scale, four.w * scale);
    }
    store_chunk(dq, token * heads + head, 16 * group, {low[0], low[1], low[2], low[3]});
    store_chunk(dq, token * heads + head, 16 * group + 8, {high[0], high[1], high[2], high[3]});
  }
}

}  // namespace

void launch_backward(const BackwardParams& params, cudaStream_t stream) {
  if (params.pass == Pass::kKeys) return launch_backward_pass<Pass::kKeys>(params, stream);
  if (params.pass == Pass::kQueries) return launch_backward_pass<Pass::kQueries>(params, stream);

  const Columns& q = params.q.nope;
  const int dim = tiling_for(params.q.width(), params.v.width(), true).dim;
  check_cuda(cudaMemsetAsync(params.dq_sums, 0, sizeof(float) * q.tokens * q.heads * dim, stream), "clearing sums");
  launch_backward_pass<Pass::kAll>(params, stream);
  launch(params.element == ElementType::kBf16 ? round_sums<Bf16> : round_sums<Fp16>,
         {ceil_div(q.tokens, kRoundTokens) * q.heads, kRoundThreads, stream}, ordinary(), params.dq_sums, params.dq,
         dim / 16, params.softmax_scale);
}

}  // namespace jax_mla::prefill
