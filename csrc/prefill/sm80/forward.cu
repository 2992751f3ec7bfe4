// The forward pass with mma.sync. Each of four warps owns 32 queries, or with dims of 256, 16. A fragment of
// keys or values then feeds four products, which keeps shared memory from being the bound.
#include "prefill/forward.cuh"
#include "prefill/sm80/kernel.cuh"

namespace jax_mla::prefill::sm80 {
namespace {

template <class Shape_>
struct Forward {
  using Shape = Shape_;
  using Element = typename Shape::Element;
  using Problem = ForwardProblem<MatrixReader>;
  static constexpr int kWarps = 4, kThreads = kWarps * kWarpThreads;
  static constexpr int kRowTiles = Shape::kOwnRows / kWarps / 16, kKeySteps = Shape::kOtherRows / 16;

  struct Shared {
    Tile<Shape::kOwnRows, Shape::kDim> queries;  // And at the end, the result.
    StreamedTiles<Shape> streamed;
    TileInfo<Shape> info;
    Work work;
    float2 largest[kRowTiles][kThreads];
  };

  static __device__ void run(const Problem& problem, Shared& shared, int warp) {
    const Work& work = shared.work;
    const int first_row = 16 * kRowTiles * warp;
    problem.loads.own[0].template copy<kThreads>(shared.queries, work.own, work.first_row, work.head);
    TileStream<Shape, kThreads> stream(problem.loads, work);
    stream.copy_keywide(shared.streamed, shared.info);

    float output[kRowTiles][Shape::kDimV / 2] = {};
    OnlineSoftmax softmax[kRowTiles];
    const float scale_log2 = problem.descaled(problem.scale_log2);
#pragma unroll 1
    for (bool first = true; stream.left > 0; first = false) {
      await_tiles();
      stream.copy_valuewide(shared.streamed);
      stream.isolate_if_needed(shared.streamed, shared.info);
      float scores[kRowTiles][Shape::kOtherRows / 2];
      MaskBits<Shape::kOtherRows> bits[kRowTiles];
      stream.load_mask_bits(bits, first_row, 0);
      multiply_rows<Element>(scores, shared.queries, first_row, shared.streamed.keywide, 0);
      if (stream.needs_mask()) [[unlikely]] {
#pragma unroll
        for (int tile = 0; tile < kRowTiles; ++tile)
          mask_scores(scores[tile], problem.loads.schedule, work, first_row + 16 * tile, stream.first_row(),
                      shared.info.tags, bits[tile]);
      }

      stream.advance();
      await_tiles();
      stream.copy_keywide(shared.streamed, shared.info);
      Fragment weights[kRowTiles][kKeySteps];
#pragma unroll
      for (int tile = 0; tile < kRowTiles; ++tile) {
        problem.track_largest(shared.largest[tile][threadIdx.x], scores[tile], first);
        rescale_rows(output[tile], softmax[tile].template attempt_or_update<Element>(
                                       scores[tile], weights[tile], scale_log2, first));
      }
      const Squares values(shared.streamed.valuewide);
      multiply<Element, kKeySteps>(
          output, [&](int tile, int step) { return weights[tile][step]; },
          [&](int step, int square) { return values.right(step, square); });
    }

#pragma unroll
    for (int tile = 0; tile < kRowTiles; ++tile) {
      float factors[2];
      problem.finish_descaled_rows(work, first_row + 16 * tile, softmax[tile],
                                   shared.largest[tile][threadIdx.x], factors);
      report_non_finite(problem.loads, output[tile]);
      stage_rows<Element>(Squares(shared.queries, first_row), tile, output[tile], factors);
    }
    __syncthreads();
    write_tile<kThreads, Shape::kDimV>(problem.out, shared.queries, work, problem.loads.own_heads);
  }
};

}  // namespace

void launch_forward(const ForwardParams& params, Stream stream) {
  with_pass_shape<false, true, false>(
      params, [&]<class Shape>(Shape) { launch_math<Forward<Shape>>(params, stream); });
}

}  // namespace jax_mla::prefill::sm80
