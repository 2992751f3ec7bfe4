// Turns what ldmatrix gives into the narrow core's 16-bit operands, each of 16 columns.
#pragma once

#include "cache/codec.cuh"

namespace jax_mla::decode {

template <bool kFp8>
struct NarrowOperands {
  static constexpr int kWidths = 1;  // The operands in one load.

  static __device__ Fragment queries(const Fragment& loaded, int) { return loaded; }
  static __device__ Fragment keys(const Fragment& loaded, int) { return loaded; }
  static __device__ Fragment values(const Fragment& loaded, int) { return loaded; }
  template <int kFloats>
  static __device__ void order_columns(float (&)[kFloats]) {}
};

// Codes are widened to fp16 in registers, where a thread has four neighbouring columns instead of two pairs.
// Queries and keys are out of order alike, so the scores are not.
template <>
struct NarrowOperands<true> {
  static constexpr int kWidths = 2;

  static __device__ Fragment queries(const Fragment& loaded, int index) {
    const uint32_t top = loaded.word[2 * index], bottom = loaded.word[2 * index + 1];
    return {{e4m3_to_fp16(top), e4m3_to_fp16(bottom), e4m3_to_fp16(top, true), e4m3_to_fp16(bottom, true)}};
  }

  static __device__ Fragment keys(const Fragment& loaded, int index) {
    const uint32_t first = loaded.word[index], second = loaded.word[2 + index];
    return {
        {e4m3_to_fp16(first), e4m3_to_fp16(first, true), e4m3_to_fp16(second), e4m3_to_fp16(second, true)}};
  }

  // The transposing load moves pairs of columns. The even ones make one right operand, and the odd ones the
  // other.
  static __device__ Fragment values(const Fragment& loaded, int index) {
    const uint32_t first = __byte_perm(loaded.word[2 * index], 0, 0x3120),
                   second = __byte_perm(loaded.word[2 * index + 1], 0, 0x3120);
    return {
        {e4m3_to_fp16(first), e4m3_to_fp16(second), e4m3_to_fp16(first, true), e4m3_to_fp16(second, true)}};
  }

  // Of every 16 columns of an output, lane t of a row has pairs 2 t and 2 t + 1, and should have t and t + 4.
  template <int kFloats>
  static __device__ void order_columns(float (&output)[kFloats]) {
    const int t = lane_index() % 4, source = t / 2 + t % 2 * 2;
#pragma unroll
    for (int i = 0; i < kFloats; i += 2) {
      if (i % 8 >= 4) continue;
      const float pairs[2][2] = {{output[i], output[i + 4]}, {output[i + 1], output[i + 5]}};
#pragma unroll
      for (int odd = 0; odd < 2; ++odd) {
        const float one = __shfl_sync(kAllLanes, select(t < 2, pairs[0][odd], pairs[1][odd]), source, 4);
        const float other =
            __shfl_sync(kAllLanes, select(t < 2, pairs[1][odd], pairs[0][odd]), source ^ 2, 4);
        output[i + odd] = select(t % 2 == 0, one, other);
        output[i + 4 + odd] = select(t % 2 == 0, other, one);
      }
    }
  }
};

}  // namespace jax_mla::decode
