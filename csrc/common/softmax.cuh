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
// The reference need not be a row's maximum, only close enough that no weight overflows, so it seldom moves.
// Whether it does depends on that row alone, and so do the row's bits.
struct OnlineSoftmax {
  // Finite, so that a fully masked tile gives weights of zero rather than NaN.
  float reference[2] = {-FLT_MAX, -FLT_MAX};
  float sum[2] = {0.f, 0.f};

  // Turns scores into weights in place, and returns the factors for the output accumulated so far.
  // `scale_log2` must be positive.
  template <int kFloats>
  __device__ float2 update(float (&scores)[kFloats], float scale_log2) {
    return update(scores, scale_log2, {row_max(largest_of(scores, 0)), row_max(largest_of(scores, 1))});
  }
  template <int kFloats>
  __device__ float2 update(float (&scores)[kFloats], float scale_log2, float2 largest) {
    const float2 rescale = {move_reference(largest.x, 0, scale_log2, kSlack<kFloats>),
                            move_reference(largest.y, 1, scale_log2, kSlack<kFloats>)};
    float offsets[2] = {reference[0], reference[1]};
    if (__any_sync(kAllLanes, is_huge(0) | is_huge(1))) [[unlikely]]
      subtract_huge(scores, offsets, scale_log2);
    const float2 added = weigh(scores, scores, scale_log2, offsets);
    sum[0] = fmaf(sum[0], rescale.x, added.x);
    sum[1] = fmaf(sum[1], rescale.y, added.y);
    return rescale;
  }

  // The same result, rounded. It first weighs the tile against the old reference, and seeks the maximum only
  // if the weights come out large.
  template <class Element, int kSteps>
  __device__ float2 update_eagerly(float (&scores)[8 * kSteps], Fragment (&weights)[kSteps],
                                   float scale_log2) {
    // The attempt is bound to fail in a row that has had no keys, and cannot handle a huge reference.
    if (__all_sync(kAllLanes, fmaxf(fabsf(reference[0]), fabsf(reference[1])) < kHuge)) [[likely]] {
      float attempt[8 * kSteps];
      const float2 added = weigh(attempt, scores, scale_log2, reference);
      to_fragments<Element>(weights, attempt);
      if (!__any_sync(kAllLanes, fmaxf(added.x, added.y) > 0.99f * (1 << kSlack<8 * kSteps>))) [[likely]] {
        sum[0] += added.x;
        sum[1] += added.y;
        return {1.f, 1.f};
      }
    }
    const float2 rescale = update(scores, scale_log2);
    to_fragments<Element>(weights, scores);
    return rescale;
  }

  // Makes both rows' results NaN.
  __device__ void invalidate() { sum[0] = sum[1] = NAN; }

  __device__ RowTotal total(int half) const { return {reference[half], row_sum(sum[half])}; }

 private:
  // The reference moves once a weight is above 2 ** kSlack, which is about 4 times a thread's number of
  // weights in a row. A weight that outweighs all the others is then exactly 1, so its rounding does not
  // scale the whole row.
  template <unsigned kFloats>
  static constexpr int kSlack = std::bit_width(2 * kFloats) - 1;

  // The reference is a rounded product, and `weigh` subtracts it from exact ones. From here on, the
  // difference alone could overflow a weight.
  static constexpr float kHuge = 0x1p24f;

  // Returns this thread's sums.
  template <int kFloats>
  static __device__ float2 weigh(float (&weights)[kFloats], const float (&scores)[kFloats], float scale_log2,
                                 const float (&offsets)[2]) {
    float sums[2];
#pragma unroll
    for (int i = 0; i < kFloats; i += 2) {
      weights[i] = fast_exp2(fmaf(scores[i], scale_log2, -offsets[half_of(i)]));
      weights[i + 1] = fast_exp2(fmaf(scores[i + 1], scale_log2, -offsets[half_of(i)]));
      const float pair = weights[i] + weights[i + 1];
      sums[half_of(i)] = i < 4 ? pair : sums[half_of(i)] + pair;
    }
    return {sums[0], sums[1]};
  }

  __device__ float move_reference(float largest, int half, float scale_log2, float slack) {
    const float before = reference[half];
    const bool moves = fmaf(largest, scale_log2, -before) > slack;
    reference[half] = select(moves, __fmul_rn(largest, scale_log2), before);
    return fast_exp2(__fsub_rn(before, reference[half]));
  }

  __device__ bool is_huge(int half) const {
    return (fabsf(reference[half]) >= kHuge) & (reference[half] != -FLT_MAX);
  }

  // Subtracts a huge reference from rounded products instead.
  template <int kFloats>
  __device__ void subtract_huge(float (&scores)[kFloats], float (&offsets)[2], float scale_log2) const {
    const float per_scale = fast_reciprocal(scale_log2);
#pragma unroll
    for (int i = 0; i < kFloats; ++i) {
      if (is_huge(half_of(i)))
        scores[i] = __fsub_rn(__fmul_rn(scores[i], scale_log2), reference[half_of(i)]) * per_scale;
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) offsets[half] = is_huge(half) ? 0.f : offsets[half];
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
