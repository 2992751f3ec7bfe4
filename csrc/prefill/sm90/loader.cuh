// The warpgroup that claims work and loads tiles, for every pass.
#pragma once

#include "prefill/isolation.cuh"
#include "prefill/sm90/reader.cuh"

namespace jax_mla::prefill::sm90 {

constexpr int kMathWarps = 8;
constexpr int kMathThreads = kMathWarps * kWarpThreads;
constexpr int kThreads = kMathThreads + kWarpgroupThreads;

using Loads = LoadParams<MatrixReader>;

template <class Shape>
struct Pipeline {
  static constexpr int kStages = 2;
  static constexpr int kOtherRows = Shape::kOtherRows;
  using Cursor = RingCursor<kStages>;

  using Info = TileInfo<Shape>;  // It comes with the key-wide tile.

  // The key-wide tile, and in the backward pass the value-wide one after it.
  using OwnKeyWide = Tile<Shape::kOwnRows, Shape::kDim>;
  using OwnValueWide = Tile<Shape::kOwnRows, Shape::kDimV>;
  Tile<Shape::kOwnRows, Shape::kDim + (Shape::kIsBackward ? Shape::kDimV : 0)> own;
  Tile<kOtherRows, Shape::kDim> keywide[kStages];
  Tile<kOtherRows, Shape::kDimV> valuewide[kStages];
  Info infos[kStages];
  // The scheduler is at most three items ahead of the one whose result is being stored.
  Work works[4];
  Barrier own_full, own_empty, work_ready, may_claim;
  Barrier full[2][kStages], empty[2][kStages];  // Key-wide, then value-wide.
  Barrier landed[2][kStages];  // Takes the place of `full` for TMA while tiles are being isolated.
  Barrier swapped[kStages];    // Between the warpgroups of the backward pass.

  __device__ void init() {
    for (Barrier* barrier : {&own_full, &work_ready, &may_claim}) barrier->init(1);
    own_empty.init(kMathWarps);
    for (Barrier& barrier : swapped) barrier.init(kMathWarps);
    for (int which = 0; which < 2; ++which) {
      for (Barrier& barrier : full[which]) barrier.init(1);
      for (Barrier& barrier : landed[which]) barrier.init(1);
      for (Barrier& barrier : empty[which]) barrier.init(kMathWarps);
    }
  }

  __device__ OwnKeyWide& own_keywide() { return reinterpret_cast<OwnKeyWide&>(own); }
  __device__ OwnValueWide& own_valuewide() {
    return reinterpret_cast<OwnValueWide&>(own.bytes[sizeof(OwnKeyWide)]);
  }
  __device__ Work& work(unsigned item) { return works[item % 4]; }
};

template <class Shape>
class Loader {
  using Pipe = Pipeline<Shape>;
  static constexpr int kOtherRows = Shape::kOtherRows;

 public:
  __device__ Loader(const Loads& loads, Pipe& pipe) : loads(loads), pipe(pipe) {}

  __device__ void run(int warp) {
    if (warp == 0) {
      load_own_tiles();
    } else if (warp == 1) {
      loads.isolates ? stream_other_tiles<true>() : stream_other_tiles<false>();
    } else {
      fill_gaps(loads, 2 * blockIdx.x + warp - 2, 2 * gridDim.x);
    }
  }

 private:
  __device__ void load_own_tiles() {
    Scheduler<Shape::kOwnRows, kOtherRows, Shape::kOwnsQueries> scheduler(loads.schedule, loads.own_heads,
                                                                          loads.section_tokens);
    for (int item = 0;; ++item) {
      pipe.may_claim.wait(~item & 1);
      Work& work = pipe.work(item);
      scheduler.claim(work, item == 0);
      pipe.work_ready.arrive_as_warp();
      const bool done = work.tiles == 0;
      if (!done && !pipe.own_empty.has_completed(~item & 1) && elect_one()) {
        loads.own[0].template prefetch<typename Pipe::OwnKeyWide>(work.own, work.first_row, work.head);
        if (Shape::kIsBackward)
          loads.own[1].template prefetch<typename Pipe::OwnValueWide>(work.own, work.first_row, work.head);
      }
      __syncwarp();
      pipe.own_empty.wait(~item & 1);
      if (done) return pipe.own_full.arrive_as_warp();
      if (elect_one()) {
        loads.own[0].copy(pipe.own_keywide(), work.own, work.first_row, work.head, pipe.own_full);
        if constexpr (Shape::kIsBackward) {
          loads.own[1].copy(pipe.own_valuewide(), work.own, work.first_row, work.head, pipe.own_full);
        }
        pipe.own_full.arrive_expecting(sizeof(pipe.own));
      }
      __syncwarp();
    }
  }

  template <bool kIsolates>
  __device__ void stream_other_tiles() {
    for (int item = 0;; ++item) {
      pipe.work_ready.wait(item & 1);
      const Work& work = pipe.work(item);
      const int other_heads = Shape::kOwnsQueries ? 1 : loads.group;
      int tiles_left = warp_uniform(work.tiles) * other_heads;
      if (tiles_left == 0) return;
      const int claim_at = min(tiles_left, kClaimAhead);
      const Span span = {warp_uniform(work.other.start), warp_uniform(work.other.length)};
      int head = warp_uniform(Shape::kOwnsQueries ? work.head / loads.group : work.head * loads.group);
      for (; tiles_left > 0; ++head) {
        for (int base = warp_uniform(work.range.begin); base < warp_uniform(work.range.end);
             base += kWarpThreads) {
          const TileClass own_class = work.class_of<kOtherRows>(base + lane_index());
          const uint32_t masked = __ballot_sync(kAllLanes, own_class == kMasked);
          for (uint32_t left = __ballot_sync(kAllLanes, own_class != kSkipped); left; left &= left - 1) {
            pipe.may_claim.arrive_if(tiles_left-- == claim_at && lane_index() == 0);
            const int lane = __ffs(left) - 1;
            load_other_tile<kIsolates>(span, (base + lane) * kOtherRows, head, masked >> lane & 1);
          }
        }
      }
    }
  }

  template <bool kIsolates>
  __device__ void load_other_tile(const Span& span, int first_row, int head, bool needs_mask) {
    const int stage = cursor.stage;
    typename Pipe::Info& info = pipe.infos[stage];
    auto& landed = kIsolates ? pipe.landed : pipe.full;
    pipe.empty[0][stage].wait(cursor.previous_phase());
    if (elect_one()) {
      loads.other[0].copy(pipe.keywide[stage], span, first_row, head, landed[0][stage]);
      info.first_row = first_row;
      info.head = head;
      info.needs_mask = needs_mask;
    }
    const bool needs_tags = needs_mask && loads.schedule.other_tags != nullptr;
    if (needs_tags || !Shape::kOwnsQueries) {
#pragma unroll
      for (int pass = 0; pass < kOtherRows / kWarpThreads; ++pass)
        copy_row_info(info, loads, span, first_row, pass * kWarpThreads + lane_index(), head, needs_tags);
      landed[0][stage].track_async_copies();
    }
    __syncwarp();
    if (elect_one()) landed[0][stage].arrive_expecting(sizeof(pipe.keywide[0]));

    pipe.empty[1][stage].wait(cursor.previous_phase());
    if (elect_one()) {
      loads.other[1].copy(pipe.valuewide[stage], span, first_row, head, landed[1][stage]);
      landed[1][stage].arrive_expecting(sizeof(pipe.valuewide[0]));
    }
    if constexpr (kIsolates) isolate_and_publish(needs_mask);
    cursor.advance();
  }

  __device__ void isolate_and_publish(bool needs_mask) {
    const int stage = cursor.stage;
    for (const auto& landed : pipe.landed) landed[stage].wait(cursor.phase);
#pragma unroll 1
    for (int row = lane_index(); needs_mask && row < kOtherRows; row += kWarpThreads)
      isolate_row(pipe.keywide[stage], pipe.valuewide[stage], pipe.infos[stage], row);
    fence_async_proxy();
    for (auto& full : pipe.full) full[stage].arrive_as_warp();
  }

  const Loads& loads;
  Pipe& pipe;
  typename Pipe::Cursor cursor;
};

}  // namespace jax_mla::prefill::sm90
