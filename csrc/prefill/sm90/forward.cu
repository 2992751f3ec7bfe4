// The forward pass. Two warpgroups own 64 queries each and take turns on the tensor cores: one computes its
// next scores and its last tile's values while the other does its softmax. The turns run on from one item
// into the next, and TMA stores a result while the next item runs.
#include "common/wgmma.cuh"
#include "prefill/forward.cuh"
#include "prefill/sm90/kernel.cuh"

namespace jax_mla::prefill::sm90 {
namespace {

// Scales and rounds a warp's accumulator into a tile, from `first_row` on.
template <class Element, class TileType, int kFloats>
__device__ inline void stage_rows(TileType& tile, int first_row, const float (&values)[kFloats],
                                  const float (&factors)[2]) {
#pragma unroll
  for (int step = 0; step < kFloats / 8; ++step) {
    float scaled[8];
#pragma unroll
    for (int i = 0; i < 8; ++i) scaled[i] = values[8 * step + i] * factors[half_of(i)];
    store_matrices(tile.at(first_row, step / 4) + fragment_offset(0, step % 4), to_fragment<Element>(scaled));
  }
}

template <class Shape_>
struct Forward {
  using Shape = Shape_;
  using Element = typename Shape::Element;
  using Pipe = Pipeline<Shape>;
  static constexpr int kKeys = Shape::kOtherRows, kKeySteps = kKeys / 16;
  static constexpr int kSlabs = Shape::kDim / kSlabColumns;
  // Queries in registers spare shared memory, and if all are there, the next ones can load early.
  static constexpr int kRegisterSlabs = Shape::kDimV > 128 ? 2 : kSlabs;

  enum NamedBarrier {
    kFirstTurnBarrier = 1,  // One for each warpgroup: the tensor cores are its.
  };

  using Queries = Fragment[kRegisterSlabs][4];
  using Scores = float[kKeys / 2];
  using Weights = Fragment[kKeySteps];
  using Result = Tile<Shape::kOwnRows, Shape::kDimV>;
  using Output = float[Shape::kDimV / 2];

  // Once the next queries are in registers, a result leaves through their tile, while the warps go on.
  static constexpr bool kStoresByTma = kRegisterSlabs == kSlabs;

  struct Problem : ForwardProblem<MatrixReader> {
    MatrixReader results;

    Problem(Shape shape, const ForwardParams& params)
        : ForwardProblem(shape, params), results(params.out, Shape::kOwnRows) {}
  };

  struct Shared {
    Pipe pipe;
    StagingAtom staging[kMathWarps];
    float2 largest[kMathThreads];
    Barrier
        tile_used;  // The math warps have taken an item's queries, and left the result before in their place.

    __device__ void init() { tile_used.init(kMathWarps); }
  };

  static __device__ void run(const Problem& problem, Shared& shared, int warp) {
    Pipe& pipe = shared.pipe;
    const int warpgroup = warp / 4;
    Queries queries;
    Weights weights = {};
    Output output = {};
    OnlineSoftmax softmax;
    typename Pipe::Cursor keys, values;

    int item = 0;
    int tiles = take_queries(queries, pipe, item, warp);
    if (kStoresByTma) shared.tile_used.arrive_as_warp();
    if (tiles == 0) return;
    if (warpgroup == 1) signal_threads(kFirstTurnBarrier, kMathThreads);
    // The first turn has no values and the last no keys. Their products run on whatever is there, unused.
    for (int key_tile = 0, value_tile = 0, wary_tiles = 0;;) {
      const bool first_keys = key_tile == 0, has_keys = tiles > 0, has_values = item > 0 || !first_keys;
      if (has_keys) pipe.full[0][keys.stage].wait(keys.phase);
      Scores scores;
      const auto resident_queries = summed_over_columns(pipe.own_keywide().at(64 * warpgroup));
      const auto key_rows = summed_over_columns(pipe.keywide[keys.stage].at());
      const auto value_rows = summed_over_rows(pipe.valuewide[values.stage].at(), kKeys * kSlabBytes);
      sync_threads(kFirstTurnBarrier + warpgroup, kMathThreads);
      cute::warpgroup_arrive();
      multiply_keys(scores, queries, resident_queries, key_rows);
      // A warpgroup's chain of steps bounds the speed, so whatever can, waits until a product is running.
      const auto& info = pipe.infos[keys.stage];
      const bool needs_mask = has_keys && info.needs_mask;
      MaskBits<kKeys> bits;
      if (needs_mask) [[unlikely]]
        bits.load(problem.loads.schedule, pipe.work(item), 16 * warp, info.first_row);
      if (has_values) pipe.full[1][values.stage].wait(values.phase);
      wgmma_begin(output);
#pragma unroll
      for (int step = 0; step < kKeySteps; ++step) {
        // Handing over a little early hides the other warpgroup's start.
        if (step == kKeySteps - 2) signal_threads(kFirstTurnBarrier + 1 - warpgroup, kMathThreads);
        wgmma<Element>(output, weights[step], value_rows + 16 * step * kSlabBytes,
                       step > 0 || value_tile > 0);
      }
      wgmma_commit();
      if (needs_mask) [[unlikely]]
        bits.derive(problem.loads.schedule, pipe.work(item), 16 * warp, info.first_row, info.tags);
      wgmma_wait<1>(scores);
      pipe.empty[0][keys.stage].arrive_as_warp();
      if (needs_mask) [[unlikely]]
        bits.apply(scores, 0);
      if (kRegisterSlabs < kSlabs && key_tile + 1 == tiles) pipe.own_empty.arrive_as_warp();
      // The value product is still running, so this takes no time. It does take power, which is why it is not
      // always done.
      const bool knows_maxima = first_keys || wary_tiles > 0;
      float2 maxima;
      if (knows_maxima) maxima = row_maxima(scores);
      wgmma_wait(output);
      if (has_values) {
        pipe.empty[1][values.stage].arrive_as_warp();
        values.advance();
      }
      keys.advance();

      float2& largest = shared.largest[warp * kWarpThreads + lane_index()];
      if (first_keys) [[unlikely]] {
        if (item > 0) store_result(problem, shared, pipe.work(item - 1), output, softmax, largest, warp);
        if (!has_keys) return;
        softmax = {};
      }
      problem.track_largest(largest, scores, first_keys);
      if (first_keys || wary_tiles > 0 || !softmax.attempt<Element>(scores, weights, problem.scale_log2))
          [[unlikely]] {
        if (!knows_maxima) maxima = row_maxima(scores);
        const float2 rescale = softmax.update<Element>(scores, weights, problem.scale_log2, maxima);
        if (!first_keys) rescale_rows(output, rescale);
        // A row's first keys give a factor of zero, and say nothing of the logits.
        const float least = fminf(rescale.x, rescale.y);
        wary_tiles =
            __any_sync(kAllLanes, (least > 0.f) & (least < 1.f)) ? kWaryTiles : max(wary_tiles - 1, 0);
      }

      value_tile = key_tile++;
      if (key_tile == tiles) [[unlikely]] {
        key_tile = 0;
        tiles = take_queries(queries, pipe, ++item, warp);
      }
    }
  }

  // Returns the item's number of tiles.
  static __device__ int take_queries(Queries& queries, Pipe& pipe, int item, int warp) {
    pipe.own_full.wait(item & 1);
#pragma unroll
    for (int slab = 0; slab < kRegisterSlabs; ++slab) {
#pragma unroll
      for (int step = 0; step < 4; ++step) {
        queries[slab][step] =
            load_matrices(pipe.own_keywide().at(16 * warp, slab) + fragment_offset(0, step));
      }
    }
    const int tiles = warp_uniform(pipe.work(item).tiles);
    return tiles;
  }

  static __device__ void multiply_keys(Scores& scores, const Queries& queries, Operand<Major::K> left,
                                       Operand<Major::K> right) {
#pragma unroll
    for (int step = 0; step < 4 * kSlabs; ++step) {
      if (step < 4 * kRegisterSlabs) {
        wgmma<Element>(scores, queries[step / 4][step % 4], right + step_offset(step, kKeys), step > 0);
      } else {
        wgmma<Element>(scores, left + step_offset(step, Shape::kOwnRows), right + step_offset(step, kKeys));
      }
    }
    wgmma_commit();
  }

  static __device__ void store_result(const Problem& problem, Shared& shared, const Work& work,
                                      const Output& output, OnlineSoftmax& softmax, const float2& largest,
                                      int warp) {
    report_non_finite(problem.loads, output);
    problem.finish_rows_with(work, 16 * warp, softmax, largest, [&](const float (&factors)[2]) {
      if constexpr (kStoresByTma) {
        auto& tile = shared.pipe.own_keywide();
        stage_rows<Element>(tile, 16 * warp, output, factors);
        fence_async_proxy();
        shared.tile_used.arrive_as_warp();
      } else {
        const auto row = [&](int half) {
          return work.row_index(16 * warp + 8 * half + lane_row(), problem.loads.own_heads);
        };
        store_tile<Element>(problem.out, output, factors, {row(0), row(1)}, 0, shared.staging[warp]);
      }
    });
  }

  // Hands each item's result to TMA, and then frees the tile in the math warps' stead.
  static __device__ void run_spare(const Problem& problem, Shared& shared, int spare) {
    if (!kStoresByTma || spare > 0) return;
    Pipe& pipe = shared.pipe;
    for (int item = 0;; ++item) {
      shared.tile_used.wait(item & 1);
      const bool is_done = pipe.work(item).tiles == 0;
      const Work& before = pipe.work(item - 1);
      if (item > 0 && elect_one()) {
        problem.results.write(reinterpret_cast<Result&>(pipe.own), before.own, before.first_row, before.head);
        cute::tma_store_arrive();
        cute::tma_store_wait<0>();
      }
      __syncwarp();
      pipe.own_empty.arrive_if(lane_index() < kMathWarps);
      if (is_done) return;
    }
  }
};

}  // namespace

void launch_forward(const ForwardParams& params, Stream stream) {
  with_pass_shape<false, true, true>(
      params, [&]<class Shape>(Shape) { launch_math<Forward<Shape>>(params, stream); });
}

}  // namespace jax_mla::prefill::sm90
