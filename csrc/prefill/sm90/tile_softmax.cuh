// The softmax for FP8 weights.
//
// e4m3 has a narrow range, and FP8 products keep only about 14 bits of their sums. So each tile of keys
// stands alone: its weights are measured against its own largest, and its product starts from zero. A factor
// in f32 then adds it to the output. That is why the error does not grow with the number of keys.
#pragma once

#include "common/softmax.cuh"

namespace jax_mla::prefill::sm90 {

class TileSoftmax : public OnlineSoftmax {
 public:
  float factors[2] = {};  // From the last tile's weights to the reference.

  // Takes the rows' largest scores in a tile. If it returns true, `adjust` must follow.
  __device__ bool start_tile(float2 maxima, float scale_log2) {
    bool is_unusual = false;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      subtracted[half] = fmaxf(fmaf(half ? maxima.y : maxima.x, scale_log2, -kTopExponent), -FLT_MAX);
      shift[half] = subtracted[half] - reference[half];
      is_unusual |= (shift[half] > kMostShift) | is_coarse(half);
    }
    return __any_sync(kAllLanes, is_unusual);
  }

  template <int kScores, int kOutputs>
  __device__ void adjust(float (&scores)[kScores], float (&output)[kOutputs], float2 maxima) {
    float rescale[2], largest[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const bool moves = shift[half] > kMostShift;
      rescale[half] = moves ? fast_exp2(-shift[half]) : 1.f;
      largest[half] = is_coarse(half) ? (half ? maxima.y : maxima.x) : 0.f;
      if (moves) reference[half] = subtracted[half], shift[half] = 0.f;
      if (is_coarse(half)) subtracted[half] = -kTopExponent;
      sum[half] *= rescale[half];
    }
#pragma unroll
    for (int i = 0; i < kOutputs; ++i) output[i] *= rescale[half_of(i)];
#pragma unroll
    for (int i = 0; i < kScores; ++i) scores[i] -= largest[half_of(i)];
  }

  template <int kScores>
  __device__ void find_exponents(float (&exponents)[kScores], const float (&scores)[kScores],
                                 float scale_log2) const {
#pragma unroll
    for (int i = 0; i < kScores; ++i) exponents[i] = fmaf(scores[i], scale_log2, -subtracted[half_of(i)]);
  }

  template <int kSteps>
  __device__ void weigh(Fragment (&weights)[kSteps], const float (&exponents)[16 * kSteps]) {
    float sums[2];
#pragma unroll
    for (int word = 0; word < 4 * kSteps; ++word) {
      const int half = word % 2;
      const auto weight = [&](int i) { return fast_exp2(exponents[word / 2 * 8 + 2 * half + i]); };
      const float4 four = {weight(0), weight(1), weight(4), weight(5)};
      const float added = four.x + four.y + (four.z + four.w);
      sums[half] = word < 2 ? added : sums[half] + added;
      weights[word / 4].word[word % 4] = __nv_fp8x4_e4m3(four).__x;
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      factors[half] = fast_exp2(shift[half]);
      sum[half] = fmaf(sums[half], factors[half], sum[half]);
    }
  }

 private:
  // A tile's largest weight is 2 ** kTopExponent, which e4m3 holds exactly.
  static constexpr float kTopExponent = 8.f;
  // Only f32 sees the reference, so it can be far off.
  static constexpr float kMostShift = 32.f;

  // Whether rounding so large a logit would move the weights, unless the largest score is subtracted first.
  __device__ bool is_coarse(int half) const {
    return (fabsf(subtracted[half]) > 0x1p14f) & (subtracted[half] > -FLT_MAX);
  }

  float subtracted[2], shift[2];
};

}  // namespace jax_mla::prefill::sm90
