// The backward passes. For each streamed tile they recompute the weights P, form dS = P * (dP - delta), and add
// to the gradients of the own rows, which stay in registers. All tiles have own rows down and other rows across.
//
// With 128 own rows, each warpgroup takes 64 of them, and P and dS stay in its registers. With dims of 256 that
// would not fit, so both *share* 64 rows: each weighs half of the streamed tile, they swap P and dS through
// shared memory, and each accumulates half of the columns.
#pragma once

#include "common/softmax.cuh"
#include "common/wgmma.cuh"
#include "prefill/pass.cuh"

namespace jax_mla::prefill {

// The queries' gradient is summed in f32, as [heads, dim / 16, tokens, 16], with each group of 16 columns in
// the order of a fragment. A warp then adds to 512 consecutive bytes at once.
__device__ inline float4* sum_group(float* sums, int head, int groups, int group, int tokens, int token) {
  return reinterpret_cast<float4*>(sums) + ((int64_t{head} * groups + group) * tokens + token) * 4;
}

template <class Shape_, bool kAddsToQueries>
struct Backward {
  using Shape = Shape_;
  using Element = typename Shape::Element;
  using Pipe = Pipeline<Shape>;
  static constexpr bool kOwnsKeys = !Shape::kOwnsQueries;
  static constexpr int kOwnRows = Shape::kOwnRows, kOtherRows = Shape::kOtherRows;
  static constexpr bool kSharesRows = kOwnRows == 64;
  static constexpr int kShare = kSharesRows ? 2 : 1;
  static constexpr int kScoreColumns = kOtherRows / kShare, kScoreSteps = kScoreColumns / 16;
  static constexpr int kKeyWideColumns = Shape::kDim / kShare, kValueWideColumns = Shape::kDimV / kShare;
  static constexpr bool kSwaps = kSharesRows || kAddsToQueries;
  // Whether there are registers for the scores and dP at the same time.
  static constexpr bool kHoldsBoth = kKeyWideColumns + (kOwnsKeys ? kValueWideColumns : 0) <= 256;

  using Scores = float[kScoreColumns / 2];
  using Packed = Fragment[kScoreSteps];
  using SwapTile = Tile<kOwnRows, kOtherRows>;

  struct Problem {
    float scale, scale_log2;
    const float* log2_sum_exp;
    const float* delta;
    Matrix keywide_gradient, valuewide_gradient;
    float* dq_sums;
    int query_tokens;
    Feed feed;
  };

  struct Shared {
    // dS, then P if rows are shared. Two copies, so that a warpgroup may run a little ahead.
    SwapTile swaps[2][kShare];
    Pipe pipe;
  };

  struct Gradients {
    float keywide[kKeyWideColumns / 2];
    float valuewide[kOwnsKeys ? kValueWideColumns / 2 : 1];
  };

  // Where a warp works, and how far it has come.
  struct Place {
    int warpgroup;
    int first_row;     // Of the warp, in the own tile.
    int first_column;  // Of the warpgroup, in the streamed tile.
    float2 own_statistics[2];
    typename Pipe::Cursor cursor;
  };

  static __device__ void run(const Problem& problem, Shared& shared, int warp) {
    Pipe& pipe = shared.pipe;
    Place place = {warp / 4, 16 * (kSharesRows ? warp % 4 : warp), kSharesRows ? warp / 4 * kScoreColumns : 0};
    for (int item = 0;; ++item) {
      pipe.own_full.wait(item & 1);
      const Work& work = pipe.work(item);
      const int tiles = warp_uniform(work.tiles) * (kOwnsKeys ? problem.feed.group : 1);
      if (tiles == 0) return;
      const auto own_row = [&](int half) {
        return work.row_index(place.first_row + 8 * half + lane_row(), problem.feed.own_heads);
      };
      if constexpr (!kOwnsKeys) {
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          const int row = max(own_row(half), 0);
          place.own_statistics[half] = {__ldg(problem.log2_sum_exp + row), __ldg(problem.delta + row)};
        }
      }

      Gradients gradients = {};
#pragma unroll 1
      for (int tile = 0; tile < tiles; ++tile) {
        add_tile(gradients, problem, shared, work, place);
        place.cursor.advance();
      }
      Pipe::release(pipe.own_empty);

      // The copy of the swap tiles that comes next is idle, and a warp's own rows of it serve for staging.
      auto& staging = reinterpret_cast<StagingAtom*>(shared.swaps[place.cursor.stage])[kSharesRows ? warp : 2 * warp];
      const int rows[2] = {own_row(0), own_row(1)}, part = kSharesRows ? place.warpgroup : 0;
      store_tile<Element>(problem.keywide_gradient, gradients.keywide, {problem.scale, problem.scale}, rows,
                          part * kKeyWideColumns, staging);
      if constexpr (kOwnsKeys) {
        store_tile<Element>(problem.valuewide_gradient, gradients.valuewide, {1.f, 1.f}, rows, part * kValueWideColumns,
                            staging);
      }
      if constexpr (kSharesRows) sync_threads(1, kMathThreads);
    }
  }

 private:
  static __device__ void add_tile(Gradients& gradients, const Problem& problem, Shared& shared, const Work& work,
                                  const Place& place) {
    Pipe& pipe = shared.pipe;
    const int stage = place.cursor.stage, phase = place.cursor.phase;
    const auto& note = pipe.notes[stage];
    const int part = kSharesRows ? place.warpgroup : 0;
    const auto keywide = summed_over_rows(pipe.keywide[stage].at(0, part * 2), kOtherRows * kSlabBytes);
    const auto valuewide = summed_over_rows(pipe.valuewide[stage].at(0, part * 2), kOtherRows * kSlabBytes);

    Scores scores, d_scores;
    Packed packed;
    pipe.full[0][stage].wait(phase);
    multiply_rows(scores, pipe.own_keywide(), pipe.keywide[stage], place);
    const bool needs_mask = note.needs_mask;
    pipe.full[1][stage].wait(phase);
    if constexpr (kHoldsBoth) multiply_rows(d_scores, pipe.own_valuewide(), pipe.valuewide[stage], place);
    wgmma_wait<kHoldsBoth>(scores);
    if (needs_mask) [[unlikely]] {
      if constexpr (kHoldsBoth) wgmma_wait(d_scores);
      mask_scores(scores, problem.feed.schedule, work, place.first_row, note.first_row + place.first_column,
                  note.tags + place.first_column);
    }
    for_each_pair<0>(note, place, [&](int i, float2 log2_sum_exp) {
      scores[i] = fast_exp2(fmaf(scores[i], problem.scale_log2, -log2_sum_exp.x));
      scores[i + 1] = fast_exp2(fmaf(scores[i + 1], problem.scale_log2, -log2_sum_exp.y));
      packed[i / 8].word[i / 2 % 4] = pack<Element>(scores[i], scores[i + 1]);
    });

    constexpr bool kValuesGoEarly = kOwnsKeys && !kSharesRows;
    if constexpr (!kHoldsBoth) multiply_rows(d_scores, pipe.own_valuewide(), pipe.valuewide[stage], place);
    if constexpr (kValuesGoEarly) accumulate(gradients.valuewide, packed, valuewide);
    if constexpr (kOwnsKeys && kSharesRows) swap_out(shared.swaps[stage][1], packed, place);
    wgmma_wait<kValuesGoEarly>(d_scores);
    for_each_pair<1>(note, place, [&](int i, float2 delta) {
      const float2 weights = kHoldsBoth ? float2{scores[i], scores[i + 1]} : unpack<Element>(packed[i / 8].word[i / 2 % 4]);
      d_scores[i] = weights.x * (d_scores[i] - delta.x);
      d_scores[i + 1] = weights.y * (d_scores[i + 1] - delta.y);
    });
    if constexpr (kValuesGoEarly) wgmma_wait(gradients.valuewide);
    if constexpr (!(kOwnsKeys && kSharesRows)) Pipe::release(pipe.empty[1][stage]);
#pragma unroll
    for (int step = 0; step < kScoreSteps; ++step) packed[step] = to_fragment<Element>(d_scores + 8 * step);

    if constexpr (kSwaps) swap_out(shared.swaps[stage][0], packed, place);
    if constexpr (!kSharesRows) accumulate(gradients.keywide, packed, keywide);
    const int first_query = note.first_row, head = note.head;
    if constexpr (kSwaps) {
      fence_async_proxy();
      Pipe::release(pipe.swapped[stage]);
      pipe.swapped[stage].wait(phase);
    }
    if constexpr (kSharesRows) {
      accumulate(gradients.keywide, summed_over_columns(shared.swaps[stage][0].at()), keywide);
      if constexpr (kOwnsKeys) {
        accumulate(gradients.valuewide, summed_over_columns(shared.swaps[stage][1].at()), valuewide);
        wgmma_wait(gradients.valuewide);
        Pipe::release(pipe.empty[1][stage]);
      }
    }
    wgmma_wait(gradients.keywide);
    Pipe::release(pipe.empty[0][stage]);
    if constexpr (kAddsToQueries) add_to_queries(problem, shared, work, place, first_query, head);
  }

  // Starts product = own rows . streamed rows.
  template <class Own, class Other>
  static __device__ void multiply_rows(Scores& product, const Own& own, const Other& other, const Place& place) {
    const auto left = summed_over_columns(own.at(kSharesRows ? 0 : 64 * place.warpgroup));
    const auto right = summed_over_columns(other.at(place.first_column));
    cute::warpgroup_arrive();
#pragma unroll
    for (int step = 0; step < 4 * Own::kSlabs; ++step) {
      wgmma<Element>(product, left + step_offset(step, kOwnRows), right + step_offset(step, kOtherRows), step > 0);
    }
    wgmma_commit();
  }

  // Starts gradient += weights * streamed rows, with the weights in registers or in a swap tile.
  template <int kFloats, class Weights>
  static __device__ void accumulate(float (&gradient)[kFloats], const Weights& weights, Operand<Major::MN> rows) {
    wgmma_begin(gradient);
#pragma unroll
    for (int step = 0; step < kOtherRows / 16; ++step) {
      if constexpr (kSharesRows) {
        wgmma<Element>(gradient, weights + step_offset(step, kOwnRows), rows + 16 * step * kSlabBytes);
      } else {
        wgmma<Element>(gradient, weights[step], rows + 16 * step * kSlabBytes);
      }
    }
    wgmma_commit();
  }

  // Calls body(i, statistic) for elements i and i + 1. Statistics belong to queries, which may be rows or columns.
  template <int kWhich, class Body>
  static __device__ void for_each_pair(const typename Pipe::Note& note, const Place& place, Body body) {
#pragma unroll
    for (int i = 0; i < kScoreColumns / 2; i += 4) {
      if constexpr (kOwnsKeys) {
        const float2 pair =
            reinterpret_cast<const float2&>(note.statistics[kWhich][place.first_column + column_of(i) + lane_column()]);
        body(i, pair);
        body(i + 2, pair);
      } else {
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          const float own = kWhich == 0 ? place.own_statistics[half].x : place.own_statistics[half].y;
          body(i + 2 * half, float2{own, own});
        }
      }
    }
  }

  static __device__ void swap_out(SwapTile& tile, const Packed& packed, const Place& place) {
#pragma unroll
    for (int step = 0; step < kScoreSteps; ++step) {
      store_matrices(tile.at(place.first_row) + fragment_offset(0, place.first_column / 16 + step), packed[step]);
    }
  }

  // dQ += dS^T K. Each warpgroup takes half of the columns. With three slabs, that is one of the first two and
  // half of the last.
  static __device__ void add_to_queries(const Problem& problem, Shared& shared, const Work& work, const Place& place,
                                        int first_query, int head) {
    constexpr int kColumns = Shape::kDim / 2, kSlabStride = kOwnRows * kSlabBytes;
    constexpr bool kUneven = kColumns % kSlabColumns != 0;
    const int first_slab = place.warpgroup * (kColumns / kSlabColumns);
    const int to_second_slab = kUneven ? (2 - first_slab) * kSlabStride + place.warpgroup * kSlabBytes / 2 : kSlabStride;
    const auto left = summed_over_rows(shared.swaps[place.cursor.stage][0].at(), 0);
    const auto right = summed_over_rows(shared.pipe.own_keywide().at(0, first_slab), to_second_slab);
    float sums[kColumns / 2];
    cute::warpgroup_arrive();
#pragma unroll
    for (int step = 0; step < kOwnRows / 16; ++step) {
      wgmma<Element>(sums, left + 16 * step * kSlabBytes, right + 16 * step * kSlabBytes, step > 0);
    }
    wgmma_commit();

    const int row = first_query + place.first_row % 64 + lane_row(), rows_left = work.other.length - row;
    float4* const target =
        sum_group(problem.dq_sums, head, Shape::kDim / 16, 0, problem.query_tokens, work.other.start + row) + lane_index() % 4;
    wgmma_wait(sums);
#pragma unroll
    for (int own = 0; own < kColumns / 16; ++own) {
      const int group = kUneven && own >= 4 ? 4 + own + 2 * place.warpgroup : 4 * first_slab + own;
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const float* four = sums + 8 * own + 2 * half;
        add_if(8 * half < rows_left, target + (int64_t{group} * problem.query_tokens + 8 * half) * 4,
               {four[0], four[1], four[4], four[5]});
      }
    }
  }
};

template <Pass kPass>
void launch_backward_pass(const BackwardParams& params, cudaStream_t stream) {
  constexpr bool kOwnsQueries = kPass == Pass::kQueries, kAddsToQueries = kPass == Pass::kAll;
  with_pass_shape<true, kOwnsQueries>(params, [&]<class Shape>(Shape) {
    const int streamed_bytes = 2 * (params.k.width() + params.v.width()) + (kAddsToQueries ? 4 * Shape::kDim : 0);
    Feed feed = make_feed<Shape>(params, &params.d_out, streamed_bytes);
    feed.other_statistics[0] = params.log2_sum_exp;
    feed.other_statistics[1] = params.delta;
    const Matrix& keywide = kOwnsQueries ? params.dq : params.dk;
    feed.fills[0] = zero_fill(keywide.nope);
    feed.fills[1] = zero_fill(keywide.rope);
    if (!kOwnsQueries) feed.fills[2] = zero_fill(params.dv.nope);
    launch_pass<Backward<Shape, kAddsToQueries>>(
        {params.softmax_scale, params.softmax_scale * kLog2E, params.log2_sum_exp, params.delta, keywide, params.dv,
         params.dq_sums, params.q.nope.tokens, feed},
        stream);
  });
}

}  // namespace jax_mla::prefill
