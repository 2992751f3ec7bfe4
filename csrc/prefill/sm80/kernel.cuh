// The kernel of a pass on GPUs other than Hopper. All warps load and multiply, with one buffer for each
// matrix: one is refilled while the other is in use. Where two blocks fit a multiprocessor, they fill each
// other's waits.
#pragma once

#include "prefill/isolation.cuh"
#include "prefill/sm80/products.cuh"
#include "prefill/sm80/reader.cuh"

namespace jax_mla::prefill::sm80 {

// Waits until all of the block's copies but the `kYounger` latest groups have landed.
template <int kYounger = 0>
__device__ inline void await_tiles() {
  wait_for_copy_groups<kYounger>();
  __syncthreads();
}

template <class Shape>
struct StreamedTiles {
  Tile<Shape::kOtherRows, Shape::kDim> keywide;
  Tile<Shape::kOtherRows, Shape::kDimV> valuewide;
};

// Walks over the other tiles that an item visits, and copies them. Each copy is a group. Past the last tile
// it copies zeros, which spares a branch and so lets the compiler mix the copy's arithmetic with the
// products.
template <class Shape, int kThreads>
class TileStream {
  static constexpr int kRows = Shape::kOtherRows;

 public:
  int left;  // Counting this one.
  int head;

  __device__ TileStream(const LoadParams<MatrixReader>& loads, const Work& work)
      : left(warp_uniform(work.tiles) * (Shape::kOwnsQueries ? 1 : loads.group)),
        head(warp_uniform(Shape::kOwnsQueries ? work.head / loads.group : work.head * loads.group)),
        loads(loads),
        work(work),
        base(warp_uniform(work.range.begin) - kWarpThreads) {
    classify_more();
  }

  __device__ int first_row() const { return (base + __ffs(pending) - 1) * kRows; }
  __device__ bool needs_mask() const { return masked & pending & -pending; }

  __device__ void advance() {
    pending &= pending - 1;
    if (--left > 0 && pending == 0) [[unlikely]]
      classify_more();
  }

  __device__ void copy_keywide(StreamedTiles<Shape>& tiles, TileInfo<Shape>& info) const {
    const Span span = live_span();
    const bool needs_tags = needs_mask() && loads.schedule.other_tags != nullptr;
    if ((needs_tags || !Shape::kOwnsQueries) && threadIdx.x < kRows)
      copy_row_info(info, loads, span, first_row(), threadIdx.x, head, needs_tags);
    loads.other[0].template copy<kThreads>(tiles.keywide, span, first_row(), head);
    commit_copy_group();
  }

  __device__ void copy_valuewide(StreamedTiles<Shape>& tiles) const {
    loads.other[1].template copy<kThreads>(tiles.valuewide, live_span(), first_row(), head);
    commit_copy_group();
  }

  // For a warp's row tiles from `first_own` on, against the streamed rows from `first_column` on.
  template <int kRowTiles, int kColumns>
  __device__ void load_mask_bits(MaskBits<kColumns> (&bits)[kRowTiles], int first_own,
                                 int first_column) const {
    if (!needs_mask()) [[likely]]
      return;
#pragma unroll
    for (int tile = 0; tile < kRowTiles; ++tile)
      bits[tile].load(loads.schedule, work, first_own + 16 * tile, first_row() + first_column);
  }

  // Called once both copies have started, and before either tile is used.
  __device__ void isolate_if_needed(StreamedTiles<Shape>& tiles, TileInfo<Shape>& info) const {
    if (!(loads.isolates && needs_mask())) [[likely]]
      return;
    await_tiles();
    if (threadIdx.x < kRows) isolate_row(tiles.keywide, tiles.valuewide, info, threadIdx.x);
    __syncthreads();
  }

 private:
  __device__ Span live_span() const {
    return {work.other.start, left > 0 ? work.other.length : INT32_MIN / 2};
  }

  __device__ void classify_more() {
    do {
      base += kWarpThreads;
      if (base >= warp_uniform(work.range.end)) {
        base = warp_uniform(work.range.begin);
        ++head;
      }
      const TileClass own = work.class_of<kRows>(base + lane_index());
      pending = __ballot_sync(kAllLanes, own != kSkipped);
      masked = __ballot_sync(kAllLanes, own == kMasked);
    } while (pending == 0);
  }

  const LoadParams<MatrixReader>& loads;
  const Work& work;
  // A bit for each of the 32 tiles from `base` on. This tile is the lowest that is pending.
  int base;
  uint32_t pending, masked;
};

template <class Math>
__global__ void __launch_bounds__(Math::kThreads, 1)
    pass_kernel(const __grid_constant__ typename Math::Problem problem) {
  using Shape = typename Math::Shape;
  static_assert(sizeof(typename Math::Shared) <= 99 * 1024, "too much shared memory for Ada");
  const PassParams& pass = problem.loads;
  if (has_nothing_to_isolate(pass)) return;
  auto& shared = dynamic_shared<typename Math::Shared>();
  constexpr int kWarps = Math::kThreads / kWarpThreads;
  const int warp = warp_index();
  fill_gaps<true>(pass.schedule, pass.fills, kWarps * blockIdx.x + warp, kWarps * gridDim.x);
  Scheduler<Shape::kOwnRows, Shape::kOtherRows, Shape::kOwnsQueries> scheduler(pass.schedule, pass.own_heads,
                                                                               pass.section_tokens);
  for (bool first = true;; first = false) {
    if (warp == 0) scheduler.claim(shared.work, first);
    __syncthreads();
    if (shared.work.tiles == 0) return;
    Math::run(problem, shared, warp);
    await_tiles();
  }
}

// `around(pass, launch_kernel)` may launch more before and after the kernel.
template <class Math, class Params, class Around>
void launch_math(const Params& params, Stream stream, Around around) {
  using Shape = typename Math::Shape;
  using Shared = typename Math::Shared;
  const Grid grid = {resident_blocks<Shared>(pass_kernel<Math>, Math::kThreads), Math::kThreads, stream};
  launch_pass<Shape>(typename Math::Problem{Shape{}, params}, params, grid, 0, [&](const auto& problem) {
    around(problem.loads, [&] { launch<Shared>(pass_kernel<Math>, grid, ordinary(), problem); });
  });
}

template <class Math, class Params>
void launch_math(const Params& params, Stream stream) {
  launch_math<Math>(params, stream, [](const PassParams&, auto launch_kernel) { launch_kernel(); });
}

}  // namespace jax_mla::prefill::sm80
