// Every tuning choice of the indexer's scores and of top-k.
#pragma once

#include <algorithm>

#include "indexer/params.h"

namespace jax_mla::indexer {

// The tokens times heads that a block holds: those of a request, if they fit. Other GPUs have less shared
// memory, and widened keys take registers.
constexpr int most_columns(bool hopper, bool widens) { return !hopper ? 128 : widens ? 192 : 256; }

inline int columns_for(int request_tokens, int heads, int most) {
  if (request_tokens > 256 / heads) return most;
  const int fitting = ceil_div(request_tokens * heads, 64) * 64;
  return fitting <= most ? fitting : 128;
}

struct BlockShape {
  int stages, per_multiprocessor;
};

constexpr BlockShape block_shape(bool hopper, int columns, bool has_fp8_keys) {
  if (columns == 64) return {3, has_fp8_keys ? 4 : hopper ? 3 : 2};
  return {has_fp8_keys ? 4 : 3, hopper && has_fp8_keys && columns == 128 ? 3 : 2};
}

// What loading a group's queries costs, in tiles.
constexpr int kStartTiles = 4;

// With fewer tiles than this, a block would spend its time on the queries.
constexpr int kLeastShare = 4;

// One wave of blocks divides the work evenly. Short calls leave room for the top-k to start early.
inline int score_blocks(int64_t most_tiles, BlockShape shape) {
  const int room = multiprocessor_count();
  const int wave = (most_tiles <= 80 * room ? 2 : shape.per_multiprocessor) * room;
  return std::min<int64_t>(wave, ceil_div<int64_t>(most_tiles, kLeastShare));
}

constexpr int kMinThreads = 128, kMaxThreads = 1024, kMaxCluster = 8;

// The blocks that share a row. Their slices are short enough for the second pass to find them in the L2, and
// for few rows to fill the device.
inline int top_k_blocks(const TopKParams& params) {
  const int room = multiprocessor_count();
  int blocks = 1;
  while (params.hopper && blocks < kMaxCluster && params.width / blocks > 4096 &&
         (params.width / blocks > 65536 || 2 * blocks * int64_t{params.rows} <= room)) {
    blocks *= 2;
  }
  return blocks;
}

// Many short rows are quicker with more of them in flight.
inline int top_k_threads(const TopKParams& params, int blocks) {
  const int room = multiprocessor_count();
  if (params.rows * blocks <= room && params.width / blocks > 8192) return kMaxThreads;
  if (params.rows <= 4 * room || params.width > 8192) return kMaxThreads / 2;
  return params.rows <= 8 * room ? kMaxThreads / 4 : kMinThreads;
}

// Short slices have a kernel of their own, whose threads take one run of scores at a time and not four. It
// has less code to get through, and fewer registers.
inline bool holds_one_run(const TopKParams& params, int blocks, int threads) {
  return params.width / blocks <= 8 * threads;
}

}  // namespace jax_mla::indexer
