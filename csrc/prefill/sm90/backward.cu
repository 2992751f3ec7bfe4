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
  using Adder = sm90::Adder<Shape>;
  static constexpr int kQueries = Shape::kOtherRows;
  // Whether there are registers for the scores and dP at the same time.
  static constexpr bool kHoldsBoth = Shape::kDim + Shape::kDimV <= 256;

  // Left alone, the warpgroups fall into step, and leave the tensor cores idle while both exponentiate. So
  // each starts a tile only when the other has got this far. The best point was measured for each dim.
  enum class Handover { kAfterScores, kAfterValues, kAfterKeys };
  static constexpr Handover kHandover = kHoldsBoth ? Handover::kAfterScores : Handover::kAfterKeys;

  enum NamedBarrier {
    kFirstTurnBarrier = 1,  // One for each warpgroup: it may start a tile.
  };

  using Scores = float[kQueries / 2];
  using Packed = Fragment[kQueries / 16];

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
    if (warpgroup == 1) signal_threads(kFirstTurnBarrier, kMathThreads);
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
        if (tile < tiles) [[likely]] {
          add_tile(gradients, problem, shared, work, warp, started++, lag && tile > 0);
        } else {
          // The swap tile that comes next is idle once this warpgroup's last part is staged.
          shared.handoff.staged[warpgroup].wait(~due & 1);
          store_gradients(gradients, problem, shared, work, warp, started);
        }
        if (tile < lag || tile - lag == tiles) continue;
        const Cursor swap = cursor_at(due);
        shared.swapped[swap.stage].wait(swap.phase);
        QueryPart<Element, Shape::kDim> part(shared.handoff, warpgroup, due & 1);
        part.multiply(shared.swaps[swap.stage], pipe.own_keywide());
        if (tile - lag + 1 == tiles) pipe.own_empty.arrive_as_warp();
        part.hand_over(problem);
      }
    }
  }

 private:
  static __device__ Cursor cursor_at(unsigned tile) { return {int(tile % 2), int(tile / 2 % 2)}; }

  // `owes` says that this warpgroup's part of dQ is outstanding for the tile before.
  static __device__ void add_tile(Gradients& gradients, const Problem& problem, Shared& shared,
                                  const Work& work, int warp, unsigned tile, bool owes) {
    Pipe& pipe = shared.pipe;
    const auto [stage, phase] = cursor_at(tile);
    const int warpgroup = warp / 4;
    const auto& info = pipe.infos[stage];
    const auto hand_over_if = [&](Handover point) {
      if (point == kHandover) signal_threads(kFirstTurnBarrier + 1 - warpgroup, kMathThreads);
    };
    Scores scores, d_scores;
    const auto start_d_scores = [&] {
      multiply_rows<Element>(d_scores, pipe.own_valuewide(), 64 * warpgroup, pipe.valuewide[stage]);
    };

    pipe.full[0][stage].wait(phase);
    const bool needs_mask = info.needs_mask;
    MaskBits<kQueries> bits;
    if (needs_mask) [[unlikely]]
      bits.load(problem.loads.schedule, work, 16 * warp, info.first_row);
    sync_threads(kFirstTurnBarrier + warpgroup, kMathThreads);
    multiply_rows<Element>(scores, pipe.own_keywide(), 64 * warpgroup, pipe.keywide[stage]);
    pipe.full[1][stage].wait(phase);
    if constexpr (kHoldsBoth) start_d_scores();
    hand_over_if(Handover::kAfterScores);

    wgmma_wait<kHoldsBoth>(scores);
    if (needs_mask) [[unlikely]] {
      if constexpr (kHoldsBoth) wgmma_wait(d_scores);
      mask_scores(scores, problem.loads.schedule, work, 16 * warp, info.first_row, info.tags, bits);
    }
    const Statistics<Shape> statistics = {};
    Packed packed;
    statistics.find_weights(scores, packed, problem.scale_log2, info, 0);

    if constexpr (!kHoldsBoth) start_d_scores();
    accumulate<Element>(gradients.values, packed, pipe.valuewide[stage]);
    hand_over_if(Handover::kAfterValues);
    // After this, the other warpgroup has also finished with the swap tile that this one is about to write.
    if (owes) shared.swapped[stage ^ 1].wait(cursor_at(tile - 1).phase);

    wgmma_wait<1>(d_scores);
    const auto weights = [&](int i) {
      return kHoldsBoth ? float2{scores[i], scores[i + 1]} : rounded_pair<Element>(packed, i);
    };
    statistics.find_score_gradients(d_scores, weights, info, 0);
    wgmma_wait(gradients.values);
    pipe.empty[1][stage].arrive_as_warp();
    to_fragments<Element>(packed, d_scores);

#pragma unroll
    for (int step = 0; step < kQueries / 16; ++step)
      store_matrices(shared.swaps[stage].at(16 * warp) + fragment_offset(0, step), packed[step]);
    accumulate<Element>(gradients.keys, packed, pipe.keywide[stage]);
    hand_over_if(Handover::kAfterKeys);
    fence_async_proxy();
    shared.swapped[stage].arrive_as_warp();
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
