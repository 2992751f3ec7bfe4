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

// The keys of a group, and the tiles of them that each block takes.
struct KeyList {
  const int* keys;
  const uint8_t* members;  // Null if the group is one token.
  int count;
  int first_end, second_begin;  // The first block starts at tile 0, and the second goes on to the last.

  __device__ int tiles() const { return ceil_div(count, kTileKeys); }
  __device__ int begin(int block) const { return block == 0 ? 0 : second_begin; }
  __device__ int end(int block) const { return block == 0 ? first_end : tiles(); }
  __device__ bool takes(int block, int tile) const {
    return block == 0 ? tile < first_end : tile >= second_begin;
  }

  // It counts only if it also `picks_row`.
  __device__ int entry(int key) const { return key < count ? __ldg(keys + key) : -1; }
  // The same, if one of the members `among` picks it.
  __device__ int entry(int key, uint32_t among) const {
    return among == kAllMembers || (key < count && __ldg(members + key) & among) ? entry(key) : -1;
  }
};

// Copies one slab of a block's rows. What lies outside the array arrives as zeros.
struct HeadReader {
  CUtensorMap maps[2];
  int first_slabs, token_rows;

  HeadReader(const Heads& array, const Shape& shape, int token_rows)
      : first_slabs(array.widths[1] > 0 ? array.widths[0] / kSlabColumns : INT32_MAX),
        token_rows(token_rows) {
    for (int part = 0; part < 2 && array.widths[part] > 0; ++part) {
      const int64_t row_bytes = array.widths[part] * 2, token_bytes = shape.heads * row_bytes;
      maps[part] =
          make_tensor_map(array.parts[part], {{array.widths[part], 2, kSlabColumns},
                                              {shape.heads, row_bytes, std::min(token_rows, kBlockRows)},
                                              {shape.tokens, token_bytes, 1},
                                              {1, token_bytes, 1}});
    }
  }

  // So do the rows of tokens that are not `among` the wanted members.
  __device__ void copy(SharedAddress target, const Item& item, int block, int slab, Barrier& landed,
                       uint32_t among = kAllMembers) const {
    const bool in_second = slab >= first_slabs;
    const int column = (slab - (in_second ? first_slabs : 0)) * kSlabColumns;
#pragma unroll 1
    for (int row = 0; row < kBlockRows; row += token_rows) {
      const int place = block * kBlockRows + row, member = place >> __ffs(token_rows) - 1;
      copy_box(target + row * kSlabBytes, maps[in_second],
               {column, item.first_head + (place & token_rows - 1), item.first_token + member,
                !(among >> member & 1)},
               landed, CachePolicy::EVICT_FIRST);
    }
  }
};

struct Problem : Params {
  int group_tokens, token_rows, token_shift;  // token_rows == 1 << token_shift
  HeadReader q_reader, second_reader;
  int first_token = 0, span_groups = 0;  // Those of this launch.

  Unions unions = {};  // If a group has several tokens.
  int capacity = 0;
  // [span_groups]: a query or a key is not finite, and a weight of zero would not keep it from the others.
  int* is_tainted = nullptr;
  uint8_t* weights = nullptr;
  int stored_blocks = 0, stored_tiles = 0;  // For each item, and for each of those.
  bool by_slice = false;                    // Whether all items go through one slice before the next.
  FixedPointSums fixed = {};                // If deterministic.

  Problem(const Params& params, int group_tokens)
      : Params(params),
        group_tokens(group_tokens),
        token_rows(kItemRows / group_tokens),
        token_shift(std::countr_zero(unsigned(token_rows))),
        q_reader(q, params, token_rows),
        second_reader(second, params, token_rows) {}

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
    return weights + (stored * stored_tiles + tile - list.begin(block)) * (weight_kinds() * kSquareBytes);
  }
};

// Some warps copy the rows of a tile, with 8 lanes on a slab of a row.
template <int kWarps>
class RowGatherer {
  static constexpr int kPasses = kTileKeys / kWarps / 4;

 public:
  __device__ RowGatherer(const Problem& problem, int warp)
      : problem(problem), first_key(kTileKeys / kWarps * warp) {}

  // Asks for a tile's entries, which `start_tile` then takes.
  __device__ void look_up(const KeyList& list, int tile, uint32_t among = kAllMembers) {
    entry = list.entry(tile * kTileKeys + first_key + lane_index() % (4 * kPasses), among);
  }

  __device__ void start_tile(int first_slab) {
    const int column = first_slab * kSlabColumns + 8 * vector();
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const int row = __shfl_sync(kAllLanes, entry, row_in_warp(pass));
      sources[pass] = static_cast<const uint16_t*>(problem.rows) + column + int64_t{row} * problem.dim;
      columns[pass] = problem.picks_row(row) ? problem.dim - column : 0;
    }
  }

  // `slab` counts from the tile's first.
  __device__ void copy_slab(SharedAddress target, int slab) const {
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      copy_vector_async(target + first_key * kSlabBytes + swizzled_offset(row_in_warp(pass), vector()),
                        sources[pass] + slab * kSlabColumns, slab * kSlabColumns < columns[pass]);
    }
  }

 private:
  static __device__ int vector() { return lane_index() % kSlabVectors; }
  static __device__ int row_in_warp(int pass) { return 4 * pass + lane_index() / kSlabVectors; }

  const Problem& problem;
  const int first_key;
  int entry, columns[kPasses];
  const uint16_t* sources[kPasses];
};

void launch_weigh(const Problem& problem, Stream stream);
void launch_scatter(const Problem& problem, Stream stream);

}  // namespace jax_mla::sparse
