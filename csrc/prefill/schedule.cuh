// Hands out work: one tile of own rows, for one head, at a time.
#pragma once

#include "common/mask.cuh"
#include "prefill/heuristics.h"

namespace jax_mla::prefill {

struct Work {
  Span own, other;
  int first_row;  // Within `own`.
  int sequence, head;
  int invalid;
  int tiles;             // Other tiles to visit for each other head. Zero when all work is done.
  Interval range;        // The tiles that those lie within.
  Interval seen_by_all;  // Other rows that need no mask.
  const TileClass* classes;
  const uint32_t* mask;  // The tile's first word, if there is a mask.

  template <int kOtherRows>
  __device__ TileClass class_of(int tile) const {
    if (tile < range.begin || tile >= range.end) return kSkipped;
    if (classes != nullptr) return classes[tile];
    return seen_by_all.covers(tile * kOtherRows, kOtherRows) ? kUnmasked : kMasked;
  }

  // The index in [tokens, heads] of row `row` of the tile, or -1 past the end of the sequence.
  __device__ int row_index(int row, int heads) const {
    return first_row + row < own.length ? (own.start + first_row + row) * heads + head : -1;
  }
};

// The other rows that row `row` of the tile sees by its index.
__device__ inline Interval visible_rows(const Schedule& schedule, const Work& work, int row) {
  if (work.first_row + row >= work.own.length) return {0, 0};
  if (schedule.own_tags != nullptr) return {0, work.other.length};
  const Interval seen = visible_from(work.own.position + work.first_row + row, schedule.rule);
  return {max(seen.begin - work.other.position, 0), min(seen.end - work.other.position, work.other.length)};
}

// A thread's bits of the mask, for the 16 rows from `first_row` against `kColumns` other rows. They are
// loaded before the scores are computed, which hides the wait.
template <int kColumns>
struct MaskBits {
  uint32_t words[ceil_div(kColumns, 64)] = {};

  __device__ void load(const Schedule& schedule, const Work& work, int first_row, int first_other) {
    if (schedule.mask.data == nullptr) return;
    const uint32_t* source = work.mask + first_row / 16 * kWarpThreads + lane_index();
#pragma unroll
    for (unsigned block = first_other / 64u; uint32_t& word : words)
      word = __ldg(source + uint64_t{block++} * unsigned(schedule.mask.own_blocks * kWarpThreads));
  }

  __device__ void apply(float (&scores)[kColumns / 2], int first_other) const {
#pragma unroll
    for (int i = 0; i < kColumns / 2; ++i) {
      const uint32_t word = words[i / 32] >> (kColumns < 64 ? first_other % 64u / 2 : 0);
      if (!(word & 1u << i % 32)) scores[i] = -INFINITY;
    }
  }
};

// Masks a warp's scores, for the 16 rows from `first_row` against the other rows from `first_other`, whose
// tags are at `tags`.
template <int kFloats>
__device__ inline void mask_scores(float (&scores)[kFloats], const Schedule& schedule, const Work& work,
                                   int first_row, int first_other, const Tag* tags,
                                   const MaskBits<2 * kFloats>& bits) {
  if (schedule.mask.data != nullptr) return bits.apply(scores, first_other);
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int row = first_row + 8 * half + lane_row();
    const Interval rows = visible_rows(schedule, work, row);
    if (schedule.own_tags == nullptr) {
      mask_row(scores, half, visible_bits(first_other, rows));
      continue;
    }
    if (!__all_sync(kAllLanes, rows.covers(first_other, 2 * kFloats)))
      mask_row(scores, half, visible_bits(first_other, rows));
    const Tag own = schedule.own_tags[work.own.start + min(work.first_row + row, work.own.length - 1)];
    const VisiblePositions seen(own.position, schedule.rule);
#pragma unroll
    for (int i = 2 * half; i < kFloats; i += 4) {
      const int4 pair = *reinterpret_cast<const int4*>(tags + column_of(i) + lane_column());
      if (pair.x != own.segment || !seen.has(pair.y)) scores[i] = -INFINITY;
      if (pair.z != own.segment || !seen.has(pair.w)) scores[i + 1] = -INFINITY;
    }
  }
}

// Run by one warp. Items go by sequence, then by section of heads, then from the longest tile to the shortest
// under a causal mask. A section's streamed rows fit the L2.
template <int kOwnRows, int kOtherRows, bool kOwnsQueries>
class Scheduler {
 public:
  // `section_tokens` is how many streamed tokens, summed over own heads, fit the L2.
  __device__ Scheduler(const Schedule& schedule, int heads, int section_tokens)
      : schedule(schedule), heads(heads), section_tokens(section_tokens) {}

  // Writes to shared memory as it goes, since the warp has few registers.
  // Every item comes from the counter, so one that another waits for belongs to a block that is running.
  __device__ void claim(Work& work, bool first) {
    int item = first ? blockIdx.x : gridDim.x;
    if (schedule.claimed_items != nullptr && lane_index() == 0) item = atomicAdd(schedule.claimed_items, 1);
    item = warp_uniform(item);
    find_sequence(item);
    if (index == schedule.sequence_count) {
      work.tiles = 0;
      return;
    }
    const Sequence sequence = schedule.sequences[index];
    work.sequence = index;
    work.own = sequence.own;
    work.other = sequence.other;
    work.invalid = sequence.invalid;
    choose_tile(work, item - sequence.tiles_before * heads);
    __syncwarp();
    const MaskWords& mask = schedule.mask;
    if (mask.data != nullptr) {
      work.mask = mask.data +
                  (int64_t{index} * mask.other_blocks * mask.own_blocks + work.first_row / 16) * kWarpThreads;
    }
    schedule.classes == nullptr ? find_tiles_by_rule(work) : find_tiles_by_class(work);
  }

 private:
  // A block's items ascend, so the search goes on from the last one.
  __device__ void find_sequence(int item) {
    for (int passed = kWarpThreads; passed == kWarpThreads; index += passed) {
      const int next = index + 1 + lane_index();
      passed = __popc(__ballot_sync(kAllLanes, next <= schedule.sequence_count &&
                                                   schedule.sequences[next].tiles_before * heads <= item));
    }
  }

  __device__ void choose_tile(Work& work, unsigned item) const {
    const unsigned tiles = ceil_div(work.own.length, kOwnRows);
    unsigned section = max(section_tokens / unsigned(max(work.other.length, 1)), 1u);
    section = ceil_div(heads, max((heads + section / 2) / section, 1u));  // Leaves no small one at the end.
    // The very last section has two waves of items or more, so that its long ones do not finish alone.
    const bool is_last = index + 1 == schedule.sequence_count;
    const unsigned last_section = is_last ? min(max(section, ceil_div(2 * gridDim.x, tiles)), heads) : 0;
    const unsigned earlier_heads = heads - last_section;
    unsigned first_head = item / tiles / section * section;
    section = min(section, earlier_heads - first_head);
    if (item >= earlier_heads * tiles) {
      first_head = earlier_heads;
      section = last_section;
    }
    item -= first_head * tiles;
    work.head = first_head + item % section;
    work.first_row = (kOwnsQueries ? tiles - 1 - item / section : item / section) * kOwnRows;
  }

  // There is always at least one tile, fully masked if need be.
  __device__ void find_tiles_by_rule(Work& work) const {
    const int rows = min(work.own.length - work.first_row, kOwnRows);
    const Interval top = visible_rows(schedule, work, 0), bottom = visible_rows(schedule, work, rows - 1);
    const bool sees_any = top.begin < bottom.end;
    const int first = sees_any ? top.begin / kOtherRows : 0;
    work.tiles = sees_any ? ceil_div(bottom.end, kOtherRows) - first : 1;
    work.range = {first, first + work.tiles};
    // Queries past the end are never stored, but keys past the end would add to the queries' gradient.
    work.seen_by_all = kOwnsQueries || rows == kOwnRows ? Interval{bottom.begin, top.end} : Interval{0, 0};
    work.classes = nullptr;
  }

  __device__ void find_tiles_by_class(Work& work) const {
    const TileClass* classes =
        schedule.classes +
        (int64_t{index} * schedule.own_tiles + work.first_row / kOwnRows) * schedule.other_tiles;
    int tiles = 0, begin = INT32_MAX, end = 0;
    for (int tile = 4 * lane_index(); tile < schedule.other_tiles; tile += 4 * kWarpThreads) {
      const uint32_t four = __ldg(reinterpret_cast<const uint32_t*>(classes + tile));
      tiles += __popc(four);  // Each class but kSkipped has one bit.
      begin = four ? min(begin, tile) : begin;
      end = four ? tile + 4 : end;
    }
    tiles = __reduce_add_sync(kAllLanes, tiles);
    work.tiles = max(tiles, 1);
    work.range = tiles ? Interval{__reduce_min_sync(kAllLanes, begin), __reduce_max_sync(kAllLanes, end)}
                       : Interval{0, 1};
    work.seen_by_all = {0, 0};
    work.classes = tiles ? classes : nullptr;
  }

  const Schedule& schedule;
  const unsigned heads, section_tokens;
  int index = 0;
};

}  // namespace jax_mla::prefill
