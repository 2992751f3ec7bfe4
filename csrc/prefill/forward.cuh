// What the forward pass is given, and how it finishes a row, on any GPU.
#pragma once

#include "common/softmax.cuh"
#include "prefill/pass.cuh"

namespace jax_mla::prefill {

template <class Reader>
struct ForwardProblem {
  float scale, scale_log2;
  const float* sink;
  const float* descales;
  Matrix out;
  float* lse;
  float* max_logits;
  LoadParams<Reader> loads;

  template <class Shape>
  ForwardProblem(Shape, const ForwardParams& params)
      : scale(params.softmax_scale),
        scale_log2(scale * kLog2E),
        sink(params.sink),
        descales(params.descales),
        out(params.out),
        lse(params.lse),
        max_logits(params.max_logits),
        loads(make_load_params<Shape, Reader>(params, nullptr, 2 * (params.k.width() + params.v.width()))) {
    loads.fills[0] = zero_fill(out.nope);
    loads.fills[1] = {lse, loads.own_heads, -INFINITY};
    if (max_logits != nullptr) loads.fills[2] = {max_logits, loads.own_heads, -INFINITY};
  }

  // NaN if the descale is negative.
  __device__ float descaled(float factor) const {
    if (descales == nullptr) return factor;
    return __ldg(descales) >= 0.f ? fmaxf(factor * __ldg(descales), FLT_MIN) : NAN;
  }

  // `largest` is in shared memory: it is seldom wanted, and so not worth registers.
  template <int kFloats>
  __device__ void track_largest(float2& largest, const float (&scores)[kFloats], bool first) const {
    if (max_logits == nullptr) [[likely]]
      return;
    const float2 before = first ? float2{-INFINITY, -INFINITY} : largest;
    largest = {fmaxf(before.x, largest_of(scores, 0)), fmaxf(before.y, largest_of(scores, 1))};
  }

  // For a warp's 16 rows: calls store(factors) with the factors on this thread's two rows of the output, and
  // then writes their statistics.
  template <class Store>
  __device__ void finish_rows_with(const Work& work, int first_row, OnlineSoftmax& softmax,
                                   const float2& largest, Store store) const {
    if (work.invalid) softmax.invalidate();
    const RowTotal totals[2] = {softmax.total(0), softmax.total(1)};
    float factors[2] = {totals[0].normaliser(), totals[1].normaliser()};
    if (sink != nullptr) [[unlikely]] {
#pragma unroll
      for (int half = 0; half < 2; ++half)
        factors[half] *= sink_factor(__ldg(sink + work.head), totals[half].log2_sum_exp());
    }
    store(factors);

    // The first two of a row's four lanes take a half each.
    const int half = lane_index() % 2;
    const RowTotal total = half ? totals[1] : totals[0];
    const int row = work.row_index(first_row + 8 * half + lane_row(), loads.own_heads);
    const bool writes = row >= 0 & lane_index() % 4 < 2;
    if (writes) lse[row] = total.log2_sum_exp() * kLn2;
    if (max_logits != nullptr) [[unlikely]] {
      const float2 logits = {row_max(largest.x) * scale, row_max(largest.y) * scale};
      if (writes) max_logits[row] = isnan(total.sum) ? NAN : half ? logits.y : logits.x;
    }
  }

  __device__ void finish_rows(const Work& work, int first_row, OnlineSoftmax& softmax, const float2& largest,
                              float (&factors)[2]) const {
    finish_rows_with(work, first_row, softmax, largest, [&](const float (&found)[2]) {
      factors[0] = found[0];
      factors[1] = found[1];
    });
  }

  // The same for kernels that serve FP8 inputs.
  __device__ void finish_descaled_rows(const Work& work, int first_row, OnlineSoftmax& softmax,
                                       float2 largest, float (&factors)[2]) const {
    finish_rows(work, first_row, softmax, {largest.x * descaled(1.f), largest.y * descaled(1.f)}, factors);
    for (float& factor : factors) factor *= descales == nullptr ? 1.f : __ldg(descales + 1);
  }
};

}  // namespace jax_mla::prefill
