// Which keys a query sees.
#pragma once

#include "common/mask.cuh"
#include "decode/problem.cuh"

namespace jax_mla::decode {

__device__ inline Interval keys_from_start(const MaskParams& mask, const RowBlock& block, int length) {
  return {mask.starts == nullptr ? 0 : max(__ldg(mask.starts + block.request), 0), length};
}

// Those of the keys `within` that a dense request's token sees, tree aside. Both ends rise with the token.
__device__ inline Interval keys_of_token(const MaskParams& mask, const RowBlock& block, int length,
                                         Interval within, int token) {
  const Interval seen = mask.bounds == nullptr ? visible_from(length - block.q_len + token, mask.rule)
                                               : mask.bounds[block.first_token + token];
  return {max(seen.begin, within.begin), min(seen.end, within.end)};
}

// Where a token's keys end in a plain call.
__device__ inline int plain_end(const Problem& problem, int length, int token) {
  return problem.mask.rule.after == 0 ? length - problem.queries.q_len + token + 1 : length;
}

// Which of a thread's dense scores count, in 16 bits for each of its rows. It is found while the scores
// are still on their way.
class TileMask {
 public:
  // For a warp with the 16 rows from `first_row`, against the tile at `first_key`.
  template <class Core, class Piece>
  __device__ void find(const Problem& problem, const Piece& piece, int first_row, int first_key) {
    const RowBlock& block = piece.block;
#pragma unroll 1
    for (int half = 1; half >= 0; --half) {
      const int token = problem.queries.token_of(block, block.first_row + first_row + 8 * half + lane_row());
      const Interval within = piece.ranges[0].keys;
      const Interval seen = Core::kTrimsUnits
                                ? keys_of_token(problem.mask, block, piece.length, within, token)
                                : Interval{0, min(plain_end(problem, piece.length, token), within.end)};
      uint32_t bits = visible_bits(first_key, seen);
      if (Core::kTrimsUnits && problem.mask.tree != nullptr) {
        const int first_column = first_key + lane_column() - (piece.length - block.q_len),
                  q_len = block.q_len;
        const bool* sees =
            problem.mask.tree + int64_t{block.first_token + token} * problem.mask.tree_width + first_column;
#pragma unroll
        for (int bit = 0; bit < Core::kTileKeys / 4; ++bit) {
          const int column = bit / 2 * 8 + bit % 2;
          const bool seen = static_cast<unsigned>(first_column + column) >= q_len || sees[column];
          bits &= ~(!seen << bit);
        }
      }
      kept = __byte_perm(bits, kept, 0x5410);
    }
  }

  template <int kFloats>
  __device__ void apply(float (&scores)[kFloats]) const {
    static_assert(kFloats <= 32, "a row's scores must fit half a word");
    mask_row(scores, 0, kept);
    mask_row(scores, 1, kept >> 16);
  }

 private:
  uint32_t kept = 0;
};

// Masks the scores of keys whose bit in `present` is clear.
template <int kFloats>
__device__ inline void mask_absent(float (&scores)[kFloats], uint64_t present) {
  present >>= lane_column();
#pragma unroll
  for (int i = 0; i < kFloats; ++i) {
    if (!(present >> column_of(i) & 1)) scores[i] = -INFINITY;
  }
}

}  // namespace jax_mla::decode
