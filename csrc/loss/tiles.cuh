// Lists the tiles of queries and keys in which some query may see some key.
//
// A tile of all heads is too large for the L2, so the clusters that run at once must share rows as they go.
// The list therefore has *bands* of query tiles, and within a band the queries change fastest.
#pragma once

#include "common/warp.cuh"
#include "loss/params.h"

namespace jax_mla::loss {

constexpr int kBandTiles = 6;

constexpr int bands_in_a_row(int q_len) { return ceil_div(q_len, kBandTiles * kProbabilityTileQueries); }

// A block takes a band, and each of its warps a tile of queries.
static __global__ void __launch_bounds__(kBandTiles* kWarpThreads)
    list_tiles_kernel(const ProbabilityParams params) {
  __shared__ int2 ranges[kBandTiles];  // Of key tiles: the first, and how many.
  __shared__ int band_start;
  const int bands = bands_in_a_row(params.q_len), row = blockIdx.x / bands;
  const int warp = warp_index(), lane = lane_index();
  const int first_query = (blockIdx.x % bands * kBandTiles + warp) * kProbabilityTileQueries;

  int start = params.kv_len, end = 0;
#pragma unroll
  for (int step = 0; step < kProbabilityTileQueries; step += kWarpThreads) {
    const int token = row * params.q_len + min(first_query + step + lane, params.q_len - 1);
    const int own_start = params.starts[token], own_end = params.ends[token];
    if (first_query < params.q_len && own_start < own_end)
      start = min(start, own_start), end = max(end, own_end);
  }
  const int first = __reduce_min_sync(kAllLanes, start) / kProbabilityTileKeys;
  const int count = max(ceil_div(__reduce_max_sync(kAllLanes, end), kProbabilityTileKeys) - first, 0);
  ranges[warp] = {first, count};
  __syncthreads();
  if (threadIdx.x == 0) {
    int total = 0;
    for (const int2 range : ranges) total += range.y;
    band_start = atomicAdd(params.tile_count, total);
  }
  __syncthreads();
  for (int key_tile = first + lane; key_tile < first + count; key_tile += kWarpThreads) {
    int place = band_start;
#pragma unroll
    for (int other = 0; other < kBandTiles; ++other)
      place += min(max(key_tile + (other < warp) - ranges[other].x, 0), ranges[other].y);
    params.tiles[place] = {row, first_query, key_tile * kProbabilityTileKeys};
  }
}

}  // namespace jax_mla::loss
