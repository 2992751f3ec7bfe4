// The pieces that a worker's share of the plan consists of.
#pragma once

#include "decode/schedule/segments.cuh"

namespace jax_mla::decode {

constexpr int kWholeUnit = -1;

struct Share {
  Cut begin, end;

  explicit __device__ Share(const Cut* cuts)
      : begin{warp_uniform(cuts[0].unit), warp_uniform(cuts[0].tile)},
        end{warp_uniform(cuts[1].unit), warp_uniform(cuts[1].tile)} {}

  __device__ bool has_work() const { return !(end <= begin); }
};

// The tiles that a piece takes from one cache.
struct TileRange {
  int first_key, tiles;
  Interval keys;  // The others do not count.
};

// Consecutive tiles of one unit.
struct Piece {
  RowBlock block;
  TileRange ranges[2];
  int tiles, length;
  Interval seen_by_all;
  int partial;  // The buffer for the result, or kWholeUnit if it is final.
  // These replace it in a batch-invariant call. `segments` counts the whole unit's.
  int segment_tiles;
  uint8_t first_segment, segments;
  bool invalid;  // Final once the last tile has landed.
  bool is_last;
};

// Describes the piece of `unit` that starts at `at`, in a share that stops at `end`. Returns where the next
// one starts.
//
// A unit's tiles are those of the first cache, then those of the second. A piece has at least one, fully
// masked if need be, so that an empty request takes the same path as any other.
template <class Core>
__device__ inline Cut describe_piece(Piece& piece, const Problem& problem, const Unit<Core>& unit, Cut at,
                                     Cut end) {
  const int boundary = unit.tiles(0), all = unit.tiles(), first = at.tile;
  const Cut next = at.unit == end.unit ? end : Cut{at.unit + 1, 0};
  const int last = next.tile == 0 ? all : min(next.tile, all);
  piece.ranges[0] = last > first ? TileRange{first_tile_key(unit.keys[0]) + first * Core::kTileKeys,
                                             max(min(last, boundary) - first, 0), unit.keys[0]}
                                 : TileRange{0, 1, {0, 0}};
  if constexpr (Core::kSparse) {
    const int skipped = max(first - boundary, 0);
    piece.ranges[1] = {skipped * Core::kTileKeys, max(last - boundary - skipped, 0), unit.keys[1]};
  }
  piece.block = unit.block;
  piece.tiles = max(last - first, 1);
  piece.length = unit.length.value;
  piece.seen_by_all = last > first ? unit.seen_by_all : Interval{0, 0};
  piece.is_last = end <= next;
  if constexpr (Core::kInvariant) {
    const Segments segments(problem, unit);
    piece.segment_tiles = segments.tiles;
    piece.first_segment = first / unsigned(segments.tiles);
    piece.segments = segments.count;
  } else {
    piece.partial = first == 0 && next.tile == 0 ? kWholeUnit : partial_buffer(blockIdx.x, first == 0);
  }
  return next;
}

// Calls body(segment, first_key, end_key) for each of a piece's segments, counting from 0.
template <class Core, class Body>
__device__ inline void for_segments(const Piece& piece, Body body) {
  const int first_key = warp_uniform(piece.ranges[0].first_key),
            end_key = first_key + warp_uniform(piece.tiles) * Core::kTileKeys;
  if constexpr (Core::kInvariant) {
    for (int segment = 0, key = first_key; key < end_key; ++segment) {
      const int stop = min(key + warp_uniform(piece.segment_tiles) * Core::kTileKeys, end_key);
      body(segment, key, stop);
      key = stop;
    }
  } else {
    body(0, first_key, end_key);
  }
}

// The factor from scores to logits in base 2, or NaN if the descales are negative.
template <class Core>
__device__ inline float find_scale_log2(const Problem& problem) {
  float descale = problem.softmax.descale_q == nullptr ? 1.f : __ldg(problem.softmax.descale_q);
  if constexpr (Core::kFp8) descale *= problem.keys[0].cache.single_scale();
  // The masks need a positive scale. Zero comes from quantising a query of zeros.
  return descale >= 0.f ? fmaxf(problem.softmax.scale * kLog2E * descale, FLT_MIN) : NAN;
}

}  // namespace jax_mla::decode
