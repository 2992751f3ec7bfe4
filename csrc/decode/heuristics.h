// Every tuning choice of decode: which core a call takes, and how its work is divided. All follow from
// shapes. JAX_MLA_PRINT_CHOICES=1 prints them for each call.
#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <vector>

#include "decode/params.h"

namespace jax_mla::decode {

constexpr int narrow_tile_keys(bool hopper) { return hopper ? 32 : 16; }
constexpr int kWideTileKeys = 48;
constexpr int kWideRows = 64;

// The wide core fills and frees a stage in two parts. The first has this many slabs.
constexpr int wide_first_part(int key_slabs, int value_slabs, bool fp8) {
  return fp8 ? key_slabs - 1 : value_slabs / 2;
}

// How far ahead the sm_80 kernels prefetch quantised rows into the L2, in tiles.
constexpr int kPrefetchTiles = 5;

// Merge tasks of trees differ in size, and their loads and joins take turns. So each is divided among small
// blocks, which even out on a multiprocessor.
constexpr int kTreeParts = 4, kTreeThreads = 128;

// Choosing a core

constexpr bool needs_wide_core(const DecodeShape& shape) {
  return shape.hopper && shape.element == ElementType::kE4m3;
}

constexpr int usual_block_rows(int rows) { return rows > 32 ? kWideRows : rows > 16 ? 32 : 16; }

inline int block_rows_for(const DecodeShape& shape, int rows) {
  if (!shape.hopper) return 32;
  if (needs_wide_core(shape)) return kWideRows;
  // A few tiles for each multiprocessor are done soonest in small blocks, even if those read them again.
  if (shape.is_sparse() && !shape.batch_invariant) {
    const int64_t tiles =
        int64_t{shape.batch} * ceil_div(std::max(shape.capacity, 1), narrow_tile_keys(true));
    if (tiles * ceil_div(rows, 16) <= 2 * kMaxBlocks) return 16;
    if (rows > 16 && tiles * ceil_div(rows, 32) <= 4 * kMaxBlocks) return 32;
  }
  // Sparse prefill reads its keys from the L2, faster than the narrow core could use them for 32 rows.
  return shape.mode == Mode::kSparsePrefill && rows > 16 ? kWideRows : usual_block_rows(rows);
}

// Whether units are other than all rows of a request against all its keys, which is what a plan assumes. A
// causal mask over a few tokens hides too little to be worth leaving out.
inline bool has_trimmed_units(const DecodeParams& params) {
  const MaskParams& mask = params.mask;
  return params.is_ragged() || mask.starts != nullptr || mask.bounds != nullptr ||
         mask.rule.before < MaskRule::kUnbounded || mask.rule.chunk > 0 ||
         (mask.rule.after == 0 && params.q_len > kWideTileKeys);
}

// Ragged queries

// A request of up to kListedNarrowRows rows is one unit for the narrow core. Any other is divided among pairs
// of wide blocks. Each core has a list and a launch of its own.
constexpr int kListedNarrowRows = 32, kListedWideRows = 128;

// What the two lists' work is estimated with, in tiles of the narrow core: a wide tile, and a unit's fixed
// cost.
constexpr float kWideTileCost = 2.75f, kListedUnitCost = 3.f;

// The most rows of a request that the narrow core takes.
constexpr int most_narrow_rows(const DecodeShape& shape) {
  return !shape.hopper ? INT32_MAX : needs_wide_core(shape) ? 0 : kListedNarrowRows;
}

constexpr int listed_rows(const DecodeShape& shape) {
  return shape.hopper ? kListedWideRows : kListedNarrowRows;
}
inline bool lists_narrow(const DecodeShape& shape) { return shape.group_heads() <= most_narrow_rows(shape); }
inline bool lists_wide(const DecodeShape& shape) { return shape.rows() > most_narrow_rows(shape); }

// Each request, and the padding at either end, may leave a unit part empty.
inline int64_t most_listed_units(const DecodeShape& shape) {
  return (int64_t{std::min(shape.batch + 2, shape.q_len)} + shape.rows() / listed_rows(shape)) *
         shape.kv_heads;
}

// Whether both cores run at once, each on its own multiprocessors: one is mostly bound by memory, and the
// other by its products. Each needs a pair of them.
inline bool runs_both_cores(const DecodeShape& shape) {
  return shape.is_ragged() && !shape.batch_invariant && lists_narrow(shape) && lists_wide(shape) &&
         multiprocessor_count() >= 4;
}

// Dividing the work

// How a request's query rows are divided.
struct RowTiling {
  int block_rows;  // 16 or 32 for the narrow core, 64 for the wide one.
  int tile_keys;
  int cluster_blocks;  // A worker is a cluster, whose blocks take different rows against the same keys.
  int row_groups;      // Clusters' worth of rows per request and kv head.

  RowTiling(int rows, int block_rows, bool hopper = true) : block_rows(block_rows) {
    tile_keys = is_wide() ? kWideTileKeys : narrow_tile_keys(hopper);
    const int row_blocks = ceil_div<int64_t>(rows, block_rows);
    cluster_blocks = is_wide() && row_blocks % 2 == 0 ? 2 : 1;
    row_groups = row_blocks / cluster_blocks;
  }

  bool is_wide() const { return block_rows == kWideRows; }
};

// One for each launch, the wide one last.
inline std::vector<RowTiling> tilings_for(const DecodeShape& shape) {
  if (!shape.is_ragged()) return {RowTiling(shape.rows(), block_rows_for(shape, shape.rows()), shape.hopper)};
  std::vector<RowTiling> tilings;
  if (lists_narrow(shape)) tilings.emplace_back(kListedNarrowRows, kListedNarrowRows, shape.hopper);
  if (lists_wide(shape)) tilings.emplace_back(kListedWideRows, kWideRows);
  return tilings;
}

// Keys that only one worker reads should not push the plan, queries and partial results out of the L2.
inline bool reads_keys_once(const DecodeShape& shape, const RowTiling& tiling) {
  return tiling.row_groups == 1 && !(shape.is_ragged() && tiling.is_wide() && shape.q_len > shape.batch);
}

struct Geometry : RowTiling {
  int groups;  // row_groups * kv_heads
  int workers;
  int unit_cost;   // What reading a unit's queries and writing its output costs, in tiles.
  int merge_cost;  // Likewise, what splitting any units costs.

  Geometry(const RowTiling& tiling, int kv_heads) : RowTiling(tiling) {
    groups = row_groups * kv_heads;
    workers = std::max(std::min(multiprocessor_count(), kMaxBlocks) / cluster_blocks, 1);
    // With whole workers per row group, the groups read the same keys at the same time and share them in
    // the L2. That is worth a few idle multiprocessors.
    if (workers % row_groups <= workers / 16) workers -= workers % row_groups;
    unit_cost = is_wide() ? 2 : 2 * block_rows / tile_keys;
    merge_cost = is_wide() ? 6 : 128 / tile_keys;
  }
};

constexpr int kMaxSegments = 128;

// A batch-invariant call cuts each unit into segments, by nothing but its own size. Many short segments keep
// the device busy for one request, and few long ones save joins in a large batch.
struct SegmentRule {
  static constexpr int kFewestTiles = 2, kFewestSegments = 4;

  int most;             // For all row groups of a request and kv head together.
  float per_tile;       // The count grows in proportion to the tiles at first,
  float per_root_tile;  // and then with their square root.
  int buffers_per_block;

  SegmentRule(const DecodeShape& shape, const RowTiling& tiling) {
    most = std::max(kMaxSegments / tiling.cluster_blocks / shape.kv_heads / shape.tokens, 1);
    // A join costs the wide core as much as two tiles, and hides behind the narrow core's loads.
    per_tile = tiling.is_wide() ? 1 / 10.5f : tiling.tile_keys / 64.f;
    per_root_tile = tiling.is_wide() ? 1.25f : tiling.tile_keys / 12.f;
    buffers_per_block = 2 * std::bit_width(unsigned(segments(shape.capacity / tiling.tile_keys + 2, 1))) + 1;
  }

  // At most this many.
  __host__ __device__ int segments(unsigned tiles, unsigned row_groups) const {
#ifndef __CUDACC__
    const auto rsqrtf = [](float x) { return 1 / std::sqrt(x); };
#endif
    const int wanted = tiles * fminf(per_tile, per_root_tile * rsqrtf(tiles));
    return std::max(
        std::min({std::max(wanted, +kFewestSegments), int(tiles / kFewestTiles), int(most / row_groups)}), 1);
  }
};

}  // namespace jax_mla::decode
