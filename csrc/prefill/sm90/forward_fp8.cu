// The forward pass with both products in FP8. They are too short to hide the other warpgroup's softmax, so
// each warpgroup hides them behind its own: the next scores run during the exponentials, and the values
// during the search for the next maxima.
#include "common/wgmma.cuh"
#include "prefill/forward.cuh"
#include "prefill/sm90/kernel.cuh"
#include "prefill/sm90/tile_softmax.cuh"
#include "prefill/sm90/transpose.cuh"

namespace jax_mla::prefill::sm90 {
namespace {

template <int kDim, int kDimV>
struct Fp8Forward {
  // To the loader, two codes are a column.
  using Shape = PassShape<E4m3, ceil_div(kDim, kSlabBytes) * kSlabColumns, kDimV / 2, false, true, true>;
  using Pipe = Pipeline<Shape>;
  using Problem = ForwardProblem<MatrixReader>;
  static constexpr int kKeys = Shape::kOtherRows, kKeySteps = kKeys / 32, kSteps = kDim / 32;
  static constexpr int kValueSlabs = kDimV / kSlabBytes;
  static_assert(kKeys == kSlabBytes, "a slab of values must be square");

  // Wider outputs leave no registers for the scores beside a product of values.
  static constexpr bool kOverlaps = kValueSlabs == 1;

  enum NamedBarrier {
    kFirstQueriesBarrier = 1,  // One for each warpgroup: its queries are in place.
  };

  using Scores = float[kKeys / 2];
  using Weights = Fragment[kKeySteps];
  using Product = float[kSlabBytes / 2];  // Of one slab of values.
  using Output = float[kDimV / 2];

  struct Shared {
    Pipe pipe;
    typename Pipe::OwnKeyWide queries;  // A copy, so that the next ones can load early.
    StagingAtom staging[kMathWarps];
    Barrier transposed[Pipe::kStages];
    Barrier turn[2];  // For each warpgroup.
    bool is_finished;

    __device__ void init() {
      for (Barrier& barrier : transposed) barrier.init(kTransposingWarps);
      for (Barrier& barrier : turn) barrier.init(kMathWarps / 2);
      is_finished = false;
    }
  };

  // Transposes each tile of values, until `run` wakes it without one.
  static __device__ void run_spare(const Problem&, Shared& shared, int warp) {
    typename Pipe::Cursor values;
    for (int slab = 0;; slab = (slab + 1) % kValueSlabs) {
      shared.pipe.full[1][values.stage].wait(values.phase);
      if (shared.is_finished) return;
      transpose_slab(shared.pipe.valuewide[values.stage].at(0, slab), warp);
      if (slab + 1 < kValueSlabs) continue;
      fence_async_proxy();
      shared.transposed[values.stage].arrive_as_warp();
      values.advance();
    }
  }

  static __device__ void run(const Problem& problem, Shared& shared, int warp) {
    const int stage = attend(problem, shared, warp);
    if (threadIdx.x != 0) return;
    shared.is_finished = true;
    shared.pipe.full[1][stage].arrive_if(true);
  }

  // Returns the stage that the next tile would have had.
  static __device__ int attend(const Problem& problem, Shared& shared, int warp) {
    Pipe& pipe = shared.pipe;
    const int warpgroup = warp / 4;
    const float scale_log2 = problem.descaled(problem.scale_log2);
    Scores exponents = {};
    Weights weights = {};
    Output output = {};
    TileSoftmax softmax = {};
    float2 largest = {};
    typename Pipe::Cursor keys, values;
    int item = 0, tiles = take_queries(shared, item, warp);
    if (tiles == 0) return values.stage;

    // The warpgroups take turns at what is scarcest: the exponentials, or with wide values the tensor cores.
    // ptxas would move arithmetic across a named barrier, but not across the loop that waits for an mbarrier.
    int turn_phase = warpgroup;
    const auto await_turn = [&] { shared.turn[warpgroup].wait(turn_phase ^= 1); };
    const auto pass_turn = [&] { shared.turn[1 - warpgroup].arrive_as_warp(); };

    // The first round has no values and the last no keys. Their products run on whatever is there, unused.
    for (int key_tile = 0;;) {
      const bool has_values = item > 0 || key_tile > 0;
      const auto& info = pipe.infos[keys.stage];
      Scores scores;
      Product product;  // Declared for each slab, it would take twice the registers.
      float2 maxima;
      bool needs_mask;
      const auto start_scores = [&] {
        if (tiles > 0) pipe.full[0][keys.stage].wait(keys.phase);
        start_product<kSteps>(scores, shared.queries.at(64 * warpgroup), pipe.keywide[keys.stage].at());
      };
      const auto finish_scores = [&] {
        needs_mask = info.needs_mask;
        wgmma_wait<kOverlaps>(scores);
        maxima = row_maxima(scores);
        asm volatile("" : "+f"(maxima.x), "+f"(maxima.y));
        if (!needs_mask) pipe.empty[0][keys.stage].arrive_as_warp();
      };

      if constexpr (kOverlaps) {
        await_turn();
        start_scores();
        softmax.weigh(weights, exponents);
#pragma unroll
        for (Fragment& step : weights)
          asm volatile("" : "+r"(step.word[0]), "+r"(step.word[1]), "+r"(step.word[2]), "+r"(step.word[3]));
      }
      if (has_values) shared.transposed[values.stage].wait(values.phase);
      kOverlaps ? pass_turn() : await_turn();
#pragma unroll
      for (int slab = 0; slab < kValueSlabs; ++slab) {
        start_product<kKeySteps>(product, weights, pipe.valuewide[values.stage].at(0, slab));
        if constexpr (kOverlaps) finish_scores();
        wgmma_wait(product);
        if (slab + 1 == kValueSlabs) pipe.empty[1][values.stage].arrive_if(has_values & (lane_index() == 0));
        auto& totals = columns<kSlabBytes>(output, slab * kSlabBytes);
#pragma unroll
        for (int i = 0; i < kSlabBytes / 2; ++i)
          totals[i] = fmaf(product[i], softmax.factors[half_of(i)], totals[i]);
        pin_registers(totals);
      }
      if (has_values) values.advance();
      // Returns whether it was the last.
      const auto finish_item = [&] {
        if (item > 0) store_result(problem, shared, pipe.work(item - 1), output, softmax, largest, warp);
        softmax = {};
        largest = {-INFINITY, -INFINITY};
#pragma unroll
        for (float& total : output) total = 0.f;
        return tiles == 0;
      };
      if constexpr (!kOverlaps) {
        if (key_tile == 0 && finish_item()) [[unlikely]] {
          pass_turn();
          return values.stage;
        }
        start_scores();
        pass_turn();
        finish_scores();
      }

      // One jump over all that is rare is quicker than several.
      if (softmax.start_tile(maxima, scale_log2) | needs_mask | (key_tile == 0)) [[unlikely]] {
        if (kOverlaps && key_tile == 0 && finish_item()) return values.stage;
        if (needs_mask) {
          MaskBits<kKeys> bits;
          bits.load(problem.loads.schedule, pipe.work(item), 16 * warp, info.first_row);
          mask_scores(scores, problem.loads.schedule, pipe.work(item), 16 * warp, info.first_row, info.tags,
                      bits);
          pipe.empty[0][keys.stage].arrive_as_warp();
          maxima = row_maxima(scores);
        }
        if (softmax.start_tile(maxima, scale_log2)) softmax.adjust(scores, output, maxima);
      }
      largest = {fmaxf(largest.x, maxima.x), fmaxf(largest.y, maxima.y)};
      softmax.find_exponents(exponents, scores, scale_log2);
      kOverlaps ? pin_registers(exponents) : softmax.weigh(weights, exponents);
      keys.advance();
      if (++key_tile == tiles) [[unlikely]] {
        key_tile = 0;
        tiles = take_queries(shared, ++item, warp);
      }
    }
  }

  // `left` is weights, or the address of queries. All tiles have as many rows as a slab has codes.
  template <int kCount, class Left>
  static __device__ void start_product(Product& product, const Left& left, SharedAddress right) {
    const auto rows = summed_over_columns(right);
    const auto issue = [&](auto left_of) {
      cute::warpgroup_arrive();
#pragma unroll
      for (int step = 0; step < kCount; ++step)
        wgmma<E4m3>(product, left_of(step), rows + step_offset(step, kKeys), step > 0);
      wgmma_commit();
    };
    if constexpr (std::is_array_v<Left>) {
      issue([&](int step) { return left[step]; });
    } else {
      issue([queries = summed_over_columns(left)](int step) {
        return queries + step_offset(step, Shape::kOwnRows);
      });
    }
  }

  // Returns the item's number of tiles.
  static __device__ int take_queries(Shared& shared, int item, int warp) {
    shared.pipe.own_full.wait(item & 1);
#pragma unroll
    for (int slab = 0; slab < Pipe::OwnKeyWide::kSlabs; ++slab) {
#pragma unroll 2
      for (int row = 0; row < 16; row += kWarpThreads / kSlabVectors) {
        const int byte = slab * Pipe::OwnKeyWide::kSlabStride + (16 * warp + row) * kSlabBytes +
                         lane_index() * kVectorBytes;
        reinterpret_cast<uint4&>(shared.queries.bytes[byte]) =
            reinterpret_cast<uint4&>(shared.pipe.own.bytes[byte]);
      }
    }
    const int tiles = warp_uniform(shared.pipe.work(item).tiles);
    fence_async_proxy();
    shared.pipe.own_empty.arrive_as_warp();
    sync_threads(kFirstQueriesBarrier + warp / 4, kWarpgroupThreads);
    return tiles;
  }

  static __device__ void store_result(const Problem& problem, Shared& shared, const Work& work,
                                      const Output& output, OnlineSoftmax& softmax, const float2& largest,
                                      int warp) {
    float factors[2];
    problem.finish_descaled_rows(work, 16 * warp, softmax, largest, factors);
    const auto row = [&](int half) {
      return work.row_index(16 * warp + 8 * half + lane_row(), problem.loads.own_heads);
    };
    report_non_finite(problem.loads, output);
    store_tile<Bf16>(problem.out, output, factors, {row(0), row(1)}, 0, shared.staging[warp]);
  }
};

}  // namespace

void launch_fp8_forward(const ForwardParams& params, Stream stream) {
  const Dims dims = kernel_dims(2 * params.q.width(), 2 * params.v.width(), false);
  if (dims.dim == 128) return launch_math<Fp8Forward<128, 128>>(params, stream);
  if (dims.dim == 192) return launch_math<Fp8Forward<192, 128>>(params, stream);
  launch_math<Fp8Forward<256, 256>>(params, stream);
}

}  // namespace jax_mla::prefill::sm90
