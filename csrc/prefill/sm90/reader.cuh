#pragma once

#include "prefill/tile.cuh"

namespace jax_mla::prefill::sm90 {

// Reads tiles through TMA. Rows past the end of a sequence, and columns past the matrix's width,
// arrive as zeros, so a neighbouring sequence's NaN cannot leak in.
//
// TMA checks only fixed bounds. So the map has a long axis of tokens, and a tile starts as far before
// its end as it has rows. A second axis slides that end to the last row wanted, and a third takes the long
// axis's length off again by overflowing the address. Moving the base instead would fault, because TMA
// touches it for a box that is wholly out of bounds.
struct MatrixReader {
  static constexpr int kFar = 1 << 30;
  static constexpr int64_t kOverflowStride = int64_t{1} << 34;  // Times kFar is 2^64.

  CUtensorMap maps[2];
  int heads, nope_slabs;
  bool rope_is_shared;

  MatrixReader() = default;

  MatrixReader(const Matrix& matrix, int tile_rows)
      : heads(matrix.nope.heads),
        nope_slabs(matrix.rope.width > 0 ? matrix.nope.width / kSlabColumns : INT32_MAX),
        rope_is_shared(matrix.rope.heads == 1) {
    const auto map = [&](const Columns& part) {
      const int64_t head_bytes = part.row_width * int64_t{2}, token_bytes = part.heads * head_bytes;
      return make_tensor_map(part.data, {{part.width, 2, kSlabColumns},
                                         {kFar, token_bytes, tile_rows},
                                         {(part.tokens + int64_t{1}) * part.heads, head_bytes, 1},
                                         {kFar + 1, kOverflowStride - token_bytes, 1}});
    };
    maps[0] = map(matrix.nope);
    if (matrix.rope.width > 0) maps[1] = map(matrix.rope);
  }

  // Calls body(slab, map, coordinates) for the tile that starts at row `first` of a span.
  template <class TileType, class Body>
  __device__ void for_each_slab(const Span& span, int first, int head, Body body) const {
    const int rows = min(span.length - first, TileType::kRows), end = span.start + first + rows;
#pragma unroll
    for (int slab = 0; slab < TileType::kSlabs; ++slab) {
      const bool in_rope = slab > 0 && slab >= nope_slabs;
      const int end_row = in_rope && rope_is_shared ? end : end * heads + head;
      body(slab, maps[in_rope],
           int4{(slab - (in_rope ? nope_slabs : 0)) * kSlabColumns, kFar - rows, end_row, kFar});
    }
  }

  template <class TileType>
  __device__ void copy(TileType& tile, const Span& span, int first, int head, Barrier& landed,
                       CachePolicy policy = CachePolicy::EVICT_NORMAL) const {
    for_each_slab<TileType>(span, first, head, [&](int slab, const CUtensorMap& map, int4 at) {
      copy_box(tile.at(0, slab), map, at, landed, policy);
    });
  }

  // The other way. Rows past the end of the span are dropped.
  template <class TileType>
  __device__ void write(const TileType& tile, const Span& span, int first, int head) const {
    for_each_slab<TileType>(span, first, head, [&](int slab, const CUtensorMap& map, int4 at) {
      asm volatile(
          "cp.async.bulk.tensor.4d.global.shared::cta.bulk_group.L2::cache_hint [%0, {%2, %3, %4, %5}], "
          "[%1], %6;" ::"l"(&map),
          "r"(tile.at(0, slab)), "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w),
          "l"(static_cast<uint64_t>(CachePolicy::EVICT_FIRST))
          : "memory");
    });
  }

  template <class TileType>
  __device__ void prefetch(const Span& span, int first, int head,
                           CachePolicy policy = CachePolicy::EVICT_NORMAL) const {
    for_each_slab<TileType>(span, first, head,
                            [&](int, const CUtensorMap& map, int4 at) { prefetch_box(map, at, policy); });
  }
};

}  // namespace jax_mla::prefill::sm90
