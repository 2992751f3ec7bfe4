// A worker's share of the plan, and the pieces that it consists of.
#pragma once

#include "common/mask.cuh"
#include "common/softmax.cuh"
#include "latent/problem.cuh"

namespace jax_mla::latent {

constexpr int kWholeUnit = -1;

// The tiles that a piece takes from one cache.
struct Stretch {
  int first_key, tiles;
  int length;  // Keys from here on do not count.
};

struct Share {
  Cut begin, end;

  explicit __device__ Share(const Cut* cuts)
      : begin{warp_uniform(cuts[0].unit), warp_uniform(cuts[0].tile)},
        end{warp_uniform(cuts[1].unit), warp_uniform(cuts[1].tile)} {}

  __device__ int pieces() const { return end.unit - begin.unit + (end.tile > 0); }
  __device__ int first_tile(int piece) const { return piece == 0 ? begin.tile : 0; }
  __device__ bool cuts_short(int piece) const { return begin.unit + piece == end.unit; }

  // A unit's tiles are those of the first cache, then those of the second. A piece has at least one, fully
  // masked if need be, so that an empty request takes the same path as any other.
  template <class Core>
  __device__ Stretch stretch(const Problem& problem, int piece, int request, int cache) const {
    constexpr int kTileKeys = Core::kTileKeys;
    const int length = problem.length<Core::kSparse>(0, request).value;
    const int second_length = Core::kSparse ? problem.length<true>(1, request).value : 0;
    const int boundary = ceil_div<unsigned>(length, kTileKeys),
              all = boundary + ceil_div<unsigned>(second_length, kTileKeys);
    const int first = first_tile(piece), last = cuts_short(piece) ? min(end.tile, all) : all;
    if (cache == 1) {
      const int skipped = max(first - boundary, 0);
      return {skipped * kTileKeys, max(last - boundary - skipped, 0), second_length};
    }
    return {first * kTileKeys, last > first ? max(min(last, boundary) - first, 0) : 1,
            last > first ? length : 0};
  }
};

// Consecutive tiles of one unit, as the cores see them.
struct Piece {
  RowBlock block;
  int length, first_key, tiles;
  Interval seen_by_all;  // Dense tiles within it need no mask.
  int partial;           // The slot for the result, or kWholeUnit if it is final.
  float scale_log2;
  int invalid;  // Final once the last tile has landed.
};

__device__ inline Interval keys_of_row(const Problem& problem, const Piece& piece, int row) {
  const int position = piece.length - problem.q_len + problem.query_row(piece.block, row).token;
  const MaskRule rule = {MaskRule::kUnbounded, problem.causal ? 0 : MaskRule::kUnbounded, 0};
  return {0, min(visible_from(position, rule).end, piece.length)};
}

template <class Core>
__device__ inline Piece make_piece(const Problem& problem, const Share& share, int index,
                                   const RowBlock& block) {
  const Stretch stretch = share.stretch<Core>(problem, index, block.request, 0);
  Piece piece = {block, stretch.length, stretch.first_key, stretch.tiles};
  piece.seen_by_all = keys_of_row(problem, piece, 0);
  const bool opens = share.first_tile(index) == 0;
  piece.partial = opens && !share.cuts_short(index) ? kWholeUnit : partial_slot(blockIdx.x, opens);

  float descale = problem.descale_q == nullptr ? 1.f : __ldg(problem.descale_q);
  if constexpr (Core::kFp8) descale *= problem.keys[0].cache.single_scale();
  // The masks need a positive scale. Zero comes from quantising a query of zeros.
  piece.scale_log2 = fmaxf(problem.softmax_scale * kLog2E * descale, FLT_MIN);
  piece.invalid = !(descale >= 0.f) | problem.length<Core::kSparse>(0, block.request).invalid;
  if constexpr (Core::kSparse) {
    piece.tiles += share.stretch<Core>(problem, index, block.request, 1).tiles;
    piece.invalid |= problem.length<true>(1, block.request).invalid;
  }
  return piece;
}

// Masks a warp's dense scores, for the 16 rows from `first_row` against the tile at `first_key`.
template <int kFloats>
__device__ inline void mask_scores(float (&scores)[kFloats], const Problem& problem, const Piece& piece,
                                   int first_row, int first_key) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    mask_row(scores, half, first_key, keys_of_row(problem, piece, first_row + 8 * half + lane_row()));
  }
}

// Masks the scores of keys whose bit in `present` is clear.
template <int kFloats>
__device__ inline void mask_absent(float (&scores)[kFloats], uint64_t present) {
  present >>= lane_column();
#pragma unroll
  for (int i = 0; i < kFloats; ++i) {
    if (!(present >> column_of(i) & 1)) scores[i] = -INFINITY;
  }
}

}  // namespace jax_mla::latent
