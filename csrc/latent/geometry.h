// How a decode call is laid over the device. Depends on shapes alone.
#pragma once

#include <algorithm>

#include "latent/decode.h"

namespace jax_mla::latent {

constexpr int kNarrowTileKeys = 32;
constexpr int kWideTileKeys = 48;
constexpr int kWideRows = 64;

// The wide core fills and frees a stage in two parts. The first has this many slabs.
constexpr int wide_first_part(int key_slabs, int value_slabs, bool fp8) {
  return fp8 ? key_slabs - 1 : value_slabs / 2;
}

// Query rows of one block: 16 or 32 for the narrow core, 64 for the wide one.
inline int block_rows_for(int rows, bool needs_wide) {
  return needs_wide || rows > 32 ? kWideRows : rows > 16 ? 32 : 16;
}

struct Geometry {
  int block_rows;
  int tile_keys;
  int cluster_blocks;  // A worker is a cluster, whose blocks take different rows against the same keys.
  int row_groups;      // Clusters' worth of rows per request and kv head.
  int groups;          // row_groups * kv_heads
  int workers;
  double worker_fraction;  // 1 / workers, rounded up so that exact multiples are not rounded down.
  int unit_cost;           // What reading a unit's queries and writing its output costs, in tiles.

  Geometry(int rows, int kv_heads, bool needs_wide = false) {
    block_rows = block_rows_for(rows, needs_wide);
    tile_keys = block_rows == kWideRows ? kWideTileKeys : kNarrowTileKeys;
    const int row_blocks = ceil_div(rows, block_rows);
    cluster_blocks = row_blocks % 2 == 0 ? 2 : 1;
    row_groups = row_blocks / cluster_blocks;
    groups = row_groups * kv_heads;
    workers = std::max(std::min(multiprocessor_count(), kMaxBlocks) / cluster_blocks, 1);
    // With whole workers per row group, the groups read the same keys at the same time and share them in
    // the L2. That is worth a few idle multiprocessors.
    if (workers % row_groups <= workers / 16) workers -= workers % row_groups;
    worker_fraction = (1 + 1e-15) / workers;
    unit_cost = block_rows == 16 ? 1 : 2;
  }
};

}  // namespace jax_mla::latent
