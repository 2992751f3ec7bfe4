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
  // The FP8 pass takes its tiles sooner, and with one slab of values it has room for more.
  static constexpr int kStages = sizeof(typename Shape::Element) == 1 && Shape::kDimV == kSlabColumns ? 3 : 2;
  static constexpr int kOtherRows = Shape::kOtherRows;
  using Cursor = RingCursor<kStages>;
  // With dims of 256, the pass that finds the queries' gradient has room for only one tile of values.
  static constexpr int kValueStages = Shape::kIsBackward && Shape::kOwnsQueries ? 1 : kStages;

  static __device__ Cursor value_cursor(Cursor of_keys) {
    return kValueStages == 1 ? Cursor{0, of_keys.stage} : of_keys;
  }

  using Info = TileInfo<Shape>;  // It comes with the key-wide tile.

  // The key-wide tile, and in the backward pass the value-wide one after it.
  using OwnKeyWide = Tile<Shape::kOwnRows, Shape::kDim>;
  using OwnValueWide = Tile<Shape::kOwnRows, Shape::kDimV>;
  Tile<Shape::kOwnRows, Shape::kDim + (Shape::kIsBackward ? Shape::kDimV : 0)> own;
  Tile<kOtherRows, Shape::kDim> keywide[kStages];
  Tile<kOtherRows, Shape::kDimV> valuewide[kValueStages];
  Info infos[kStages];
  // The scheduler is at most three items ahead of the one whose result is being stored.
  Work works[4];
  Barrier own_full, own_empty, work_ready, may_claim;
  Barrier own_values_free;  // In the fused pass, which is done with them before it is with the keys.
  Barrier full[2][kStages], empty[2][kStages];  // Key-wide, then value-wide.
  Barrier own_landed, landed[2][kStages];       // TMA signals these instead while tiles are being isolated.

  Pipeline() = delete;

  __device__ void init() {
    for (Barrier* barrier : {&own_full, &own_landed, &work_ready, &may_claim}) barrier->init(1);
    own_empty.init(kMathWarps);
    own_values_free.init(kMathWarps);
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

// Run by one warp. Calls body(first_row, head, note) for each other tile that an item visits. The
// notes come from find_note(first_row, tile_class), which the lanes call for many tiles at once.
//
// Queries are streamed from the last to the first. Under a causal mask all tiles of keys then start together,
// and each follows the one before it, which is the order in which they add to the queries' gradient.
template <class Shape, class FindNote, class Body>
__device__ inline void for_each_other_tile(const Work& work, int group, FindNote find_note, Body body) {
  constexpr int kRows = Shape::kOtherRows;
  const int first_head = warp_uniform(Shape::kOwnsQueries ? work.head / group : work.head * group);
  const int begin = warp_uniform(work.range.begin), end = warp_uniform(work.range.end);
  const auto tile = [&](int place) { return Shape::kOwnsQueries ? begin + place : end - 1 - place; };
#pragma unroll 1
  for (int head = first_head; head < first_head + (Shape::kOwnsQueries ? 1 : group); ++head) {
#pragma unroll 1
    for (int base = 0; base < end - begin; base += kWarpThreads) {
      const TileClass own_class = work.class_of<kRows>(tile(base + lane_index()));
      const int note = own_class == kSkipped ? 0 : find_note(tile(base + lane_index()) * kRows, own_class);
      for (uint32_t left = __ballot_sync(kAllLanes, own_class != kSkipped); left; left &= left - 1) {
        const int lane = __ffs(left) - 1;
        body(tile(base + lane) * kRows, head, __shfl_sync(kAllLanes, note, lane));
      }
    }
  }
}

template <class Shape>
class Loader {
  using Pipe = Pipeline<Shape>;
  static constexpr int kOtherRows = Shape::kOtherRows;
  static constexpr bool kFreesValuesFirst = Shape::kIsBackward && Shape::kDim < kMaxDim;
  // Own rows are read once, and should leave the L2 to the streamed ones.
  static constexpr CachePolicy kOwnPolicy = CachePolicy::EVICT_FIRST;

 public:
  __device__ Loader(const Loads& loads, Pipe& pipe) : loads(loads), pipe(pipe) {}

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
        loads.own[0].template prefetch<typename Pipe::OwnKeyWide>(work.own, work.first_row, work.head,
                                                                  kOwnPolicy);
        if (Shape::kIsBackward)
          loads.own[1].template prefetch<typename Pipe::OwnValueWide>(work.own, work.first_row, work.head,
                                                                      kOwnPolicy);
      }
      __syncwarp();
      const bool isolates = Shape::kIsBackward && loads.isolates;
      Barrier& landed = isolates ? pipe.own_landed : pipe.own_full;
      if constexpr (Shape::kIsBackward) {
        (kFreesValuesFirst ? pipe.own_values_free : pipe.own_empty).wait(~item & 1);
        if (!done && elect_one())
          loads.own[1].copy(pipe.own_valuewide(), work.own, work.first_row, work.head, landed, kOwnPolicy);
        __syncwarp();
      }
      pipe.own_empty.wait(~item & 1);
      if (done) return pipe.own_full.arrive_as_warp();
      if (elect_one()) {
        loads.own[0].copy(pipe.own_keywide(), work.own, work.first_row, work.head, landed, kOwnPolicy);
        landed.arrive_expecting(sizeof(pipe.own));
      }
      __syncwarp();
      if (isolates) clean_own_tile(item);
    }
  }

  __device__ void stream_other_tiles() { loads.isolates ? stream<true>() : stream<false>(); }

 private:
  __device__ void clean_own_tile(int item) {
    pipe.own_landed.wait(item & 1);
#pragma unroll 1
    for (int row = lane_index(); row < Shape::kOwnRows; row += kWarpThreads)
      clean_row<typename Shape::Element>(pipe.own_keywide(), pipe.own_valuewide(), row);
    fence_async_proxy();
    pipe.own_full.arrive_as_warp();
  }

  // From the L2, the words would take longer than the product that they hide behind.
  __device__ void prefetch_mask(const Work& work, int first_other) const {
    constexpr int kSectorWords = 8;
    if (lane_index() * kSectorWords >= Shape::kOwnRows / 16 * kWarpThreads) return;
#pragma unroll
    for (int skipped = 0; skipped < kOtherRows; skipped += 64)
      prefetch_to_l1(mask_words(loads.schedule, work, first_other + skipped) + lane_index() * kSectorWords);
  }

  template <bool kIsolates>
  __device__ void stream() {
    for (int item = 0;; ++item) {
      pipe.work_ready.wait(item & 1);
      const Work& work = pipe.work(item);
      const int tiles = warp_uniform(work.tiles) * (Shape::kOwnsQueries ? 1 : loads.group);
      if (tiles == 0) return;
      int until_claim = max(tiles - kClaimAhead, 0);
      const Span span = {warp_uniform(work.other.start), warp_uniform(work.other.length)};
      const auto is_masked = [](int, TileClass tile_class) { return tile_class == kMasked; };
      for_each_other_tile<Shape>(work, loads.group, is_masked, [&](int first_row, int head, bool needs_mask) {
        if (needs_mask && loads.schedule.mask.data != nullptr) prefetch_mask(work, first_row);
        pipe.may_claim.arrive_if(until_claim-- == 0 && lane_index() == 0);
        load_other_tile<kIsolates>(span, first_row, head, needs_mask);
      });
    }
  }

  template <bool kIsolates>
  __device__ void load_other_tile(const Span& span, int first_row, int head, bool needs_mask) {
    const int stage = cursor.stage;
    const auto values = Pipe::value_cursor(cursor);
    typename Pipe::Info& info = pipe.infos[stage];
    auto& landed = kIsolates ? pipe.landed : pipe.full;
    pipe.empty[0][stage].wait(cursor.previous_phase());
    if (elect_one()) {
      loads.other[0].copy(pipe.keywide[stage], span, first_row, head, landed[0][stage]);
      info.first_row = first_row;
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

    pipe.empty[1][values.stage].wait(values.previous_phase());
    if (elect_one()) {
      loads.other[1].copy(pipe.valuewide[values.stage], span, first_row, head, landed[1][values.stage]);
      landed[1][values.stage].arrive_expecting(sizeof(pipe.valuewide[0]));
    }
    if constexpr (kIsolates) isolate_and_publish(needs_mask);
    cursor.advance();
  }

  __device__ void isolate_and_publish(bool needs_mask) {
    const int stage = cursor.stage;
    const auto values = Pipe::value_cursor(cursor);
    pipe.landed[0][stage].wait(cursor.phase);
    pipe.landed[1][values.stage].wait(values.phase);
#pragma unroll 1
    for (int row = lane_index(); needs_mask && row < kOtherRows; row += kWarpThreads)
      isolate_row(pipe.keywide[stage], pipe.valuewide[values.stage], pipe.infos[stage], row);
    fence_async_proxy();
    pipe.full[0][stage].arrive_as_warp();
    pipe.full[1][values.stage].arrive_as_warp();
  }

  const Loads& loads;
  Pipe& pipe;
  typename Pipe::Cursor cursor;
};

}  // namespace jax_mla::prefill::sm90
