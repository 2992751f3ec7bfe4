// Online softmax over accumulator fragments, in base 2.
#pragma once

#include <bit>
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

__device__ inline float min_keeping_nan(float x, float limit) {
  float y;
  asm("min.NaN.f32 %0, %1, %2;" : "=f"(y) : "f"(x), "f"(limit));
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

template <int kFloats>
__device__ inline float2 row_maxima(const float (&scores)[kFloats]) {
  return {row_max(largest_of(scores, 0)), row_max(largest_of(scores, 1))};
}

// The running state of this thread's two rows. `scale_log2` must be positive.
//
// The reference need not be a row's maximum, only close enough that no weight overflows, so it seldom moves.
// Whether it does depends on that row alone, and so do the row's bits.
struct OnlineSoftmax {
  // Finite, so that a fully masked tile gives weights of zero rather than NaN.
  float reference[2] = {-FLT_MAX, -FLT_MAX};
  float sum[2] = {0.f, 0.f};

  // Turns scores into weights against the old references, which spares finding the maxima. If any come out
  // large, it changes nothing and returns false.
  template <class Element, int kSteps>
  __device__ bool attempt(const float (&scores)[8 * kSteps], Fragment (&weights)[kSteps], float scale_log2) {
    const float2 added = weigh<Element, false>(scores, weights, scale_log2);
    if (__any_sync(kAllLanes, is_large<kSteps>(added))) [[unlikely]]
      return false;
    add(added, {1.f, 1.f});
    return true;
  }

  // Gives the same weights where `attempt` succeeds. Returns the factors for the output accumulated so far.
  template <class Element, int kSteps>
  __device__ float2 update(const float (&scores)[8 * kSteps], Fragment (&weights)[kSteps], float scale_log2,
                           float2 maxima) {
    const float2 rescale = move_references<kSteps>(maxima, scale_log2);
    if (!__any_sync(kAllLanes, fmaxf(exponent(maxima.x, 0, scale_log2), exponent(maxima.y, 1, scale_log2)) >
                                   kSlack<kSteps>)) [[likely]] {
      add(weigh<Element, false>(scores, weights, scale_log2), rescale);
      return rescale;
    }
    add(weigh<Element, true>(scores, weights, scale_log2), rescale);
    return rescale;
  }

  // One after the other, in less code and fewer registers. `first` saves the attempt that is bound to fail.
  template <class Element, int kSteps>
  __device__ float2 attempt_or_update(const float (&scores)[8 * kSteps], Fragment (&weights)[kSteps],
                                      float scale_log2, bool first) {
    float2 added = {INFINITY, INFINITY}, rescale = {1.f, 1.f};
    if (!first) [[likely]]
      added = weigh<Element, false>(scores, weights, scale_log2);
    if (first || __any_sync(kAllLanes, is_large<kSteps>(added))) [[unlikely]] {
      rescale = move_references<kSteps>(row_maxima(scores), scale_log2);
      added = weigh<Element, true>(scores, weights, scale_log2);
    }
    add(added, rescale);
    return rescale;
  }

  // Makes both rows' results NaN.
  __device__ void invalidate() { sum[0] = sum[1] = NAN; }

  __device__ RowTotal total(int half) const { return {reference[half], row_sum(sum[half])}; }

 private:
  // The reference moves once a weight is above 2 ** kSlack, which is about 4 times a thread's number of
  // weights in a row. A weight that outweighs all the others is then exactly 1, so its rounding does not
  // scale the whole row.
  template <unsigned kSteps>
  static constexpr int kSlack = std::bit_width(16 * kSteps) - 1;

  // Whether one of the weights in a thread's sums may be past the slack.
  template <int kSteps>
  static __device__ bool is_large(float2 sums) {
    return fmaxf(sums.x, sums.y) > 0.99f * (1 << kSlack<kSteps>);
  }

  __device__ float exponent(float score, int half, float scale_log2) const {
    return fmaf(score, scale_log2, -reference[half]);
  }

  // Returns this thread's sums.
  //
  // The reference is a product rounded down, and is subtracted from exact ones. With logits of 1e8 that
  // difference alone can overflow a weight, unless `kClamps`.
  template <class Element, bool kClamps, int kSteps>
  __device__ float2 weigh(const float (&scores)[8 * kSteps], Fragment (&weights)[kSteps],
                          float scale_log2) const {
    const auto weight = [&](int i) {
      const float x = exponent(scores[i], half_of(i), scale_log2);
      return fast_exp2(kClamps ? min_keeping_nan(x, kSlack<kSteps>) : x);
    };
    float sums[2];
#pragma unroll
    for (int i = 0; i < 8 * kSteps; i += 2) {
      const float low = weight(i), high = weight(i + 1);
      sums[half_of(i)] = i < 4 ? low + high : sums[half_of(i)] + (low + high);
      weights[i / 8].word[i / 2 % 4] = pack<Element>(low, high);
    }
    return {sums[0], sums[1]};
  }

  template <int kSteps>
  __device__ float2 move_references(float2 maxima, float scale_log2) {
    const auto move = [&](float largest, int half) {
      const float before = reference[half];
      reference[half] = select(exponent(largest, half, scale_log2) > kSlack<kSteps>,
                               __fmul_rd(largest, scale_log2), before);
      return fast_exp2(before - reference[half]);
    };
    return {move(maxima.x, 0), move(maxima.y, 1)};
  }

  __device__ void add(float2 added, float2 rescale) {
    sum[0] = fmaf(sum[0], rescale.x, added.x);
    sum[1] = fmaf(sum[1], rescale.y, added.y);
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
