// Each query's KL divergence, and its gradient. XLA would read whole rows, of which a causal mask leaves half
// and packed documents far less, and would gather chosen keys in a pass of its own.
#include <cfloat>
#include <cub/block/block_reduce.cuh>

#include "common/launch.cuh"
#include "loss/params.h"

namespace jax_mla::loss {
namespace {

constexpr int kThreads = 256;
// Loading several values before using any hides their latency.
constexpr int kAhead = 8;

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

// With indices, `d_scores` holds the gathered probabilities between the two passes.
template <bool kHasIndices>
__global__ void __launch_bounds__(kThreads) divergence_kernel(const DivergenceParams params) {
  const int64_t token = blockIdx.x, first = token * params.width;
  const int start = kHasIndices ? 0 : params.starts[token];
  const int count = kHasIndices ? params.width : params.ends[token] - start;
  const float* const probabilities = params.probabilities + token * params.probability_width + start;
  const auto key_at = [&](int i) {
    return i >= count ? -1 : kHasIndices ? __ldg(params.indices + first + i) : i;
  };

  Totals totals = {-FLT_MAX, 0.f, 0.f};
  for (int base = threadIdx.x; base < count; base += kAhead * kThreads) {
    int keys[kAhead];
    Totals terms[kAhead];
#pragma unroll
    for (int i = 0; i < kAhead; ++i) keys[i] = key_at(base + i * kThreads);
#pragma unroll
    for (int i = 0; i < kAhead; ++i) {
      terms[i] = keys[i] < 0 ? Totals{-FLT_MAX, 0.f, 0.f}
                             : Totals{params.scores[first + base + i * kThreads], 1.f,
                                      __ldg(probabilities + keys[i])};
    }
#pragma unroll
    for (int i = 0; i < kAhead; ++i) {
      totals = totals + terms[i];
      if (kHasIndices && base + i * kThreads < count)
        params.d_scores[first + base + i * kThreads] = terms[i].probability;
    }
  }
  totals = block_sum(totals);

  const float log_weight = logf(totals.weight);
  const float normaliser = totals.probability == 0.f ? 0.f : 1.f / totals.probability;
  float loss = 0.f;
  for (int base = threadIdx.x; base < count; base += kAhead * kThreads) {
    bool counts[kAhead];
    float targets[kAhead], scores[kAhead];
#pragma unroll
    for (int i = 0; i < kAhead; ++i) {
      const int place = base + i * kThreads;
      counts[i] = key_at(place) >= 0;
      if (place >= count) continue;
      targets[i] = kHasIndices ? params.d_scores[first + place] : __ldg(probabilities + place);
      scores[i] = params.scores[first + place];
    }
#pragma unroll
    for (int i = 0; i < kAhead; ++i) {
      if (!counts[i]) continue;
      const float target = targets[i] * normaliser,
                  log_predicted = scores[i] - totals.largest_score - log_weight;
      loss += target * (__logf(fmaxf(target, FLT_MIN)) - log_predicted);
      if (params.d_scores != nullptr)
        params.d_scores[first + base + i * kThreads] =
            totals.probability == 0.f ? 0.f : __expf(log_predicted) - target;
    }
  }
  loss = block_sum(loss);
  if (threadIdx.x == 0) params.losses[token] = loss;
}

}  // namespace

void launch_divergence(const DivergenceParams& params, Stream stream) {
  launch(params.indices == nullptr ? divergence_kernel<false> : divergence_kernel<true>,
         {params.batch * params.q_len, kThreads, stream}, ordinary(), params);
}

}  // namespace jax_mla::loss
