// What the forward pass is given, and how it finishes a row, on any GPU.
#pragma once

#include "common/softmax.cuh"
#include "prefill/pass.cuh"

namespace jax_mla::prefill {

template <class Reader>
struct ForwardProblem {
  float scale, scale_log2;
  const float* sink;
  Matrix out;
  float* lse;
  float* max_logits;
  LoadParams<Reader> loads;

  template <class Shape>
  ForwardProblem(Shape, const ForwardParams& params)
      : scale(params.softmax_scale),
        scale_log2(scale * kLog2E),
        sink(params.sink),
        out(params.out),
        lse(params.lse),
        max_logits(params.max_logits),
        loads(make_load_params<Shape, Reader>(params, nullptr, 2 * (params.k.width() + params.v.width()))) {
    loads.fills[0] = zero_fill(out.nope);
    loads.fills[1] = {lse, loads.own_heads, -INFINITY};
    if (max_logits != nullptr) loads.fills[2] = {max_logits, loads.own_heads, -INFINITY};
  }

  // `largest` is in shared memory: it is seldom wanted, and so not worth registers.
  template <int kFloats>
  __device__ void track_largest(float2& largest, const float (&scores)[kFloats], bool first) const {
    if (max_logits == nullptr) [[likely]]
      return;
    const float2 before = first ? float2{-INFINITY, -INFINITY} : largest;
    largest = {fmaxf(before.x, largest_of(scores, 0)), fmaxf(before.y, largest_of(scores, 1))};
  }

  // Writes the statistics of a warp's 16 rows. Gives the factors on this thread's two rows of the output.
  __device__ void finish_rows(const Work& work, int first_row, OnlineSoftmax& softmax, const float2& largest,
                              float (&factors)[2]) const {
    if (work.invalid) softmax.invalidate();
    const float own_sink = sink == nullptr ? -INFINITY : __ldg(sink + work.head);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const RowTotal total = softmax.total(half);
      const int row = work.row_index(first_row + 8 * half + lane_row(), loads.own_heads);
      factors[half] = total.normaliser() * sink_factor(own_sink, total.log2_sum_exp());
      const bool leads = row >= 0 && lane_column() == 0;
      if (leads) lse[row] = total.log2_sum_exp() * kLn2;
      if (max_logits != nullptr) [[unlikely]] {
        const float logit = row_max(half ? largest.y : largest.x) * scale;
        if (leads) max_logits[row] = isnan(total.sum) ? NAN : logit;
      }
    }
  }
};

}  // namespace jax_mla::prefill
