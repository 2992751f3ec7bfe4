// Tensor-core fragments of one warp, and the swizzled tiles that they are read from.
//
// An accumulator covers 16 rows. Of every 8 columns a thread holds four consecutive values: two
// neighbouring columns of row `lane / 4` (half 0), then the same columns of the row 8 below (half 1).
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>

#include <cute/arch/mma_sm80.hpp>
#include <type_traits>

#include "common/tensor_map.h"
#include "common/warp.cuh"

namespace jax_mla {

using Bf16 = __nv_bfloat16;
using Fp16 = __half;
using E4m3 = __nv_fp8_e4m3;

// Byte offset of a vector in the first slab of a tile whose groups of 8 rows lie `group_bytes` apart.
__device__ constexpr int swizzled_offset(unsigned row, unsigned vector, int group_bytes = kAtomBytes) {
  return row / kAtomRows * group_bytes + row % kAtomRows * kSlabBytes +
         (vector ^ row % kAtomRows) * kVectorBytes;
}

__device__ constexpr int half_of(int element) { return element / 2 % 2; }
__device__ constexpr int column_of(int element) { return element / 4 * 8 + element % 2; }
__device__ inline int lane_row() { return lane_index() / 4; }
__device__ inline int lane_column() { return lane_index() % 4 * 2; }

// The part of an accumulator that holds `kCount` columns from `first` on.
template <int kCount, int kFloats>
__device__ inline auto& columns(float (&values)[kFloats], int first) {
  return *reinterpret_cast<float (*)[kCount / 2]>(values + first / 2);
}

template <class Element>
__device__ inline uint32_t pack(float low, float high) {
  if constexpr (std::is_same_v<Element, Bf16>) {
    const __nv_bfloat162 pair = __floats2bfloat162_rn(low, high);
    return reinterpret_cast<const uint32_t&>(pair);
  } else {
    const __half2 pair = __floats2half2_rn(low, high);
    return reinterpret_cast<const uint32_t&>(pair);
  }
}

template <class Element>
__device__ inline float2 unpack(uint32_t pair) {
  if constexpr (std::is_same_v<Element, Bf16>) {
    return __bfloat1622float2(reinterpret_cast<const __nv_bfloat162&>(pair));
  } else {
    return __half22float2(reinterpret_cast<const __half2&>(pair));
  }
}

// Four 8 x 8 matrices of 16-bit values: the left operand of one 16 x 16 step.
struct alignas(16) Fragment {
  uint32_t word[4];
};

// Rounds 16 columns of an accumulator into the left operand of the next product.
template <class Element>
__device__ inline Fragment to_fragment(const float* values) {
  return {{pack<Element>(values[0], values[1]), pack<Element>(values[2], values[3]),
           pack<Element>(values[4], values[5]), pack<Element>(values[6], values[7])}};
}

template <class Element, int kSteps>
__device__ inline void to_fragments(Fragment (&rounded)[kSteps], const float (&values)[8 * kSteps]) {
#pragma unroll
  for (int step = 0; step < kSteps; ++step) rounded[step] = to_fragment<Element>(values + 8 * step);
}

// In these three, lanes 8m to 8m + 7 give the addresses of the rows of matrix m.
__device__ inline Fragment load_matrices(SharedAddress row) {
  Fragment f;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(f.word[0]), "=r"(f.word[1]), "=r"(f.word[2]), "=r"(f.word[3])
               : "r"(row)
               : "memory");
  return f;
}

__device__ inline Fragment load_matrices_transposed(SharedAddress row) {
  Fragment f;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(f.word[0]), "=r"(f.word[1]), "=r"(f.word[2]), "=r"(f.word[3])
               : "r"(row)
               : "memory");
  return f;
}

__device__ inline void store_shared(SharedAddress target, uint32_t word) {
  asm volatile("st.shared.b32 [%0], %1;" ::"r"(target), "r"(word) : "memory");
}

__device__ inline void store_matrices(SharedAddress row, const Fragment& f) {
  if constexpr (kCompilesForHopper) {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row),
                 "r"(f.word[0]), "r"(f.word[1]), "r"(f.word[2]), "r"(f.word[3])
                 : "memory");
  } else {
#pragma unroll
    for (int m = 0; m < 4; ++m) {
      const SharedAddress target = __shfl_sync(kAllLanes, row, 8 * m + lane_row()) + 2 * lane_column();
      store_shared(target, f.word[m]);
    }
  }
}

// The address that this lane gives to read 16 rows by the 16 columns of `step` (0 to 3) of a slab.
__device__ inline int fragment_offset(int first_row, int step, int group_bytes = kAtomBytes) {
  return swizzled_offset(first_row + lane_index() % 16, 2 * step + lane_index() / 16, group_bytes);
}

// The same with the matrices in the other order, which makes 16 rows two right operands.
__device__ inline int right_fragment_offset(int step, int group_bytes = kAtomBytes) {
  const int lane = lane_index();
  return swizzled_offset(lane / 16 * kAtomRows + lane % kAtomRows, 2 * step + lane / kAtomRows % 2,
                         group_bytes);
}

// sum[16 x 8] += left[16 x 16] * right[16 x 8], where `right` is two words.
template <class Element>
__device__ inline void warp_mma(float* sum, const Fragment& left, const uint32_t* right) {
  using Op = std::conditional_t<std::is_same_v<Element, Bf16>, cute::SM80_16x8x16_F32BF16BF16F32_TN,
                                cute::SM80_16x8x16_F32F16F16F32_TN>;
  Op::fma(sum[0], sum[1], sum[2], sum[3], left.word[0], left.word[1], left.word[2], left.word[3], right[0],
          right[1], sum[0], sum[1], sum[2], sum[3]);
}

// Unlike fmaxf, it keeps a NaN.
__device__ inline float relu(float x) {
  float y;
  asm("max.NaN.f32 %0, %1, 0f00000000;" : "=f"(y) : "f"(x));
  return y;
}

// Reductions over the four lanes that share a row.
__device__ inline float row_max(float value) {
  value = fmaxf(value, __shfl_xor_sync(kAllLanes, value, 1));
  return fmaxf(value, __shfl_xor_sync(kAllLanes, value, 2));
}

__device__ inline float row_sum(float value) {
  value += __shfl_xor_sync(kAllLanes, value, 1);
  return value + __shfl_xor_sync(kAllLanes, value, 2);
}

}  // namespace jax_mla
