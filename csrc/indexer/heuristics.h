// Every tuning choice of the indexer's scores and of top-k.
#pragma once

#include <algorithm>

#include "indexer/params.h"

namespace jax_mla::indexer {

// The tiles in one split of the keys: enough to pay for loading the queries, and few enough for blocks to end
// together.
inline int split_tiles_for(int tiles, int token_groups) {
  return std::clamp<int64_t>(int64_t{tiles} * token_groups / (32 * multiprocessor_count()), 8, 128);
}

// The tokens times heads that a block holds, where tokens share their keys. Other GPUs have less shared
// memory.
constexpr int shared_key_columns(bool hopper) { return hopper ? 256 : 128; }

constexpr int kMaxThreads = 1024, kMaxCluster = 8;

// The blocks that share a row. Their slices are short enough for the second pass to find them in the L2, and
// for few rows to fill the device.
inline int top_k_blocks(const TopKParams& params) {
  const int room = multiprocessor_count();
  int blocks = 1;
  while (params.hopper && blocks < kMaxCluster && params.width / blocks > 8192 &&
         (params.width / blocks > 65536 || 2 * blocks * int64_t{params.rows} <= room)) {
    blocks *= 2;
  }
  return blocks;
}

// Many short rows are quicker with more of them in flight.
inline int top_k_threads(const TopKParams& params, int blocks) {
  const int room = multiprocessor_count();
  if (params.rows * blocks <= room && params.width / blocks > 16384) return kMaxThreads;
  return params.rows <= room || params.width > 8192 ? kMaxThreads / 2 : kMaxThreads / 8;
}

}  // namespace jax_mla::indexer
