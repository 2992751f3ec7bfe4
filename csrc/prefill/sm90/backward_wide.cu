// The backward passes on Hopper, for dims of 256.
//
// The registers hold the gradients of only 64 keys. Adding to dQ for so few takes longer than a second pass,
// which owns queries.
#include "prefill/backward.cuh"
#include "prefill/sm90/kernel.cuh"
#include "prefill/sm90/products.cuh"

namespace jax_mla::prefill::sm90 {
namespace {

using Scores = float[32];
using Packed = Fragment[4];
using Gradient = float[kMaxDim / 2];

template <class Problem>
__device__ inline int2 own_rows(const Problem& problem, const Work& work, int first_row) {
  const auto row = [&](int half) {
    return work.row_index(first_row + 8 * half + lane_row(), problem.loads.own_heads);
  };
  return {row(0), row(1)};
}

// The first warpgroup finds P and dV, and the second dP, dS and dK. Each does its arithmetic while the
// other's product runs.
template <class Shape_>
struct KeysPass {
  using Shape = Shape_;
  using Element = typename Shape::Element;
  using Pipe = Pipeline<Shape>;
  using Problem = BackwardProblem<MatrixReader>;

  enum NamedBarrier {
    kFirstWeightsBarrier = 1,  // One for each stage: P is in shared memory.
  };

  struct Shared {
    Pipe pipe;
    Fragment weights[Pipe::kStages][4][kWarpgroupThreads];
    StagingAtom staging[kMathWarps];
  };

  static __device__ void run(const Problem& problem, Shared& shared, int warp) {
    Pipe& pipe = shared.pipe;
    const int role = warp / 4, first_row = warp % 4 * 16;
    typename Pipe::Cursor cursor;
    for (int item = 0;; ++item) {
      pipe.own_full.wait(item & 1);
      const Work& work = pipe.work(item);
      const int tiles = warp_uniform(work.tiles) * problem.loads.group;
      if (tiles == 0) return;
      Gradient gradient = {};
#pragma unroll 1
      for (int left = tiles; left > 0; --left, cursor.advance()) {
        const auto [stage, phase] = cursor;
        const auto streamed = [&](int which) -> auto& {
          return which == 0 ? pipe.keywide[stage] : pipe.valuewide[stage];
        };
        const auto& info = pipe.infos[stage];
        Scores scores;
        pipe.full[role][stage].wait(phase);
        multiply_rows<Element>(scores, role == 0 ? pipe.own_keywide() : pipe.own_valuewide(), 0,
                               streamed(role));
        const bool needs_mask = role == 0 && info.needs_mask;
        MaskBits<Shape::kOtherRows> bits;
        if (needs_mask) [[unlikely]]
          bits.load(problem.loads.schedule, work, first_row, info.first_row);
        pipe.full[1 - role][stage].wait(phase);
        wgmma_wait(scores);
        if (left == 1) pipe.own_empty.arrive_as_warp();
        if (needs_mask) [[unlikely]]
          mask_scores(scores, problem.loads.schedule, work, first_row, info.first_row, info.tags, bits);

        Packed packed;
        const Statistics<Shape> statistics = {};
        const auto swapped = [&](int step) -> Fragment& {
          return shared.weights[stage][step][thread_index() % kWarpgroupThreads];
        };
        if (role == 0) {
          statistics.find_weights(scores, packed, problem.scale_log2, info, 0);
#pragma unroll
          for (int step = 0; step < 4; ++step) swapped(step) = packed[step];
          signal_threads(kFirstWeightsBarrier + stage, kMathThreads);
        } else {
          sync_threads(kFirstWeightsBarrier + stage, kMathThreads);
#pragma unroll
          for (int step = 0; step < 4; ++step) packed[step] = swapped(step);
          statistics.find_score_gradients(
              scores, [&](int i) { return rounded_pair<Element>(packed, i); }, info, 0);
          to_fragments<Element>(packed, scores);
        }
        accumulate<Element>(gradient, packed, streamed(1 - role));
        pipe.empty[role][stage].arrive_as_warp();
        wgmma_wait(gradient);
        pipe.empty[1 - role][stage].arrive_as_warp();
      }

      report_non_finite(problem.loads, gradient);
      const float factor = role == 0 ? 1.f : problem.scale;
      const int2 rows = own_rows(problem, work, first_row);
      store_tile<Element>(role == 0 ? problem.valuewide_gradient : problem.keywide_gradient, gradient,
                          {factor, factor}, {rows.x, rows.y}, 0, shared.staging[warp]);
    }
  }
};

// Each warpgroup takes 64 of the queries, and starts a tile once the other has started its scores and dP.
template <class Shape_>
struct QueriesPass {
  using Shape = Shape_;
  using Element = typename Shape::Element;
  using Pipe = Pipeline<Shape>;
  using Problem = BackwardProblem<MatrixReader>;

  enum NamedBarrier {
    kFirstTurnBarrier = 1,  // One for each warpgroup: it may start a tile.
  };

  struct Shared {
    Pipe pipe;
  };

  static __device__ void run(const Problem& problem, Shared& shared, int warp) {
    Pipe& pipe = shared.pipe;
    const int warpgroup = warp / 4;
    typename Pipe::Cursor cursor;
    if (warpgroup == 1) signal_threads(kFirstTurnBarrier, kMathThreads);
    for (int item = 0;; ++item) {
      pipe.own_full.wait(item & 1);
      const Work& work = pipe.work(item);
      const int tiles = warp_uniform(work.tiles);
      if (tiles == 0) return;
      Statistics<Shape> statistics;
      statistics.load(problem, work, 16 * warp);
      Gradient gradient = {};
#pragma unroll 1
      for (int left = tiles; left > 0; --left, cursor.advance()) {
        const auto& info = pipe.infos[cursor.stage];
        Scores scores, d_scores;
        pipe.full[0][cursor.stage].wait(cursor.phase);
        const bool needs_mask = info.needs_mask;
        MaskBits<Shape::kOtherRows> bits;
        if (needs_mask) [[unlikely]]
          bits.load(problem.loads.schedule, work, 16 * warp, info.first_row);
        sync_threads(kFirstTurnBarrier + warpgroup, kMathThreads);
        multiply_rows<Element>(scores, pipe.own_keywide(), 64 * warpgroup, pipe.keywide[cursor.stage]);
        pipe.full[1][0].wait(Pipe::value_cursor(cursor).phase);
        multiply_rows<Element>(d_scores, pipe.own_valuewide(), 64 * warpgroup, pipe.valuewide[0]);
        signal_threads(kFirstTurnBarrier + 1 - warpgroup, kMathThreads);

        wgmma_wait<1>(scores);
        if (needs_mask) [[unlikely]] {
          wgmma_wait(d_scores);
          mask_scores(scores, problem.loads.schedule, work, 16 * warp, info.first_row, info.tags, bits);
        }
        Packed packed;
        statistics.find_weights(scores, packed, problem.scale_log2, info, 0);
        wgmma_wait(d_scores);
        pipe.empty[1][0].arrive_as_warp();
        statistics.find_score_gradients(
            d_scores, [&](int i) { return float2{scores[i], scores[i + 1]}; }, info, 0);
        to_fragments<Element>(packed, d_scores);
        accumulate<Element>(gradient, packed, pipe.keywide[cursor.stage]);
        wgmma_wait(gradient);
        pipe.empty[0][cursor.stage].arrive_as_warp();
      }

      report_non_finite(problem.loads, gradient);
      // There is no other room for staging than the warp's own queries.
      auto& staging = reinterpret_cast<StagingAtom&>(pipe.own.bytes[16 * warp * kSlabBytes]);
      const int2 rows = own_rows(problem, work, 16 * warp);
      store_tile<Element>(problem.keywide_gradient, gradient, {problem.scale, problem.scale},
                          {rows.x, rows.y}, 0, staging);
      fence_async_proxy();
      pipe.own_empty.arrive_as_warp();
    }
  }
};

}  // namespace

void launch_wide_backward(const BackwardParams& params, Stream stream) {
  with_element(params.element, [&]<class Element>(Element) {
    if (params.pass == Pass::kQueries)
      return launch_math<QueriesPass<PassShape<Element, kMaxDim, kMaxDim, true, true, true>>>(params, stream);
    launch_math<KeysPass<PassShape<Element, kMaxDim, kMaxDim, true, false, true>>>(params, stream);
  });
}

}  // namespace jax_mla::prefill::sm90
