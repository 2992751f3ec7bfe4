// What the backward passes are given, and their arithmetic, on any GPU.
//
// For each streamed tile they recompute the weights P, form dS = P * (dP - delta), and add to the gradients
// of the own rows, which stay in registers. All tiles have own rows down and other rows across.
#pragma once

#include "common/softmax.cuh"
#include "prefill/pass.cuh"

namespace jax_mla::prefill {

template <class Reader>
struct BackwardProblem {
  float scale, scale_log2;
  const float* log2_sum_exp;
  const float* delta;
  Matrix keywide_gradient, valuewide_gradient;
  SumTiles dq_sums;
  LoadParams<Reader> loads;

  template <class Shape>
  BackwardProblem(Shape, const BackwardParams& params)
      : scale(params.softmax_scale),
        scale_log2(scale * kLog2E),
        log2_sum_exp(params.log2_sum_exp),
        delta(params.delta),
        keywide_gradient(Shape::kOwnsQueries ? params.dq : params.dk),
        valuewide_gradient(params.dv),
        dq_sums(params),
        loads(make_load_params<Shape, Reader>(
            params, &params.d_out,
            2 * (params.k.width() + params.v.width()) + (params.pass == Pass::kAll ? 4 * Shape::kDim : 0))) {
    loads.other_statistics[0] = log2_sum_exp;
    loads.other_statistics[1] = delta;
    loads.fills[0] = zero_fill(keywide_gradient.nope);
    loads.fills[1] = zero_fill(keywide_gradient.rope);
    if (!Shape::kOwnsQueries) loads.fills[2] = zero_fill(valuewide_gradient.nope);
  }
};

// Gives each of a warp's scores its query's statistics, whether queries are the rows or the columns.
template <class Shape>
struct Statistics {
  float2 of_rows[2];

  // For the 16 own rows from `first_row`.
  template <class Problem>
  __device__ void load(const Problem& problem, const Work& work, int first_row) {
    if constexpr (Shape::kOwnsQueries) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int row = max(work.row_index(first_row + 8 * half + lane_row(), problem.loads.own_heads), 0);
        of_rows[half] = {__ldg(problem.log2_sum_exp + row), __ldg(problem.delta + row)};
      }
    }
  }

  // Turns scores into P, in place and rounded.
  template <int kSteps>
  __device__ void find_weights(float (&scores)[8 * kSteps], Fragment (&rounded)[kSteps], float scale_log2,
                               const TileInfo<Shape>& info, int first_column) const {
    for_each_pair<0, 8 * kSteps>(info, first_column, [&](int i, float2 log2_sum_exp) {
      scores[i] = fmaf(scores[i], scale_log2, -log2_sum_exp.x);
      scores[i + 1] = fmaf(scores[i + 1], scale_log2, -log2_sum_exp.y);
    });
#pragma unroll
    for (int i = 0; i < 8 * kSteps; i += 2) {
      scores[i] = fast_exp2(scores[i]);
      scores[i + 1] = fast_exp2(scores[i + 1]);
      rounded[i / 8].word[i / 2 % 4] = pack<typename Shape::Element>(scores[i], scores[i + 1]);
    }
  }

  // Turns dP into dS. `weights(i)` gives elements i and i + 1 of P.
  template <int kFloats, class Weights>
  __device__ void find_score_gradients(float (&d_scores)[kFloats], Weights weights,
                                       const TileInfo<Shape>& info, int first_column) const {
    for_each_pair<1, kFloats>(info, first_column, [&](int i, float2 delta) {
      const float2 pair = weights(i);
      d_scores[i] = pair.x * (d_scores[i] - delta.x);
      d_scores[i + 1] = pair.y * (d_scores[i + 1] - delta.y);
    });
  }

 private:
  // Calls body(i, statistic) for elements i and i + 1.
  template <int kWhich, int kFloats, class Body>
  __device__ void for_each_pair(const TileInfo<Shape>& info, int first_column, Body body) const {
#pragma unroll
    for (int i = 0; i < kFloats; i += 4) {
      if constexpr (Shape::kOwnsQueries) {
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          const float own = kWhich == 0 ? of_rows[half].x : of_rows[half].y;
          body(i + 2 * half, float2{own, own});
        }
      } else {
        const float2 pair = reinterpret_cast<const float2&>(
            info.statistics[kWhich][first_column + column_of(i) + lane_column()]);
        body(i, pair);
        body(i + 2, pair);
      }
    }
  }
};

template <class Element, int kSteps>
__device__ inline float2 rounded_pair(const Fragment (&rounded)[kSteps], int element) {
  return unpack<Element>(rounded[element / 8].word[element / 2 % 4]);
}

}  // namespace jax_mla::prefill
