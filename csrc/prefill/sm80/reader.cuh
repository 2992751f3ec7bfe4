// Moves tiles between global and shared memory, with all threads of a block.
#pragma once

#include "prefill/schedule.cuh"
#include "prefill/tile.cuh"

namespace jax_mla::prefill::sm80 {

// Calls body(row, vector, offset) for this thread's share of one slab of a tile, with 8 neighbouring threads
// on a row.
template <int kRows, int kThreads, class Body>
__device__ inline void for_own_vectors(Body body) {
  constexpr int kRowsAtOnce = kThreads / kSlabVectors;
  static_assert(kRows % kRowsAtOnce == 0 && kRowsAtOnce % kAtomRows == 0, "threads must cover whole atoms");
  const int row = threadIdx.x / kSlabVectors, vector = threadIdx.x % kSlabVectors;
#pragma unroll
  for (int skipped = 0; skipped < kRows; skipped += kRowsAtOnce)
    body(row + skipped, vector, swizzled_offset(row, vector) + skipped * kSlabBytes);
}

// Rows past the end of a sequence, and columns past the matrix's width, arrive as zeros, so a neighbouring
// sequence's NaN cannot leak in.
struct MatrixReader {
  // The host works these out, which leaves a thread one multiplication for each copy.
  struct Slab {
    const uint8_t* data;
    uint32_t token_bytes, head_bytes;
    int vectors;
  };
  Slab slabs[kMaxDim / kSlabColumns];

  MatrixReader() = default;

  MatrixReader(const Matrix& matrix, int /*tile_rows*/) {
    for (int column = 0; Slab& slab : slabs) {
      const bool in_rope = matrix.rope.width > 0 && column >= matrix.nope.width;
      const Columns& part = in_rope ? matrix.rope : matrix.nope;
      const int first = column - (in_rope ? matrix.nope.width : 0);
      const uint32_t head_bytes = 2 * part.row_width;
      // One head may stand for all.
      slab = {static_cast<const uint8_t*>(part.data) + 2 * first, part.heads * head_bytes,
              part.heads == 1 ? 0 : head_bytes, (part.width - first) / 8};
      column += kSlabColumns;
    }
  }

  // Starts copying the tile that begins at row `first` of a span.
  template <int kThreads, class TileType>
  __device__ void copy(TileType& tile, Span span, int first, int head) const {
    const int rows = span.length - first;
#pragma unroll
    for (int index = 0; index < TileType::kSlabs; ++index) {
      const Slab& slab = slabs[index];
      const uint8_t* const source =
          slab.data + uint64_t{slab.token_bytes} * uint32_t(span.start + first) + slab.head_bytes * head;
      for_own_vectors<TileType::kRows, kThreads>([&](uint32_t row, int vector, int offset) {
        copy_vector_async(tile.at(0, index) + offset,
                          source + vector * kVectorBytes + uint64_t{slab.token_bytes} * row,
                          (int(row) < rows) & (vector < slab.vectors));
      });
    }
  }
};

// Writes the first `kColumns` of a tile to the work's own rows.
template <int kThreads, int kColumns, class TileType>
__device__ inline void write_tile(const Matrix& matrix, const TileType& tile, const Work& work, int heads) {
  for_own_vectors<TileType::kRows, kThreads>([&](int row, int vector, int offset) {
    const int index = work.row_index(row, heads);
#pragma unroll
    for (int slab = 0; slab < kColumns / kSlabColumns; ++slab) {
      store_vector(matrix, index, slab * kSlabColumns + 8 * vector,
                   reinterpret_cast<const uint4&>(tile.bytes[slab * TileType::kSlabStride + offset]));
    }
  });
}

}  // namespace jax_mla::prefill::sm80
