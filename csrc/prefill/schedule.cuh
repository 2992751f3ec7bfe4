// Hands out work: one tile of own rows, for one head, at a time.
#pragma once

#include <algorithm>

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

// Sequence `index`, less `tiles_before`.
__device__ inline Sequence sequence_at(const Schedule& schedule, int index) {
  if (schedule.sequences != nullptr) return schedule.sequences[index];
  Sequence sequence = schedule.first;
  sequence.own.start = index * sequence.own.length;
  sequence.other.start = index * sequence.other.length;
  return sequence;
}

// The other rows that row `row` of the tile sees by its index.
__device__ inline Interval visible_rows(const MaskRule& rule, const Work& work, int row) {
  const Interval seen = visible_from(work.own.position + work.first_row + row, rule);
  const int length = work.first_row + row < work.own.length ? work.other.length : 0;
  return {max(seen.begin - work.other.position, 0), min(seen.end - work.other.position, length)};
}

// The mask's words for the own tile against the block of other rows that holds `other_row`.
__device__ inline const uint32_t* mask_words(const Schedule& schedule, const Work& work, unsigned other_row) {
  return work.mask + uint64_t{other_row / 64} * unsigned(schedule.mask.own_blocks * kWarpThreads);
}

// Which of a thread's scores to keep, for the 16 rows from `first_row` against the `kColumns` other rows from
// `first_other`. Both `load` and `derive` come before `apply`, and can hide behind the product.
template <int kColumns>
struct MaskBits {
  uint32_t words[ceil_div(kColumns, 64)] = {};  // As in MaskWords.

  // If there is a mask.
  __device__ void load(const Schedule& schedule, const Work& work, int first_row, int first_other) {
    if (schedule.mask.data == nullptr) return;
#pragma unroll
    for (int i = 0; i < ceil_div(kColumns, 64); ++i)
      words[i] = __ldg(mask_words(schedule, work, first_other + 64 * i) + first_row / 16 * kWarpThreads +
                       lane_index());
  }

  // If there is none. `tags` are those of the other rows.
  __device__ void derive(const Schedule& schedule, const Work& work, int first_row, int first_other,
                         const Tag* tags) {
    if (schedule.mask.data != nullptr) return;
    const int row = first_row + lane_row();
    Interval rows[2];
    const auto find_rows = [&](const MaskRule& rule) {
#pragma unroll
      for (int half = 0; half < 2; ++half) rows[half] = visible_rows(rule, work, row + 8 * half);
    };
    // Without chunks there is no branch between the rows, and their latencies overlap.
    const MaskRule rule = schedule.own_tags == nullptr
                              ? schedule.rule
                              : MaskRule{MaskRule::kUnbounded, MaskRule::kUnbounded, 0};
    rule.chunk == 0 ? find_rows({rule.before, rule.after, 0}) : find_rows(rule);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
#pragma unroll
      for (int first = first_other & -64; uint32_t& word : words) {
        const uint32_t kept = bits_below(rows[half].end - first) & ~bits_below(rows[half].begin - first);
        word |= (kept & 0x33333333u) << 2 * half;
        first += 64;
      }
    }
    if (schedule.own_tags != nullptr) compare_tags(schedule, work, first_row, first_other, tags);
  }

  __device__ void apply(float (&scores)[kColumns / 2], int first_other) const {
#pragma unroll
    for (int i = 0; i < kColumns / 2; ++i) {
      const uint32_t word = words[i / 32] >> first_bit(first_other);
      if (!(word & 1u << i % 32)) scores[i] = -INFINITY;
    }
  }

 private:
  static __device__ int first_bit(int first_other) { return kColumns < 64 ? first_other % 64u / 2 : 0; }

  // For the scores of a thread's first row that lie before a column. Those of its second row mean nothing.
  static __device__ uint32_t bits_below(int column) {
    const unsigned own = max(column - lane_column(), 0);
    return __funnelshift_lc(~0u, 0u, own / 8 * 4 + min(own % 8, 2u));
  }

  __device__ void compare_tags(const Schedule& schedule, const Work& work, int first_row, int first_other,
                               const Tag* tags) {
    const auto own_tag = [&](int half) {
      const int row = min(work.first_row + first_row + 8 * half + lane_row(), work.own.length - 1);
      return schedule.own_tags[work.own.start + row];
    };
    const Tag own[2] = {own_tag(0), own_tag(1)};
    const VisiblePositions seen[2] = {{own[0].position, schedule.rule}, {own[1].position, schedule.rule}};
#pragma unroll
    for (int word = 0; word < ceil_div(kColumns, 64); ++word) {
      // Unrolled further, the tags would take registers that a running product needs.
#pragma unroll 2
      for (int block = 0; block < std::min(kColumns, 64) / 8; ++block) {
        const int4 pair = *reinterpret_cast<const int4*>(tags + 64 * word + 8 * block + lane_column());
        uint32_t hidden = 0;
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          if (pair.x != own[half].segment | !seen[half].has(pair.y)) hidden |= 1 << 2 * half;
          if (pair.z != own[half].segment | !seen[half].has(pair.w)) hidden |= 2 << 2 * half;
        }
        words[word] &= ~(hidden << 4 * block + first_bit(first_other));
      }
    }
  }
};

// The last two steps at once.
template <int kFloats>
__device__ inline void mask_scores(float (&scores)[kFloats], const Schedule& schedule, const Work& work,
                                   int first_row, int first_other, const Tag* tags,
                                   MaskBits<2 * kFloats> bits) {
  bits.derive(schedule, work, first_row, first_other, tags);
  bits.apply(scores, first_other);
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
    if (!(schedule.sequences == nullptr ? place_in_batch(work, item) : place_in_table(work, item))) {
      work.tiles = 0;
      return;
    }
    const Sequence sequence = sequence_at(schedule, index);
    work.sequence = index;
    work.own = sequence.own;
    work.other = sequence.other;
    work.invalid = sequence.invalid;
    __syncwarp();
    const MaskWords& mask = schedule.mask;
    if (mask.data != nullptr) {
      work.mask = mask.data +
                  (int64_t{index} * mask.other_blocks * mask.own_blocks + work.first_row / 16) * kWarpThreads;
    }
    schedule.classes == nullptr ? find_tiles_by_rule(work) : find_tiles_by_class(work);
  }

 private:
  struct Place {
    unsigned head;
    int first_row;
  };

  // These two find the item's sequence, head and rows, or return false if there is no such item.
  //
  // Sequences that are all alike pool their heads.
  __device__ bool place_in_batch(Work& work, unsigned item) {
    const unsigned pool = heads * schedule.sequence_count;
    if (item >= pool * ceil_div(schedule.first.own.length, kOwnRows)) return false;
    const Place place = place_among(pool, schedule.first, item, true);
    index = place.head / heads;
    work.head = place.head % heads;
    work.first_row = place.first_row;
    return true;
  }

  // A block's items ascend, so the search goes on from the last one.
  __device__ bool place_in_table(Work& work, int item) {
    for (int passed = kWarpThreads; passed == kWarpThreads; index += passed) {
      const int next = index + 1 + lane_index();
      passed = __popc(__ballot_sync(kAllLanes, next <= schedule.sequence_count &&
                                                   schedule.sequences[next].tiles_before * heads <= item));
    }
    if (index == schedule.sequence_count) return false;
    const Sequence& sequence = schedule.sequences[index];
    const Place place = place_among(heads, sequence, item - sequence.tiles_before * heads,
                                    index + 1 == schedule.sequence_count);
    work.head = place.head;
    work.first_row = place.first_row;
    return true;
  }

  __device__ Place place_among(unsigned heads, const Sequence& sequence, unsigned item, bool is_last) const {
    const unsigned tiles = ceil_div(sequence.own.length, kOwnRows);
    const int reach =
        min(sequence.other.length, schedule.reach == nullptr ? INT32_MAX : __ldg(schedule.reach));
    unsigned section = max(section_tokens / unsigned(max(reach, kOwnRows)), 1u);
    section = ceil_div(heads, max((heads + section / 2) / section, 1u));  // Leaves no small one at the end.
    // The very last section has two waves of items or more, so that its long ones do not finish alone.
    const unsigned last_section = is_last ? min(max(section, ceil_div(2 * gridDim.x, tiles)), heads) : 0;
    const unsigned earlier_heads = heads - last_section;
    unsigned first_head = item / tiles / section * section;
    section = min(section, earlier_heads - first_head);
    if (item >= earlier_heads * tiles) {
      first_head = earlier_heads;
      section = last_section;
    }
    item -= first_head * tiles;
    return {first_head + item % section,
            int(kOwnsQueries ? tiles - 1 - item / section : item / section) * kOwnRows};
  }

  // There is always at least one tile, fully masked if need be.
  __device__ void find_tiles_by_rule(Work& work) const {
    const int rows = min(work.own.length - work.first_row, kOwnRows);
    const Interval top = visible_rows(schedule.rule, work, 0),
                   bottom = visible_rows(schedule.rule, work, rows - 1);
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
