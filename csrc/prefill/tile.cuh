// Tiles of a sequence in shared memory, and the storing of results.
#pragma once

#include "common/copy.cuh"
#include "common/store.cuh"
#include "prefill/params.h"

namespace jax_mla::prefill {

// A swizzled tile in shared memory, slab after slab.
template <int kRows_, int kColumns>
struct alignas(kAtomBytes) Tile {
  static constexpr int kRows = kRows_;
  static constexpr int kSlabs = kColumns / kSlabColumns;
  static constexpr int kSlabStride = kRows * kSlabBytes;
  uint8_t bytes[kSlabs * kSlabStride];

  __device__ SharedAddress at(int row = 0, int slab = 0) const {
    return shared_address(bytes) + row * kSlabBytes + slab * kSlabStride;
  }
};

// Says where the f32 sums of the queries' gradient are. Their tiles start with their sequence, which a spare
// tile for each makes room for.
struct SumTiles {
  float4* data;
  int tiles;  // For each head.

  explicit SumTiles(const BackwardParams& params)
      : data(reinterpret_cast<float4*>(params.dq_sums)),
        tiles(sum_tiles(params.q.nope.tokens, params.schedule.sequence_count)) {}

  static __device__ int first_tile(int sequence, int first_token) {
    return first_token / kSumRows + sequence + 1;
  }
};

// What comes with each streamed tile.
template <class Shape>
struct alignas(16) TileInfo {
  Tag tags[Shape::kOtherRows];
  float statistics[2][Shape::kOwnsQueries ? 1 : Shape::kOtherRows];  // Of streamed queries: log2_sum_exp and
                                                                     // delta.
  int first_row, needs_mask;
};

// Stores 16 bytes at `column` of a matrix's row, which is token * heads + head, or negative to store nothing.
__device__ inline void store_vector(const Matrix& matrix, int row, int column, uint4 bytes) {
  const bool in_rope = column >= matrix.nope.width;
  const int width = in_rope ? matrix.rope.width : matrix.nope.width;
  column -= in_rope ? matrix.nope.width : 0;
  uint16_t* data = static_cast<uint16_t*>(in_rope ? matrix.rope.data : matrix.nope.data);
  // As store_if, but results are the first to leave the L2.
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %5, 0; @p st.global.cs.v4.b32 [%0], {%1, %2, %3, %4}; }" ::"l"(
                   data + column + int64_t{row} * width),
               "r"(bytes.x), "r"(bytes.y), "r"(bytes.z), "r"(bytes.w), "r"((row >= 0) & (column < width)));
}

// Stores a warp's accumulator from `first_column` on.
template <class Element, int kFloats>
__device__ inline void store_tile(const Matrix& matrix, const float (&values)[kFloats],
                                  const float (&factors)[2], const int (&rows)[2], int first_column,
                                  StagingAtom& staging) {
  store_rows<Element>(values, factors, rows, staging, [&](int row, int slab, int vector, uint4 bytes) {
    store_vector(matrix, row, first_column + slab * kSlabColumns + vector * 8, bytes);
  });
}

}  // namespace jax_mla::prefill
