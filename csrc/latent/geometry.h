// How a decode call is laid over the device. Depends on shapes alone.
#pragma once

#include <algorithm>
#include <bit>
#include <cmath>

#include "latent/decode.h"

namespace jax_mla::latent {

constexpr int narrow_tile_keys(bool hopper) { return hopper ? 32 : 16; }
constexpr int kWideTileKeys = 48;
constexpr int kWideRows = 64;

// The wide core fills and frees a stage in two parts. The first has this many slabs.
constexpr int wide_first_part(int key_slabs, int value_slabs, bool fp8) {
  return fp8 ? key_slabs - 1 : value_slabs / 2;
}

constexpr int usual_block_rows(int rows) { return rows > 32 ? kWideRows : rows > 16 ? 32 : 16; }

// How a request's query rows are divided.
struct RowTiling {
  int block_rows;  // 16 or 32 for the narrow core, 64 for the wide one.
  int tile_keys;
  int cluster_blocks;  // A worker is a cluster, whose blocks take different rows against the same keys.
  int row_groups;      // Clusters' worth of rows per request and kv head.

  RowTiling(int rows, int block_rows, bool hopper = true) : block_rows(block_rows) {
    tile_keys = block_rows == kWideRows ? kWideTileKeys : narrow_tile_keys(hopper);
    const int row_blocks = ceil_div<int64_t>(rows, block_rows);
    cluster_blocks = block_rows == kWideRows && row_blocks % 2 == 0 ? 2 : 1;
    row_groups = row_blocks / cluster_blocks;
  }
};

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
    unit_cost = block_rows == kWideRows ? 2 : 2 * block_rows / tile_keys;
    merge_cost = block_rows == kWideRows ? 6 : 128 / tile_keys;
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
  int slots_per_block;

  SegmentRule(const DecodeShape& shape, const RowTiling& tiling) {
    most = std::max(kMaxSegments / tiling.cluster_blocks / shape.kv_heads / shape.tokens, 1);
    // A join costs the wide core as much as two tiles, and hides behind the narrow core's loads.
    const bool wide = tiling.block_rows == kWideRows;
    per_tile = wide ? 1 / 10.5f : tiling.tile_keys / 64.f;
    per_root_tile = wide ? 1.25f : tiling.tile_keys / 12.f;
    slots_per_block = 2 * std::bit_width(unsigned(segments(shape.capacity / tiling.tile_keys + 2, 1))) + 1;
  }

  // At most this many.
  __host__ __device__ int segments(unsigned tiles, unsigned row_groups) const {
    const int wanted = tiles * fminf(per_tile, per_root_tile * rsqrtf(tiles));
    return std::max(
        std::min({std::max(wanted, +kFewestSegments), int(tiles / kFewestTiles), int(most / row_groups)}), 1);
  }
};

}  // namespace jax_mla::latent
