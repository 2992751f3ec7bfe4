// What the two kernels share.
#pragma once

#include <algorithm>
#include <bit>

#include "common/copy.cuh"
#include "common/fragment.cuh"
#include "common/registers.cuh"
#include "common/tensor_map.h"
#include "sparse/fixed_point.cuh"
#include "sparse/params.h"

namespace jax_mla::sparse {

constexpr int kThreads = 4 * kWarpgroupThreads;
constexpr int kSliceSlabs = 3, kSliceColumns = kSliceSlabs * kSlabColumns;
// 64 keys or heads, by one slab or by 64 heads.
constexpr int kSquareBytes = 64 * kSlabBytes;

// Weights are stored as wgmma reads them, without a swizzle: in matrices of 8 keys by 8 heads.
constexpr int kMatrixBytes = 128, kMatrixRowBytes = kBlockRows / 8 * kMatrixBytes;

constexpr uint32_t kAllMembers = (1 << kMaxUnionQueries) - 1;

// What an item's rows stand for. Each token has an equal share of them, which its heads may not fill.
struct Item {
  int group;  // Within the span.
  int first_token, first_head;
};

// The keys of a group, and the tiles of them that each half takes.
struct KeyList {
  const int* keys;
  const uint8_t* members;  // Null if the group is one token.
  int count;
  int first_end, second_begin;  // The first half starts at tile 0, and the second goes on to the last.

  __device__ int tiles() const { return ceil_div(count, kTileKeys); }
  __device__ int begin(int half) const { return half == 0 ? 0 : second_begin; }
  __device__ int end(int half) const { return half == 0 ? first_end : tiles(); }
  __device__ bool takes(int half, int tile) const {
    return half == 0 ? tile < first_end : tile >= second_begin;
  }

  // It counts only if it also `picks_row`.
  __device__ int entry(int key) const { return key < count ? __ldg(keys + key) : -1; }
  // The same, if one of the members `among` picks it.
  __device__ int entry(int key, uint32_t among) const {
    return among == kAllMembers || (key < count && __ldg(members + key) & among) ? entry(key) : -1;
  }
};

// Copies some columns of a block's rows. What lies outside the array arrives as zeros.
struct HeadReader {
  CUtensorMap maps[2];
  int first_columns, token_rows, row_bytes;

  HeadReader(const Heads& array, const Shape& shape, int token_rows, int box_columns)
      : first_columns(array.widths[1] > 0 ? array.widths[0] : INT32_MAX),
        token_rows(token_rows),
        row_bytes(2 * box_columns) {
    for (int part = 0; part < 2 && array.widths[part] > 0; ++part) {
      const int64_t head_bytes = array.widths[part] * 2, token_bytes = shape.heads * head_bytes;
      maps[part] =
          make_tensor_map(array.parts[part], {{array.widths[part], 2, box_columns},
                                              {shape.heads, head_bytes, std::min(token_rows, kBlockRows)},
                                              {shape.tokens, token_bytes, 1},
                                              {1, token_bytes, 1}});
    }
  }

  // So do the rows of tokens that are not `among` the wanted members.
  __device__ void copy(SharedAddress target, const Item& item, int block, int column, Barrier& landed,
                       uint32_t among = kAllMembers) const {
    const bool in_second = column >= first_columns;
#pragma unroll 1
    for (int row = 0; row < kBlockRows; row += token_rows) {
      const int place = block * kBlockRows + row, member = place >> __ffs(token_rows) - 1;
      copy_box(target + row * row_bytes, maps[in_second],
               {column - (in_second ? first_columns : 0), item.first_head + (place & token_rows - 1),
                item.first_token + member, !(among >> member & 1)},
               landed, CachePolicy::EVICT_FIRST);
    }
  }
};

// The distinct rows of as many neighbouring items as the second kernel runs at once. The first counts them.
struct WorkingSet {
  static constexpr int kWords = 4096;
  uint32_t seen[kWords];  // Rows that are far apart may share a bit.
  int rows;
};

struct Problem : Params {
  int item_blocks;
  int group_tokens, token_rows, token_shift;  // token_rows == 1 << token_shift
  HeadReader q_reader, second_reader;
  int first_token = 0, span_groups = 0;  // Those of this launch.

  Unions unions = {};  // If a group has several tokens.
  int capacity = 0;
  // [span_groups]: a query or a key is not finite, and a weight of zero would not keep it from the others.
  int* is_tainted = nullptr;
  uint8_t* weights = nullptr;
  int stored_blocks = 0, stored_tiles = 0;  // For each item, and for each of those.
  WorkingSet* working_set = nullptr;
  FixedPointSums fixed = {};  // If deterministic.

  Problem(const Params& params, int item_blocks, int group_tokens)
      : Params(params),
        item_blocks(item_blocks),
        group_tokens(group_tokens),
        token_rows(item_blocks * kBlockRows / group_tokens),
        token_shift(std::countr_zero(unsigned(token_rows))),
        q_reader(q, params, token_rows, kSlabColumns),
        second_reader(second, params, token_rows, kSlabColumns) {}

  constexpr int half_of_block(int block) const { return item_blocks == 2 ? block : block / 2; }
  constexpr int slices() const { return ceil_div(dim, kSliceColumns); }
  constexpr int items() const { return span_groups * head_groups(); }
  __device__ Item item(unsigned index) const {
    const int group = index / head_groups();
    return {group, first_token + group * group_tokens, int(index % head_groups()) * kItemRows};
  }

  __device__ int member_of(int row) const { return row >> token_shift; }
  // The index of an item's row in [tokens, heads], or -1.
  __device__ int head_of(const Item& item, int row) const {
    const int token = item.first_token + member_of(row), head = item.first_head + (row & token_rows - 1);
    return token < tokens && head < heads ? token * heads + head : -1;
  }

  __device__ int length(int token) const {
    return lengths == nullptr ? topk : min(max(__ldg(lengths + token), 0), topk);
  }
  __device__ bool picks_row(int entry) const { return static_cast<unsigned>(entry) < row_count; }

  // Called by a whole warp.
  __device__ KeyList list(const Item& item) const {
    if (group_tokens == 1) {
      const int count = warp_uniform(length(item.first_token)), tiles = ceil_div(count, kTileKeys);
      return {indices + int64_t{item.first_token} * topk, nullptr, count, tiles,
              item.first_head + kBlockRows < heads ? 0 : tiles};
    }
    const int64_t first = int64_t{item.group} * capacity;
    const UnionMiddle middle = unions.middles[item.group];
    return {unions.keys + first, unions.members + first, warp_uniform(unions.counts[item.group]),
            warp_uniform(ceil_div(middle.end, kTileKeys)), warp_uniform(middle.begin / kTileKeys)};
  }

  __device__ uint8_t* weights_of(const Item& item, const KeyList& list, int block, int tile) const {
    const int64_t stored = (item.group * head_groups() + item.first_head / kItemRows) * stored_blocks + block;
    return weights + (stored * stored_tiles + tile - list.begin(half_of_block(block))) *
                         (weight_kinds() * kSquareBytes);
  }
};

// Where some columns of a row of keys are.
struct RowSource {
  const uint16_t* start;
  int columns;  // That exist from there on.

  RowSource() = default;
  __device__ RowSource(const Problem& problem, int entry, int column)
      : start(static_cast<const uint16_t*>(problem.rows) + column + int64_t{entry} * problem.dim),
        columns(problem.picks_row(entry) ? problem.dim - column : 0) {}

  __device__ void copy_vector(SharedAddress target, int offset) const {
    copy_vector_async(target, start + offset, offset < columns);
  }
};

void launch_weigh(const Problem& problem, Stream stream);
void launch_scatter(const Problem& problem, Stream stream);

}  // namespace jax_mla::sparse
