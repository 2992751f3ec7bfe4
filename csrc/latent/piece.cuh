// A worker's share of the plan, and the pieces that it consists of.
#pragma once

#include "common/mask.cuh"
#include "latent/problem.cuh"

namespace jax_mla::latent {

constexpr int kWholeUnit = -1;

// Consecutive tiles of one unit. There is always at least one tile, fully masked if need be, so that an
// empty request takes the same path as any other.
struct Piece {
  RowBlock block;
  int length;  // Zero if the request's own is invalid.
  int first_key, tiles;
  Interval seen_by_all;  // Tiles within it need no mask.
  int partial;           // The slot for the result, or kWholeUnit if it is final.
};

struct Share {
  Cut begin, end;

  explicit __device__ Share(const Cut* cuts)
      : begin{warp_uniform(cuts[0].unit), warp_uniform(cuts[0].tile)},
        end{warp_uniform(cuts[1].unit), warp_uniform(cuts[1].tile)} {}

  __device__ int pieces() const { return end.unit - begin.unit + (end.tile > 0); }
};

__device__ inline Interval keys_of_row(const Problem& problem, const Piece& piece, int row) {
  const int position = piece.length - problem.q_len + problem.query_row(piece.block, row).token;
  const MaskRule rule = {MaskRule::kUnbounded, problem.causal ? 0 : MaskRule::kUnbounded, 0};
  return {0, min(visible_from(position, rule).end, piece.length)};
}

// Describes piece `index` of a share. Sets `invalid` if its request's length is impossible.
template <int kTileKeys>
__device__ inline Piece make_piece(const Problem& problem, const Share& share, int index, bool& invalid) {
  const int unit = share.begin.unit + index;
  Piece piece;
  piece.block = problem.row_block(unit);
  const int length = __ldg(problem.lengths + piece.block.request);
  invalid = static_cast<unsigned>(length) > problem.max_pages * problem.page_size;
  piece.length = invalid ? 0 : length;

  const int first_tile = index == 0 ? share.begin.tile : 0;
  const bool cut_short = unit == share.end.unit;
  const int all_tiles = ceil_div<unsigned>(piece.length, kTileKeys);
  piece.first_key = first_tile * kTileKeys;
  piece.tiles = max((cut_short ? min(share.end.tile, all_tiles) : all_tiles) - first_tile, 1);
  piece.partial = first_tile > 0 || cut_short ? partial_slot(blockIdx.x, first_tile == 0) : kWholeUnit;
  // Between two equal cuts, the tile that pads the piece belongs to the next worker.
  if (cut_short && share.end.tile == first_tile) piece.length = 0;
  piece.seen_by_all = keys_of_row(problem, piece, 0);
  return piece;
}

// Masks a warp's scores, for the 16 rows from `first_row` against the tile at `first_key`.
template <int kFloats>
__device__ inline void mask_scores(float (&scores)[kFloats], const Problem& problem, const Piece& piece,
                                   int first_row, int first_key) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    mask_row(scores, half, first_key, keys_of_row(problem, piece, first_row + 8 * half + lane_row()));
  }
}

}  // namespace jax_mla::latent
