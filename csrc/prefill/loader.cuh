// The warpgroup that claims work and loads tiles, for every pass.
//
// Each side has a *key-wide* matrix (q or k), and a *value-wide* one (v or the output's gradient).
#pragma once

#include "prefill/matrix.cuh"
#include "prefill/schedule.cuh"

namespace jax_mla::prefill {

constexpr int kMathWarps = 8;
constexpr int kMathThreads = kMathWarps * kWarpThreads;
constexpr int kThreads = kMathThreads + kWarpgroupThreads;

// An output, and what its rows outside all sequences hold.
struct Fill {
  void* data;
  int words_per_token;
  float value;
};

inline Fill zero_fill(const Columns& part) { return {part.data, part.heads * part.width / 2, 0.f}; }

struct LoadParams {
  Schedule schedule;
  int own_heads;
  int group;  // Query heads per kv head.
  int section_tokens;
  int64_t most_items;
  const float* other_statistics[2];  // [tokens, heads], copied with each tile when the queries are streamed
  Fill fills[3];
  MatrixReader own[2], other[2];
};

template <class Shape>
struct Pipeline {
  static constexpr int kStages = 2;
  static constexpr int kOtherRows = Shape::kOtherRows;
  using Cursor = RingCursor<kStages>;

  // What comes with a key-wide tile.
  struct alignas(16) TileInfo {
    Tag tags[kOtherRows];
    float statistics[2][Shape::kOwnsQueries ? 1 : kOtherRows];
    int first_row, head, needs_mask;
  };

  // The key-wide tile, and in the backward pass the value-wide one after it.
  using OwnKeyWide = Tile<Shape::kOwnRows, Shape::kDim>;
  using OwnValueWide = Tile<Shape::kOwnRows, Shape::kDimV>;
  Tile<Shape::kOwnRows, Shape::kDim + (Shape::kIsBackward ? Shape::kDimV : 0)> own;
  Tile<kOtherRows, Shape::kDim> keywide[kStages];
  Tile<kOtherRows, Shape::kDimV> valuewide[kStages];
  TileInfo infos[kStages];
  // The scheduler is at most three items ahead of the one whose result is being stored.
  Work works[4];
  Barrier own_full, own_empty, work_ready, may_claim;
  Barrier full[2][kStages], empty[2][kStages];  // Key-wide, then value-wide.
  Barrier swapped[kStages];                     // Between the warpgroups of the backward pass.

  __device__ void init() {
    for (Barrier* barrier : {&own_full, &work_ready, &may_claim}) barrier->init(1);
    own_empty.init(kMathWarps);
    for (Barrier& barrier : swapped) barrier.init(kMathWarps);
    for (int which = 0; which < 2; ++which) {
      for (Barrier& barrier : full[which]) barrier.init(1);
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
  __device__ Loader(const LoadParams& loads, Pipe& pipe) : loads(loads), pipe(pipe) {}

  __device__ void run(int warp) {
    if (warp == 0) {
      load_own_tiles();
    } else if (warp == 1) {
      stream_other_tiles();
    } else {
      fill_gaps(2 * blockIdx.x + warp - 2, 2 * gridDim.x);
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
          const TileClass own_class = classify(work, base + lane_index());
          const uint32_t masked = __ballot_sync(kAllLanes, own_class == kMasked);
          for (uint32_t left = __ballot_sync(kAllLanes, own_class != kSkipped); left; left &= left - 1) {
            pipe.may_claim.arrive_if(tiles_left-- == claim_at && lane_index() == 0);
            const int lane = __ffs(left) - 1;
            load_other_tile(span, (base + lane) * kOtherRows, head, masked >> lane & 1);
          }
        }
      }
    }
  }

  static __device__ TileClass classify(const Work& work, int tile) {
    if (tile >= work.range.end) return kSkipped;
    if (work.classes != nullptr) return work.classes[tile];
    return work.seen_by_all.covers(tile * kOtherRows, kOtherRows) ? kUnmasked : kMasked;
  }

  __device__ void load_other_tile(const Span& span, int first_row, int head, bool needs_mask) {
    const int stage = cursor.stage;
    typename Pipe::TileInfo& info = pipe.infos[stage];
    pipe.empty[0][stage].wait(cursor.previous_phase());
    if (elect_one()) {
      loads.other[0].copy(pipe.keywide[stage], span, first_row, head, pipe.full[0][stage]);
      info.first_row = first_row;
      info.head = head;
      info.needs_mask = needs_mask;
    }
    const bool needs_tags = needs_mask && loads.schedule.other_tags != nullptr;
    if (needs_tags || !Shape::kOwnsQueries) {
#pragma unroll
      for (int pass = 0; pass < kOtherRows / kWarpThreads; ++pass) {
        const int row = pass * kWarpThreads + lane_index(), token = span.start + first_row + row;
        const bool exists = first_row + row < span.length;
        if (needs_tags) copy_value_async(info.tags[row], loads.schedule.other_tags + token, exists);
        if constexpr (!Shape::kOwnsQueries) {
          const int index = token * loads.own_heads * loads.group + head;
          copy_value_async(info.statistics[0][row], loads.other_statistics[0] + index, exists);
          copy_value_async(info.statistics[1][row], loads.other_statistics[1] + index, exists);
        }
      }
      pipe.full[0][stage].track_async_copies();
    }
    __syncwarp();
    if (elect_one()) pipe.full[0][stage].arrive_expecting(sizeof(pipe.keywide[0]));

    pipe.empty[1][stage].wait(cursor.previous_phase());
    if (elect_one()) {
      loads.other[1].copy(pipe.valuewide[stage], span, first_row, head, pipe.full[1][stage]);
      pipe.full[1][stage].arrive_expecting(sizeof(pipe.valuewide[0]));
    }
    cursor.advance();
  }

  // All filling warps of the grid share each gap between two spans.
  __device__ void fill_gaps(int warp, int warps) const {
    const Schedule& schedule = loads.schedule;
    for (int base = 0; base <= schedule.sequence_count; base += kWarpThreads) {
      const int index = base + lane_index();
      Interval gap = {0, 0};
      if (index <= schedule.sequence_count) {
        if (index > 0)
          gap.begin = schedule.sequences[index - 1].own.start + schedule.sequences[index - 1].own.length;
        gap.end = schedule.sequences[index].own.start;
      }
      for (uint32_t left = __ballot_sync(kAllLanes, gap.begin < gap.end); left; left &= left - 1) {
        const int begin = __shfl_sync(kAllLanes, gap.begin, __ffs(left) - 1);
        const int end = __shfl_sync(kAllLanes, gap.end, __ffs(left) - 1);
#pragma unroll 1
        for (int token = begin + (warp + warps - begin % warps) % warps; token < end; token += warps) {
#pragma unroll
          for (const Fill& fill : loads.fills) {
            float* row = static_cast<float*>(fill.data) + int64_t{token} * fill.words_per_token;
#pragma unroll 2
            for (int word = lane_index(); word < fill.words_per_token; word += kWarpThreads)
              row[word] = fill.value;
          }
        }
      }
    }
  }

  const LoadParams& loads;
  Pipe& pipe;
  typename Pipe::Cursor cursor;
};

}  // namespace jax_mla::prefill
