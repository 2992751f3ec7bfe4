// The backward pass on Hopper, for dims up to 192/128. One pass, which owns keys, finds all three gradients.
//
// Each warpgroup takes 64 of the keys, and P and dS stay in its registers. dQ sums over all 128, so they also
// swap dS through shared memory.
#include "prefill/sm90/kernel.cuh"
#include "prefill/sm90/products.cuh"
#include "prefill/sm90/query_sums.cuh"

namespace jax_mla::prefill::sm90 {
namespace {

template <class Shape_>
struct Backward {
  using Shape = Shape_;
  using Element = typename Shape::Element;
  using Pipe = Pipeline<Shape>;
  using Cursor = typename Pipe::Cursor;
  using Problem = FusedProblem;
  static constexpr int kQueries = Shape::kOtherRows;
  // Whether there are registers for the scores and dP at the same time.
  static constexpr bool kHoldsBoth = Shape::kDim + Shape::kDimV <= 256;

  using Scores = float[kQueries / 2];
  using Packed = Fragment[kQueries / 16];
  using Part = QueryPart<Element, Shape::kDim>;

  struct Shared {
    Tile<Shape::kOwnRows, kQueries> swaps[2];  // dS of each stage.
    [[no_unique_address]] Pipe pipe;           // What follows must start in its padding.
    Handoff<Shape::kDim> handoff;
    Barrier swapped[2];

    __device__ void init() {
      handoff.init();
      for (Barrier& barrier : swapped) barrier.init(kMathWarps);
    }
  };

  struct Gradients {
    float keys[Shape::kDim / 2], values[Shape::kDimV / 2];
  };

  // The first warpgroup runs half a tile ahead, and so finds its part of dQ one tile late. It stores an
  // item's gradients while the second finishes the last tile, and starts the next item while the second
  // stores.
  static __device__ void run(const Problem& problem, Shared& shared, int warp) {
    Pipe& pipe = shared.pipe;
    const int warpgroup = warp / 4, lag = 1 - warpgroup;
    unsigned started = 0;  // Tiles of all items.
    for (int item = 0;; ++item) {
      pipe.own_full.wait(item & 1);
      const Work& work = pipe.work(item);
      const int tiles = warp_uniform(work.tiles) * problem.loads.group;
      if (tiles == 0) return;
      Gradients gradients = {};
#pragma unroll 1
      for (int tile = 0; tile <= tiles; ++tile) {
        const unsigned due = started - lag;
        const Cursor swap = cursor_at(due);
        const bool has_part = tile >= lag && tile - lag < tiles;
        Part part(shared.handoff, warpgroup, due & 1);
        const auto await_part = [&] {
          if (!has_part) return;
          shared.swapped[swap.stage].wait(swap.phase);
          part.await_plan();
        };
        if (tile < tiles) [[likely]] {
          add_tile(gradients, problem, shared, work, warp, {started++, tile, tiles}, await_part);
        } else {
          shared.handoff.publish_if(tile > lag, warpgroup);
          // The swap tile that comes next is idle once this warpgroup's last part is staged.
          shared.handoff.staged[warpgroup].wait(~due & 1);
          store_gradients(gradients, problem, shared, work, warp, started);
          await_part();
        }
        if (!has_part) continue;
        part.compute(problem, shared.swaps[swap.stage], pipe.own_keywide(),
                     [&] { pipe.own_empty.arrive_if(tile - lag + 1 == tiles && lane_index() == 0); });
      }
      shared.handoff.publish_if(lag, warpgroup);
    }
  }

  static __device__ void run_spare(const Problem& problem, Shared& shared, int spare) {
    Adder<Shape>(problem, shared.handoff, spare).run(shared.pipe);
  }

 private:
  struct Progress {
    unsigned overall;
    int in_item, item_tiles;
  };

  static __device__ Cursor cursor_at(unsigned tile) { return {int(tile % 2), int(tile / 2 % 2)}; }

  // A warpgroup's chain of steps bounds the speed. So whatever can, goes between the start of a product and
  // the wait for it, as `meanwhile` does.
  template <class Meanwhile>
  static __device__ void add_tile(Gradients& gradients, const Problem& problem, Shared& shared,
                                  const Work& work, int warp, Progress tile, Meanwhile meanwhile) {
    Pipe& pipe = shared.pipe;
    const auto [stage, phase] = cursor_at(tile.overall);
    const int warpgroup = warp / 4, lag = 1 - warpgroup;
    const auto& info = pipe.infos[stage];
    Scores scores, d_scores;
    const auto start_d_scores = [&] {
      pipe.full[1][stage].wait(phase);
      multiply_rows<Element>(d_scores, pipe.own_valuewide(), 64 * warpgroup, pipe.valuewide[stage]);
    };

    pipe.full[0][stage].wait(phase);
    multiply_rows<Element>(scores, pipe.own_keywide(), 64 * warpgroup, pipe.keywide[stage]);
    const bool needs_mask = info.needs_mask;
    shared.handoff.publish_if(tile.in_item > lag, warpgroup);
    MaskBits<kQueries> bits;
    if (needs_mask) [[unlikely]]
      bits.load(problem.loads.schedule, work, 16 * warp, info.first_row);
    if constexpr (kHoldsBoth) start_d_scores();
    if (needs_mask) [[unlikely]]
      bits.derive(problem.loads.schedule, work, 16 * warp, info.first_row, info.tags);

    wgmma_wait<kHoldsBoth>(scores);
    if (needs_mask) [[unlikely]]
      bits.apply(scores, 0);
    const Statistics<Shape> statistics = {};
    Packed packed;
    statistics.find_weights(scores, packed, problem.scale_log2, info, 0);
    // Otherwise the rounding is put off, and the scores keep the registers that dP needs.
#pragma unroll
    for (int i = 0; i < kQueries / 4; ++i) asm volatile("" : "+r"(packed[i / 4].word[i % 4]));
    if constexpr (!kHoldsBoth) start_d_scores();
    accumulate<Element>(gradients.values, packed, pipe.valuewide[stage]);
    // After this, the other warpgroup has also finished with the swap tile that this one is about to write.
    if (lag && tile.in_item > 0) shared.swapped[stage ^ 1].wait(cursor_at(tile.overall - 1).phase);

    wgmma_wait<1>(d_scores);
    const auto weights = [&](int i) {
      return kHoldsBoth ? float2{scores[i], scores[i + 1]} : rounded_pair<Element>(packed, i);
    };
    statistics.find_score_gradients(d_scores, weights, info, 0);
    wgmma_wait(gradients.values);
    to_fragments<Element>(packed, d_scores);

    accumulate<Element>(gradients.keys, packed, pipe.keywide[stage]);
#pragma unroll
    for (int step = 0; step < kQueries / 16; ++step)
      store_matrices(shared.swaps[stage].at(16 * warp) + fragment_offset(0, step), packed[step]);
    pipe.empty[1][stage].arrive_as_warp();
    pipe.own_values_free.arrive_if(tile.in_item + 1 == tile.item_tiles && lane_index() == 0);
    fence_async_proxy();
    shared.swapped[stage].arrive_as_warp();
    meanwhile();
    wgmma_wait(gradients.keys);
    pipe.empty[0][stage].arrive_as_warp();
  }

  static __device__ void store_gradients(const Gradients& gradients, const Problem& problem, Shared& shared,
                                         const Work& work, int warp, unsigned next_tile) {
    report_non_finite(problem.loads, gradients.keys);
    report_non_finite(problem.loads, gradients.values);
    auto& staging = reinterpret_cast<StagingAtom&>(shared.swaps[next_tile % 2].bytes[16 * warp * kSlabBytes]);
    const auto row = [&](int half) {
      return work.row_index(16 * warp + 8 * half + lane_row(), problem.loads.own_heads);
    };
    const int rows[2] = {row(0), row(1)};
    store_tile<Element>(problem.keywide_gradient, gradients.keys, {problem.scale, problem.scale}, rows, 0,
                        staging);
    store_tile<Element>(problem.valuewide_gradient, gradients.values, {1.f, 1.f}, rows, 0, staging);
  }
};

}  // namespace

void launch_backward(const BackwardParams& params, Stream stream) {
  with_pass_shape<true, false, true>(params, [&]<class Shape>(Shape) {
    if constexpr (Shape::kDim == kMaxDim) {
      launch_wide_backward(params, stream);
    } else {
      launch_math<Backward<Shape>>(params, stream, FusedProblem::count_counters(params));
    }
  });
}

}  // namespace jax_mla::prefill::sm90
