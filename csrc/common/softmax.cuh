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
  return log2_sum_exp == -INFINITY ? 0.f
                                   : fast_reciprocal(1.f + fast_exp2(fmaf(sink, kLog2E, -log2_sum_exp)));
}

// The largest of this thread's scores in one of its rows.
template <int kFloats>
__device__ inline float largest_of(const float (&scores)[kFloats], int half) {
  float even = scores[2 * half], odd = scores[2 * half + 1];
#pragma unroll
  for (int i = 4 + 2 * half; i < kFloats; i += 4) {
    even = fmaxf(even, scores[i]);
    odd = fmaxf(odd, scores[i + 1]);
  }
  return fmaxf(even, odd);
}

// The running state of this thread's two rows.
//
// The reference need not be a row's maximum, only close enough that no weight overflows. So a tile is first
// weighed against the old reference, and the maximum is sought only if the weights come out large.
struct OnlineSoftmax {
  // The reference moves only if the maximum is this far above it. A weight that outweighs all the others must
  // move it: it is then exactly 1, and its rounding does not scale the whole row.
  static constexpr float kSlack = 2.f;

  // Finite, so that a fully masked tile gives weights of zero rather than NaN.
  float reference[2] = {-FLT_MAX, -FLT_MAX};
  float sum[2] = {0.f, 0.f};

  // Turns scores into weights, and returns the factors for the output accumulated so far. `scale_log2` must
  // be positive. `first` only saves the attempt that is bound to fail.
  template <class Element, int kSteps>
  __device__ float2 update(const float (&scores)[8 * kSteps], Fragment (&weights)[kSteps], float scale_log2,
                           bool first) {
    // A thread has 4 * kSteps weights in each row, so a larger sum means that one is above the slack.
    constexpr float kLargeSum = 4 * kSteps * (1 << static_cast<int>(kSlack));
    float2 added = {INFINITY, INFINITY}, rescale = {1.f, 1.f};
    if (!first) [[likely]]
      added = weigh<Element>(scores, weights, scale_log2);
    if (first || __any_sync(kAllLanes, fmaxf(added.x, added.y) > kLargeSum)) [[unlikely]] {
      rescale = {move_reference(scores, 0, scale_log2, added.x > kLargeSum),
                 move_reference(scores, 1, scale_log2, added.y > kLargeSum)};
      added = weigh<Element>(scores, weights, scale_log2);
    }
    sum[0] = sum[0] * rescale.x + added.x;
    sum[1] = sum[1] * rescale.y + added.y;
    return rescale;
  }

  // Makes both rows' results NaN.
  __device__ void invalidate() { sum[0] = sum[1] = NAN; }

  __device__ RowTotal total(int half) const { return {reference[half], row_sum(sum[half])}; }

 private:
  template <class Element, int kSteps>
  __device__ float2 weigh(const float (&scores)[8 * kSteps], Fragment (&weights)[kSteps],
                          float scale_log2) const {
    float sums[2];
#pragma unroll
    for (int pair = 0; pair < 4 * kSteps; ++pair) {
      const float low = fast_exp2(fmaf(scores[2 * pair], scale_log2, -reference[pair % 2]));
      const float high = fast_exp2(fmaf(scores[2 * pair + 1], scale_log2, -reference[pair % 2]));
      sums[pair % 2] = pair < 2 ? low + high : sums[pair % 2] + (low + high);
      weights[pair / 4].word[pair % 4] = pack<Element>(low, high);
    }
    return {sums[0], sums[1]};
  }

  // Only a row that asked moves, so that its bits do not depend on the warp's other rows.
  template <int kFloats>
  __device__ float move_reference(const float (&scores)[kFloats], int half, float scale_log2, bool asks) {
    const bool moves = __ballot_sync(kAllLanes, asks) >> 4 * lane_row() & 0xf;
    const float largest = row_max(largest_of(scores, half)) * scale_log2;
    const float before = reference[half];
    reference[half] = moves ? fmaxf(largest, before) : before;
    return fast_exp2(before - reference[half]);
  }
};

template <int kFloats>
__device__ inline void rescale_rows(float (&output)[kFloats], float2 factors) {
  if (__all_sync(kAllLanes, factors.x == 1.f && factors.y == 1.f)) [[likely]]
    return;
#pragma unroll
  for (int i = 0; i < kFloats; ++i) output[i] *= half_of(i) ? factors.y : factors.x;
}

}  // namespace jax_mla
