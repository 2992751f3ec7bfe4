// How a decode call is laid over the device. Depends on shapes alone.
#pragma once

#include <algorithm>
#include <cmath>

#include "latent/decode.h"

namespace jax_mla::latent {

constexpr int kNarrowTileKeys = 32;
constexpr int kWideTileKeys = 48;
constexpr int kWideRows = 64;

// The wide core fills and frees a stage in two parts. The first has this many slabs.
constexpr int wide_first_part(int key_slabs, int value_slabs, bool fp8) {
  return fp8 ? key_slabs - 1 : value_slabs / 2;
}

// How a request's query rows are divided.
struct RowTiling {
  int block_rows;  // 16 or 32 for the narrow core, 64 for the wide one.
  int tile_keys;
  int cluster_blocks;  // A worker is a cluster, whose blocks take different rows against the same keys.
  int row_groups;      // Clusters' worth of rows per request and kv head.

  RowTiling(int rows, bool needs_wide, bool hopper = true) {
    block_rows = !hopper ? 32 : needs_wide || rows > 32 ? kWideRows : rows > 16 ? 32 : 16;
    tile_keys = block_rows == kWideRows ? kWideTileKeys : kNarrowTileKeys;
    const int row_blocks = ceil_div<int64_t>(rows, block_rows);
    cluster_blocks = hopper && row_blocks % 2 == 0 ? 2 : 1;
    row_groups = row_blocks / cluster_blocks;
  }
};

struct Geometry : RowTiling {
  int groups;  // row_groups * kv_heads
  int workers;
  double worker_fraction;  // 1 / workers, rounded up so that exact multiples are not rounded down.
  int unit_cost;           // What reading a unit's queries and writing its output costs, in tiles.
  int merge_cost;          // Likewise, what splitting any units costs.

  Geometry(const RowTiling& tiling, int kv_heads) : RowTiling(tiling) {
    groups = row_groups * kv_heads;
    workers = std::max(std::min(multiprocessor_count(), kMaxBlocks) / cluster_blocks, 1);
    // With whole workers per row group, the groups read the same keys at the same time and share them in
    // the L2. That is worth a few idle multiprocessors.
    if (workers % row_groups <= workers / 16) workers -= workers % row_groups;
    worker_fraction = (1 + 1e-15) / workers;
    unit_cost = block_rows == 16 ? 1 : 2;
    merge_cost = block_rows == kWideRows ? 6 : 4;
  }
};

// A batch-invariant call cuts each unit into segments, by nothing but its own size. Many short segments keep
// the device busy for one request, and few long ones save partial results in a large batch. The square root
// of the length is the compromise.
struct SegmentRule {
  static constexpr int kFewestTiles = 6;
  static constexpr int kBlocks = 128;  // A request is not spread over more.

  int most;               // For all row groups of a request and kv head together.
  int tiles_per_square;   // n segments take n * n times this many tiles.
  int slots_per_request;  // For each kv head, in clusters' worth.

  SegmentRule(const DecodeShape& shape, const RowTiling& tiling) {
    most = std::max(kBlocks / tiling.cluster_blocks / shape.kv_heads / shape.tokens, 1);
    tiles_per_square = tiling.block_rows == kWideRows ? 4 : 2;
    const int tiles = shape.capacity / tiling.tile_keys + 2;
    const int each = segments(tiles, tiling.row_groups);
    const bool has_any_rows = shape.ragged && (tiling.block_rows == kWideRows || !shape.hopper);
    slots_per_request = !shape.batch_invariant || each == 1 ? 0
                        : has_any_rows                      ? most
                                                            : each * tiling.row_groups;
  }

  // At most this many. Adding a half keeps an approximate root clear of the integers.
  __host__ __device__ int segments(unsigned tiles, unsigned row_groups) const {
    const float square = tiles / tiles_per_square + 0.5f;
    const int root = square * rsqrtf(square);
    return std::max(std::min({root, int(tiles / kFewestTiles), int(most / row_groups)}), 1);
  }
};

}  // namespace jax_mla::latent
