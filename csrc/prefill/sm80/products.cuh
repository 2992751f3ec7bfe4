// A warp's matrix products with mma.sync, on swizzled tiles in shared memory.
#pragma once

#include "prefill/tile.cuh"

namespace jax_mla::prefill::sm80 {

// A warp's part of a tile, in squares of 16 rows by 16 columns. It has the rows from `first_row` on. With
// `kGroups` groups of warps across the tile, it has that share of each slab's columns, from square
// `first_square` on.
template <class TileType, int kGroups = 1>
class Squares {
  static constexpr int kPerSlab = kSlabColumns / 16 / kGroups;

 public:
  __device__ Squares(const TileType& tile, int first_row = 0, int first_square = 0)
      : start(tile.at(first_row)), first_square(first_square) {}

  // The left operand, from a tile that is summed along its columns or along its rows.
  __device__ Fragment left(int down, int across) const {
    return load_matrices(at(down, across, fragment_offset(0, 0)));
  }
  __device__ Fragment left_transposed(int down, int across) const {
    return load_matrices_transposed(at(down, across, right_fragment_offset(0)));
  }

  // Likewise two right operands, of 8 columns of the product each.
  __device__ Fragment right_transposed(int down, int across) const {
    return load_matrices(at(down, across, right_fragment_offset(0)));
  }
  __device__ Fragment right(int down, int across) const {
    return load_matrices_transposed(at(down, across, fragment_offset(0, 0)));
  }

  // The inverse of `left`.
  __device__ void store(int down, int across, const Fragment& values) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int offset = swizzled_offset(lane_row(), 0) + 2 * lane_column() ^ i / 2 * kVectorBytes;
      store_shared(at(down, across, offset) + i % 2 * kAtomBytes, values.word[i]);
    }
  }

 private:
  // The swizzle makes a step within a slab an exclusive or. All else is a constant that the instruction
  // holds.
  __device__ SharedAddress at(int down, int across, int lane_offset) const {
    constexpr int kSquareBytes = 2 * kVectorBytes;
    return (start + (lane_offset ^ first_square * kSquareBytes) ^ across % kPerSlab * kSquareBytes) +
           down * 16 * kSlabBytes + across / kPerSlab * TileType::kSlabStride;
  }

  const SharedAddress start;
  const int first_square;
};

// sums += left * right over `kSteps` squares. left(row_tile, step) and right(step, square) give the operands.
template <class Element, int kSteps, int kRowTiles, int kFloats, class Left, class Right>
__device__ inline void multiply(float (&sums)[kRowTiles][kFloats], Left left, Right right) {
#pragma unroll
  for (int step = 0; step < kSteps; ++step) {
    Fragment rows[kRowTiles];
#pragma unroll
    for (int tile = 0; tile < kRowTiles; ++tile) rows[tile] = left(tile, step);
#pragma unroll
    for (int square = 0; square < kFloats / 8; ++square) {
      const Fragment columns = right(step, square);
#pragma unroll
      for (int tile = 0; tile < kRowTiles; ++tile) {
        warp_mma<Element>(sums[tile] + 8 * square, rows[tile], columns.word);
        warp_mma<Element>(sums[tile] + 8 * square + 4, rows[tile], columns.word + 2);
      }
    }
  }
}

// products = own rows . streamed rows, for a warp with the rows from `first_row` and `first_other` on.
template <class Element, int kRowTiles, int kFloats, class Own, class Other>
__device__ inline void multiply_rows(float (&products)[kRowTiles][kFloats], const Own& own, int first_row,
                                     const Other& other, int first_other) {
#pragma unroll
  for (int i = 0; i < kRowTiles * kFloats; ++i) products[i / kFloats][i % kFloats] = 0.f;
  const Squares<Own> rows(own, first_row);
  const Squares<Other> columns(other, first_other);
  multiply<Element, 4 * Own::kSlabs>(
      products, [&](int tile, int step) { return rows.left(tile, step); },
      [&](int step, int square) { return columns.right_transposed(square, step); });
}

// Scales and rounds 16 rows of an accumulator into a tile.
template <class Element, int kFloats, class Target>
__device__ inline void stage_rows(const Target& target, int down, const float (&values)[kFloats],
                                  const float (&factors)[2]) {
#pragma unroll
  for (int square = 0; square < kFloats / 8; ++square) {
    float scaled[8];
#pragma unroll
    for (int i = 0; i < 8; ++i) scaled[i] = values[8 * square + i] * factors[half_of(i)];
    target.store(down, square, to_fragment<Element>(scaled));
  }
}

}  // namespace jax_mla::prefill::sm80
