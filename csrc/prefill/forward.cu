// The forward pass. Two warpgroups own 64 queries each and take turns on the tensor cores: one computes its
// next scores and its last tile's values while the other does its softmax. The turns run on from one item
// into the next, so storing a result overlaps with products too.
#include "common/softmax.cuh"
#include "common/wgmma.cuh"
#include "prefill/pass.cuh"

namespace jax_mla::prefill {
namespace {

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
  using Output = float[Shape::kDimV / 2];

  struct Problem {
    float scale, scale_log2;
    const float* sink;
    Matrix out;
    float* lse;
    float* max_logits;
    LoadParams loads;
  };

  struct Shared {
    Pipe pipe;
    StagingAtom staging[kMathWarps];
    // Each thread's largest scores. Seldom wanted, and so not worth registers.
    float2 largest[kMathThreads];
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
    int tiles_left = take_queries(queries, pipe, item, warp);
    if (tiles_left == 0) return;
    if (warpgroup == 1) signal_threads(kFirstTurnBarrier, kMathThreads);
    // The first turn has no values and the last no keys. Their products run on whatever is there, unused.
    bool has_values = false, first_keys = true, first_values = true;
    while (true) {
      const bool has_keys = tiles_left > 0;
      if (has_keys) pipe.full[0][keys.stage].wait(keys.phase);
      if (has_values) pipe.full[1][values.stage].wait(values.phase);
      const auto& info = pipe.infos[keys.stage];
      const bool needs_mask = has_keys && info.needs_mask;

      Scores scores;
      const auto resident_queries = summed_over_columns(pipe.own_keywide().at(64 * warpgroup));
      const auto key_tile = summed_over_columns(pipe.keywide[keys.stage].at());
      const auto value_tile = summed_over_rows(pipe.valuewide[values.stage].at(), kKeys * kSlabBytes);
      sync_threads(kFirstTurnBarrier + warpgroup, kMathThreads);
      wgmma_begin(output);
      multiply_keys(scores, queries, resident_queries, key_tile);
#pragma unroll
      for (int step = 0; step < kKeySteps; ++step) {
        // Handing over a little early hides the other warpgroup's start.
        if (step == kKeySteps - 2) signal_threads(kFirstTurnBarrier + 1 - warpgroup, kMathThreads);
        wgmma<Element>(output, weights[step], value_tile + 16 * step * kSlabBytes, step > 0 || !first_values);
      }
      wgmma_commit();
      wgmma_wait<1>(scores);
      if (!needs_mask) pipe.empty[0][keys.stage].arrive_as_warp();
      if (kRegisterSlabs < kSlabs && tiles_left == 1) pipe.own_empty.arrive_as_warp();
      wgmma_wait(output);
      if (has_values) {
        pipe.empty[1][values.stage].arrive_as_warp();
        values.advance();
      }
      if (needs_mask) [[unlikely]] {
        mask_scores(scores, problem.loads.schedule, pipe.work(item), 16 * warp, info.first_row, info.tags);
        pipe.empty[0][keys.stage].arrive_as_warp();
      }
      keys.advance();

      if (first_keys) [[unlikely]] {
        if (has_values) store_result(problem, shared, pipe.work(item - 1), output, softmax, warp);
        if (!has_keys) return;
        softmax = {};
      }
      if (problem.max_logits != nullptr) [[unlikely]]
        track_largest(shared, scores, first_keys, warp);
      const float2 rescale = softmax.update<Element>(scores, weights, problem.scale_log2, first_keys);
      if (!first_keys) rescale_rows(output, rescale);

      has_values = true;
      first_values = first_keys;
      first_keys = --tiles_left == 0;
      if (first_keys) [[unlikely]]
        tiles_left = take_queries(queries, pipe, ++item, warp);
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
    if (kRegisterSlabs == kSlabs) pipe.own_empty.arrive_as_warp();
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

  static __device__ void track_largest(Shared& shared, const Scores& scores, bool first, int warp) {
    float2& largest = shared.largest[warp * kWarpThreads + lane_index()];
    const float2 before = first ? float2{-INFINITY, -INFINITY} : largest;
    largest = {fmaxf(before.x, largest_of(scores, 0)), fmaxf(before.y, largest_of(scores, 1))};
  }

  static __device__ void store_result(const Problem& problem, Shared& shared, const Work& work,
                                      const Output& output, OnlineSoftmax& softmax, int warp) {
    if (work.invalid) softmax.invalidate();
    const float sink = problem.sink == nullptr ? -INFINITY : __ldg(problem.sink + work.head);
    float factors[2];
    int rows[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const RowTotal total = softmax.total(half);
      rows[half] = work.row_index(16 * warp + 8 * half + lane_row(), problem.loads.own_heads);
      factors[half] = total.normaliser() * sink_factor(sink, total.log2_sum_exp());
      const bool leads = rows[half] >= 0 && lane_column() == 0;
      if (leads) problem.lse[rows[half]] = total.log2_sum_exp() * kLn2;
      if (problem.max_logits != nullptr) [[unlikely]] {
        const float2 own = shared.largest[warp * kWarpThreads + lane_index()];
        const float largest = row_max(half ? own.y : own.x) * problem.scale;
        if (leads) problem.max_logits[rows[half]] = isnan(total.sum) ? NAN : largest;
      }
    }
    store_tile<Element>(problem.out, output, factors, rows, 0, shared.staging[warp]);
  }
};

}  // namespace

void launch_forward(const ForwardParams& params, Stream stream) {
  with_pass_shape<false, true>(params, [&]<class Shape>(Shape) {
    LoadParams loads = make_load_params<Shape>(params, nullptr, 2 * (params.k.width() + params.v.width()));
    loads.fills[0] = zero_fill(params.out.nope);
    loads.fills[1] = {params.lse, loads.own_heads, -INFINITY};
    if (params.max_logits != nullptr) loads.fills[2] = {params.max_logits, loads.own_heads, -INFINITY};
    launch_pass<Forward<Shape>>({params.softmax_scale, params.softmax_scale * kLog2E, params.sink, params.out,
                                 params.lse, params.max_logits, loads},
                                stream);
  });
}

}  // namespace jax_mla::prefill
