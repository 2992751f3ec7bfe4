// The backward passes with mma.sync.
//
// Warps form a grid of two columns, which divides every product into parts that are close to square, and so
// need the fewest reads of shared memory. Each warp weighs half of the streamed tile. It multiplies that half
// out from its registers, and gets the other from its neighbour, through the swap tile.
#include "prefill/backward.cuh"
#include "prefill/sm80/kernel.cuh"
#include "prefill/sm80/query_sums.cuh"

namespace jax_mla::prefill::sm80 {
namespace {

template <class Shape_, bool kAddsToQueries>
struct Backward {
  using Shape = Shape_;
  using Element = typename Shape::Element;
  using Problem = BackwardProblem<MatrixReader>;
  static constexpr bool kOwnsKeys = !Shape::kOwnsQueries;
  static constexpr int kOwnRows = Shape::kOwnRows, kOtherRows = Shape::kOtherRows;
  static constexpr int kRowTiles = Shape::kDim > 192 ? 1 : 2;
  static constexpr int kWarps = 2 * kOwnRows / (16 * kRowTiles), kThreads = kWarps * kWarpThreads;
  static constexpr int kOtherSteps = kOtherRows / 16, kScoreSteps = kOtherSteps / 2;

  using Scores = float[kRowTiles][8 * kScoreSteps];
  using Weights = Fragment[kRowTiles][kScoreSteps];
  using Swap = Tile<kOwnRows, 2 * kOtherRows>;  // dS, then P.

  struct Shared {
    // At the end, these hold their gradients.
    Tile<kOwnRows, Shape::kDim> keywide;
    Tile<kOwnRows, Shape::kDimV> valuewide;
    StreamedTiles<Shape> streamed;
    Swap swap;
    TileInfo<Shape> info;
    Work work;
  };

  struct Gradients {
    float keywide[kRowTiles][Shape::kDim / 4], valuewide[kRowTiles][Shape::kDimV / 4];
  };

  struct Place {
    int first_row;
    int column;  // Of the grid.
    Statistics<Shape> statistics[kRowTiles];
  };

  static __device__ void run(const Problem& problem, Shared& shared, int warp) {
    const Work& work = shared.work;
    copy_own_tiles(problem, shared);
    TileStream<Shape, kThreads> stream(problem.loads, work);
    // The matrix that is freed first is also used first, which gives each copy the longest to land.
    if (!kOwnsKeys) stream.copy_valuewide(shared.streamed);
    stream.copy_keywide(shared.streamed, shared.info);
    if (kOwnsKeys) stream.copy_valuewide(shared.streamed);

    Place place = {warp / 2 * 16 * kRowTiles, warp % 2};
#pragma unroll
    for (int tile = 0; tile < kRowTiles; ++tile)
      place.statistics[tile].load(problem, work, place.first_row + 16 * tile);
    Gradients gradients = {};
#pragma unroll 1
    while (stream.left > 0) {
      stream.isolate_if_needed(shared.streamed, shared.info);
      add_own_half(gradients, problem, shared, stream, place);
      const int first_query = stream.first_row(), head = stream.head;
      stream.advance();
      __syncthreads();
      if (!kOwnsKeys) stream.copy_valuewide(shared.streamed);
      add_swapped_half<0>(gradients.keywide, shared.swap, shared.streamed.keywide, place);
      __syncthreads();
      stream.copy_keywide(shared.streamed, shared.info);
      if constexpr (kOwnsKeys) {
        add_swapped_half<kOtherSteps>(gradients.valuewide, shared.swap, shared.streamed.valuewide, place);
        __syncthreads();
        stream.copy_valuewide(shared.streamed);
      }
      if constexpr (kAddsToQueries) add_to_queries(problem, shared, first_query, head, warp);
    }

    __syncthreads();
    stage_gradient(problem, shared.keywide, gradients.keywide, problem.scale, place);
    if constexpr (kOwnsKeys) stage_gradient(problem, shared.valuewide, gradients.valuewide, 1.f, place);
    write_gradients(problem, shared);
  }

 private:
  static __device__ void copy_own_tiles(const Problem& problem, Shared& shared) {
    const Work& work = shared.work;
    problem.loads.own[0].template copy<kThreads>(shared.keywide, work.own, work.first_row, work.head);
    problem.loads.own[1].template copy<kThreads>(shared.valuewide, work.own, work.first_row, work.head);
    if (problem.loads.isolates) [[unlikely]] {
      commit_copy_group();
      await_tiles();
      if (threadIdx.x < kOwnRows) clean_row<Element>(shared.keywide, shared.valuewide, threadIdx.x);
    }
  }

  // From the own tiles, where they were staged.
  static __device__ void write_gradients(const Problem& problem, const Shared& shared) {
    const int heads = problem.loads.own_heads;
    __syncthreads();
    write_tile<kThreads, Shape::kDim>(problem.keywide_gradient, shared.keywide, shared.work, heads);
    if constexpr (kOwnsKeys)
      write_tile<kThreads, Shape::kDimV>(problem.valuewide_gradient, shared.valuewide, shared.work, heads);
  }

  // Waits for the streamed tile, weighs this warp's half of it, and leaves that dS and any P in the swap
  // tile.
  static __device__ void add_own_half(Gradients& gradients, const Problem& problem, Shared& shared,
                                      const TileStream<Shape, kThreads>& stream, const Place& place) {
    const int first_column = 16 * kScoreSteps * place.column;
    const Squares<Swap> swap(shared.swap, place.first_row, kScoreSteps * place.column);
    Scores scores, d_scores;
    const auto find_d_scores = [&] {
      multiply_rows<Element>(d_scores, shared.valuewide, place.first_row, shared.streamed.valuewide,
                             first_column);
    };
    if constexpr (!kOwnsKeys) {
      await_tiles<1>();
      find_d_scores();
    }
    MaskBits<16 * kScoreSteps> bits[kRowTiles];
    stream.load_mask_bits(bits, place.first_row, first_column);
    await_tiles<kOwnsKeys>();
    multiply_rows<Element>(scores, shared.keywide, place.first_row, shared.streamed.keywide, first_column);
    if (stream.needs_mask()) [[unlikely]] {
#pragma unroll
      for (int tile = 0; tile < kRowTiles; ++tile) {
        mask_scores(scores[tile], problem.loads.schedule, shared.work, place.first_row + 16 * tile,
                    stream.first_row() + first_column, shared.info.tags + first_column, bits[tile]);
      }
    }
    if (kOwnsKeys) await_tiles();
    Weights rounded;
#pragma unroll
    for (int tile = 0; tile < kRowTiles; ++tile) {
      place.statistics[tile].find_weights(scores[tile], rounded[tile], problem.scale_log2, shared.info,
                                          first_column);
#pragma unroll
      for (int step = 0; step < kOwnsKeys * kScoreSteps; ++step)
        swap.store(tile, kOtherSteps + step, rounded[tile][step]);
    }

    const auto from_registers = [&](int tile, int step) { return rounded[tile][step]; };
    if constexpr (kOwnsKeys) {
      find_d_scores();
      accumulate(gradients.valuewide, from_registers, shared.streamed.valuewide, place.column, place);
    }
#pragma unroll
    for (int tile = 0; tile < kRowTiles; ++tile) {
      // With both gradients of the keys in registers, there is no room for the unrounded weights.
      const auto weights = [&](int i) {
        return kOwnsKeys && Shape::kDim == 192 ? rounded_pair<Element>(rounded[tile], i)
                                               : float2{scores[tile][i], scores[tile][i + 1]};
      };
      place.statistics[tile].find_score_gradients(d_scores[tile], weights, shared.info, first_column);
      to_fragments<Element>(rounded[tile], d_scores[tile]);
#pragma unroll
      for (int step = 0; step < kScoreSteps; ++step) swap.store(tile, step, rounded[tile][step]);
    }
    accumulate(gradients.keywide, from_registers, shared.streamed.keywide, place.column, place);
  }

  // The weights are those from square `kFirst` of the swap tile on.
  template <int kFirst, int kFloats, class Other>
  static __device__ void add_swapped_half(float (&gradient)[kRowTiles][kFloats], const Swap& swap,
                                          const Other& other, const Place& place) {
    const int half = place.column ^ 1;
    const Squares<Swap> weights(swap, place.first_row, kScoreSteps * half);
    accumulate(
        gradient, [&](int tile, int step) { return weights.left(tile, kFirst + step); }, other, half, place);
  }

  // gradient += weights * one half of the streamed rows.
  template <int kFloats, class Left, class Other>
  static __device__ void accumulate(float (&gradient)[kRowTiles][kFloats], Left weights, const Other& other,
                                    int half, const Place& place) {
    const Squares<Other, 2> rows(other, 16 * kScoreSteps * half, 2 * place.column);
    multiply<Element, kScoreSteps>(gradient, weights,
                                   [&](int step, int square) { return rows.right(step, square); });
  }

  // Adds dS^T K to the queries' sums. A warp holds the dS of 32 queries, and takes one square of columns at a
  // time.
  static __device__ void add_to_queries(const Problem& problem, const Shared& shared, int first_query,
                                        int head, int warp) {
    constexpr int kKeySteps = kOwnRows / 16, kGroups = std::min(kWarps / (kOtherRows / 32), 4);
    constexpr int kQueryTiles = kOtherSteps * kGroups / kWarps, kPerSlab = 4 / kGroups;
    const int first_tile = warp / kGroups * kQueryTiles, first_square = warp % kGroups * kPerSlab;
    const Squares<Swap> d_scores(shared.swap, 0, first_tile);
    Fragment held[kQueryTiles][kKeySteps];
#pragma unroll
    for (int i = 0; i < kQueryTiles * kKeySteps; ++i)
      held[i % kQueryTiles][i / kQueryTiles] = d_scores.left_transposed(i / kQueryTiles, i % kQueryTiles);

    const Work& work = shared.work;
    const int sum_tile = SumTiles::first_tile(work.sequence, work.other.start) + first_query / kSumRows;
    constexpr int kSquareFloats = 2 * kSumBlockFloats;
    float* const target =
        sums_of_rows(problem.dq_sums, head, sum_tile, first_query % kSumRows + 16 * first_tile, Shape::kDim) +
        first_square * kSquareFloats;
    const Squares<decltype(shared.keywide), kGroups> keys(shared.keywide, 0, first_square);
#pragma unroll
    for (int square = 0; square < Shape::kDim / 16 / kGroups; ++square) {
      float sums[kQueryTiles][8] = {};
      multiply<Element, kKeySteps>(
          sums, [&](int tile, int step) { return held[tile][step]; },
          [&](int step, int) { return keys.right(step, square); });
#pragma unroll
      for (int i = 0; i < kQueryTiles * 8; ++i) {
        const int across = i / 8 * (Shape::kDim / 16) + square / kPerSlab * 4 + square % kPerSlab;
        add_atomically(target + across * kSquareFloats + i % 8 * kWarpThreads, sums[i / 8][i % 8]);
      }
    }
  }

  template <int kFloats, class Own>
  static __device__ void stage_gradient(const Problem& problem, Own& own,
                                        const float (&gradient)[kRowTiles][kFloats], float factor,
                                        const Place& place) {
#pragma unroll
    for (int tile = 0; tile < kRowTiles; ++tile) {
      report_non_finite(problem.loads, gradient[tile]);
      stage_rows<Element>(Squares<Own, 2>(own, place.first_row, 2 * place.column), tile, gradient[tile],
                          {factor, factor});
    }
  }
};

template <Pass kPass>
void launch_backward_pass(const BackwardParams& params, Stream stream) {
  with_pass_shape<true, kPass == Pass::kQueries, false>(params, [&]<class Shape>(Shape) {
    constexpr bool kAdds = kPass == Pass::kAll;
    launch_math<Backward<Shape, kAdds>>(params, stream, [&](const PassParams& pass, auto kernel) {
      kAdds ? with_query_sums<Shape>(params, pass, stream, kernel) : kernel();
    });
  });
}

}  // namespace

void launch_backward(const BackwardParams& params, Stream stream) {
  if (params.pass == Pass::kKeys) return launch_backward_pass<Pass::kKeys>(params, stream);
  if (params.pass == Pass::kQueries) return launch_backward_pass<Pass::kQueries>(params, stream);
  launch_backward_pass<Pass::kAll>(params, stream);
}

}  // namespace jax_mla::prefill::sm80
