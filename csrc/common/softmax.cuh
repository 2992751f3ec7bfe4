// Online softmax over accumulator fragments, in base 2.
#pragma once

#include <cfloat>

#include "common/fragment.cuh"

namespace jax_mla {

constexpr float kLog2E = 1.4426950408889634f;
constexpr float kLn2 = 0.6931471805599453f;

__device__ inline float fast_exp2(float x) {
  float y;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

__device__ inline float fast_reciprocal(float x) {
  float y;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

// What a row's softmax came to: its weights were 2 ** (logit - reference), and add up to `sum`.
struct RowTotal {
  float reference, sum;

  // -inf for a row without keys.
  __device__ float log2_sum_exp() const { return reference + __log2f(sum); }
  __device__ float normaliser() const { return sum == 0.f ? 0.f : fast_reciprocal(sum); }
};

// The share of a row's attention that is left beside a sink with the natural logit `sink`.
__device__ inline float sink_factor(float sink, float log2_sum_exp) {
  return log2_sum_exp == -INFINITY ? 0.f : fast_reciprocal(1.f + fast_exp2(sink * kLog2E - log2_sum_exp));
}

// The running state of this thread's two rows.
struct OnlineSoftmax {
  // The reference trails the true maximum by up to this much, so that the output is seldom rescaled.
  // Weights then reach 256, which fp16 holds.
  static constexpr float kSlack = 8.f;

  // Finite, so that a fully masked tile gives weights of zero rather than NaN.
  float reference[2] = {-FLT_MAX, -FLT_MAX};
  float sum[2] = {0.f, 0.f};

  // Turns scores into weights in place, and returns the factors for the output accumulated so far.
  // `scale_log2` must be positive.
  template <int kFloats>
  __device__ float2 update(float (&scores)[kFloats], float scale_log2) {
    float largest[2], rescale[2] = {1.f, 1.f};
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      largest[half] = fmaxf(scores[2 * half], scores[2 * half + 1]);
#pragma unroll
      for (int i = 4 + 2 * half; i < kFloats; i += 4)
        largest[half] = fmaxf(largest[half], fmaxf(scores[i], scores[i + 1]));
      largest[half] *= scale_log2;
    }
    // A vote is far cheaper than shuffles, which queue behind the tensor cores' reads of shared memory.
    if (__any_sync(kAllLanes, largest[0] > reference[0] + kSlack || largest[1] > reference[1] + kSlack)) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const float peak = row_max(largest[half]);
        const float moved = peak > reference[half] + kSlack ? peak : reference[half];
        rescale[half] = fast_exp2(reference[half] - moved);
        reference[half] = moved;
        sum[half] *= rescale[half];
      }
    }
#pragma unroll
    for (int i = 0; i < kFloats; ++i) {
      scores[i] = fast_exp2(fmaf(scores[i], scale_log2, -reference[half_of(i)]));
      sum[half_of(i)] += scores[i];
    }
    return {rescale[0], rescale[1]};
  }

  // Makes both rows' results NaN.
  __device__ void invalidate() { sum[0] = sum[1] = NAN; }

  __device__ RowTotal total(int half) const { return {reference[half], row_sum(sum[half])}; }
};

template <int kFloats>
__device__ inline void rescale_rows(float (&output)[kFloats], float2 factors) {
  if (__all_sync(kAllLanes, factors.x == 1.f && factors.y == 1.f)) return;
#pragma unroll
  for (int i = 0; i < kFloats; ++i) output[i] *= half_of(i) ? factors.y : factors.x;
}

}  // namespace jax_mla
