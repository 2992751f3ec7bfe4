// Each query's KL divergence over an interval of keys, and its gradient. XLA would read whole rows, of which
// a causal mask leaves half, and packed documents far less.
#include <cfloat>
#include <cub/block/block_reduce.cuh>

#include "common/launch.cuh"
#include "loss/params.h"

namespace jax_mla::loss {
namespace {

constexpr int kThreads = 512;

struct Totals {
  float largest_score, weight;  // The weights are exp(score - largest_score).
  float probability;

  __device__ Totals operator+(const Totals& other) const {
    const float largest = fmaxf(largest_score, other.largest_score);
    return {largest,
            weight * __expf(largest_score - largest) + other.weight * __expf(other.largest_score - largest),
            probability + other.probability};
  }
};

template <class Value>
__device__ Value block_sum(Value own) {
  using Reduce = cub::BlockReduce<Value, kThreads>;
  __shared__ typename Reduce::TempStorage scratch;
  __shared__ Value sum;
  own = Reduce(scratch).Reduce(own, [](const Value& a, const Value& b) { return a + b; });
  if (threadIdx.x == 0) sum = own;
  __syncthreads();
  return sum;
}

__global__ void __launch_bounds__(kThreads) divergence_kernel(const DivergenceParams params) {
  const int64_t token = blockIdx.x;
  const int start = params.starts[token], count = params.ends[token] - start;
  const float* __restrict__ probabilities = params.probabilities + token * params.probability_width + start;
  const float* scores = params.scores + token * params.width;

  Totals totals = {-FLT_MAX, 0.f, 0.f};
#pragma unroll 4
  for (int i = threadIdx.x; i < count; i += kThreads)
    totals = totals + Totals{scores[i], 1.f, probabilities[i]};
  totals = block_sum(totals);

  const float log_weight = logf(totals.weight);
  const float normaliser = totals.probability == 0.f ? 0.f : 1.f / totals.probability;
  float loss = 0.f;
#pragma unroll 4
  for (int i = threadIdx.x; i < count; i += kThreads) {
    const float target = probabilities[i] * normaliser;
    const float log_predicted = scores[i] - totals.largest_score - log_weight;
    loss += target * (__logf(fmaxf(target, FLT_MIN)) - log_predicted);
    if (params.d_scores != nullptr)
      params.d_scores[token * params.width + i] =
          totals.probability == 0.f ? 0.f : __expf(log_predicted) - target;
  }
  loss = block_sum(loss);
  if (threadIdx.x == 0) params.losses[token] = loss;
}

}  // namespace

void launch_divergence(const DivergenceParams& params, Stream stream) {
  launch(divergence_kernel, {params.batch * params.q_len, kThreads, stream}, ordinary(), params);
}

}  // namespace jax_mla::loss
