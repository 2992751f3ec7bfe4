// Warpgroup matrix products: sum[64 x N] (+)= left[64 x 16] * right[16 x N], with N / 2 floats a thread.
#pragma once

#define CUTE_SM90_EXTENDED_MMA_SHAPES_ENABLED
#include <cutlass/numeric_types.h>

#include <cute/arch/mma_sm90.hpp>
#include <utility>

#include "common/fragment.cuh"

namespace jax_mla {

// Which axis of an operand is contiguous in shared memory: the summed one (K) or the other (MN).
using Major = cute::SM90::GMMA::Major;

// Locates an operand in shared memory.
template <Major kMajor>
struct Operand {
  // Above this, an address holds the block's rank in its cluster.
  static constexpr uint32_t kWindowBytes = 1 << 18;
  uint32_t low, high;

  __device__ Operand(SharedAddress start, int leading_bytes, int stride_bytes, bool swizzled)
      : low(start % kWindowBytes / 16 | leading_bytes / 16 << 16), high(stride_bytes / 16 | swizzled << 30) {
    // Otherwise the offset of every step is hoisted out of the loops, and uniform registers run out.
    asm volatile("" : "+r"(low));
  }

  __device__ Operand operator+(int bytes) const {
    Operand moved = *this;
    moved.low += bytes / 16;
    return moved;
  }

  __device__ uint64_t descriptor() const { return uint64_t{high} << 32 | low; }
};

// A swizzled tile that is summed along its columns. A step of 16 columns within a slab is 32 bytes.
__device__ inline Operand<Major::K> summed_over_columns(SharedAddress start, int group_bytes = kAtomBytes) {
  return {start, 0, group_bytes, true};
}

// Where step `step` of 16 columns starts, in a tile of `rows` rows that is stored slab after slab.
__device__ constexpr int step_offset(int step, int rows) {
  return step / 4 * rows * kSlabBytes + step % 4 * 32;
}

// A swizzled tile that is summed along its rows. A step of 16 rows is two groups.
__device__ inline Operand<Major::MN> summed_over_rows(SharedAddress start, int slab_bytes,
                                                      int group_bytes = kAtomBytes) {
  return {start, slab_bytes, group_bytes, true};
}

namespace detail {

template <class Element>
using CuteElement =
    std::conditional_t<std::is_same_v<Element, E4m3>, cute::float_e4m3_t,
                       std::conditional_t<std::is_same_v<Element, Bf16>, cute::bfloat16_t, cute::half_t>>;

// A step sums over 32 bytes.
template <class Element, int kFloats>
using StepShape = cute::Shape<cute::_64, cute::Int<2 * kFloats>, cute::Int<32 / sizeof(Element)>>;

template <class Op, int... kIndex, class... Operands>
__device__ inline void issue(float* sum, std::integer_sequence<int, kIndex...>, bool accumulate,
                             Operands... operands) {
  Op::fma(operands..., sum[kIndex]..., static_cast<cute::SM90::GMMA::ScaleOut>(accumulate));
}

}  // namespace detail

template <class Element, int kFloats, Major kLeft, Major kRight>
__device__ inline void wgmma(float (&sum)[kFloats], Operand<kLeft> left, Operand<kRight> right,
                             bool accumulate = true) {
  using E = detail::CuteElement<Element>;
  using Op = decltype(cute::SM90::GMMA::ss_op_selector<E, E, float, detail::StepShape<Element, kFloats>,
                                                       kLeft, kRight>());
  detail::issue<Op>(sum, std::make_integer_sequence<int, kFloats>{}, accumulate, left.descriptor(),
                    right.descriptor());
}

template <class Element, int kFloats, Major kRight>
__device__ inline void wgmma(float (&sum)[kFloats], const Fragment& left, Operand<kRight> right,
                             bool accumulate = true) {
  using E = detail::CuteElement<Element>;
  using Op = decltype(cute::SM90::GMMA::rs_op_selector<E, E, float, detail::StepShape<Element, kFloats>,
                                                       Major::K, kRight>());
  detail::issue<Op>(sum, std::make_integer_sequence<int, kFloats>{}, accumulate, left.word[0], left.word[1],
                    left.word[2], left.word[3], right.descriptor());
}

// Stops the compiler from moving uses of an accumulator across the start or end of a product.
template <int kFloats>
__device__ inline void pin_registers(float (&values)[kFloats]) {
#pragma unroll
  for (float& value : values) cute::warpgroup_fence_operand(value);
}

template <int kFloats>
__device__ inline void wgmma_begin(float (&sum)[kFloats]) {
  pin_registers(sum);
  cute::warpgroup_arrive();
}

__device__ inline void wgmma_commit() { cute::warpgroup_commit_batch(); }

// Waits for the product into `sum`, leaving the `kYounger` batches committed after it in flight.
template <int kYounger = 0, int kFloats>
__device__ inline void wgmma_wait(float (&sum)[kFloats]) {
  cute::warpgroup_wait<kYounger>();
  pin_registers(sum);
}

}  // namespace jax_mla
