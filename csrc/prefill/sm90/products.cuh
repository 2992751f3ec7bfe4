// The products of the backward passes. Each function starts one, as a batch of its own.
#pragma once

#include "common/wgmma.cuh"
#include "prefill/tile.cuh"

namespace jax_mla::prefill::sm90 {

// product = 64 own rows . streamed rows
template <class Element, int kFloats, class Own, class Other>
__device__ inline void multiply_rows(float (&product)[kFloats], const Own& own, int first_row,
                                     const Other& other) {
  const auto left = summed_over_columns(own.at(first_row));
  const auto right = summed_over_columns(other.at());
  cute::warpgroup_arrive();
#pragma unroll
  for (int step = 0; step < 4 * Own::kSlabs; ++step) {
    wgmma<Element>(product, left + step_offset(step, Own::kRows), right + step_offset(step, Other::kRows),
                   step > 0);
  }
  wgmma_commit();
}

// gradient += weights * streamed rows
template <class Element, int kFloats, int kSteps, class Other>
__device__ inline void accumulate(float (&gradient)[kFloats], const Fragment (&weights)[kSteps],
                                  const Other& other) {
  const auto rows = summed_over_rows(other.at(), Other::kSlabStride);
  wgmma_begin(gradient);
#pragma unroll
  for (int step = 0; step < kSteps; ++step)
    wgmma<Element>(gradient, weights[step], rows + 16 * step * kSlabBytes);
  wgmma_commit();
}

}  // namespace jax_mla::prefill::sm90
