// Which keys a unit attends.
#pragma once

#include "common/softmax.cuh"
#include "decode/mask.cuh"

namespace jax_mla::decode {

// Tiles start at a multiple of 8, so that they consist of runs that TMA can take.
__device__ inline int first_tile_key(Interval keys) { return keys.begin & -kAtomRows; }

template <int kTileKeys>
__device__ inline int tiles_in(Interval keys) {
  return ceil_div<unsigned>(keys.end - first_tile_key(keys), kTileKeys);
}

template <class Core>
struct Unit {
  RowBlock block;
  Length length;
  Interval keys[2] = {};      // In each cache.
  Interval seen_by_all = {};  // Dense tiles within it need no mask.
  Interval request_keys = {};

  __device__ Unit(const Problem& problem, int index) : block(problem.row_block<Core::kMayBeRagged>(index)) {
    if constexpr (Core::kSparse) {
      length = problem.keys[0].list_length(problem.queries, block.request);
      const Length second = problem.keys[1].list_length(problem.queries, block.request);
      keys[0].end = length.value;
      keys[1].end = second.value;
      length.invalid |= second.invalid;
    } else if constexpr (!Core::kTrimsUnits) {
      length = problem.keys[0].checked_length(__ldg(problem.keys[0].lengths + block.request));
      request_keys = keys[0] = {0, length.value};
      seen_by_all.end = plain_end(problem, length.value, 0);
    } else {
      trim(problem, index);
    }
  }

  __device__ int tiles(int cache) const { return tiles_in<Core::kTileKeys>(keys[cache]); }
  __device__ int tiles() const { return tiles(0) + (Core::kSparse ? tiles(1) : 0); }

 private:
  __device__ void trim(const Problem& problem, int index) {
    length = problem.keys[0].checked_length(problem.schedule.listed != nullptr
                                                ? problem.schedule.listed[index].length
                                                : __ldg(problem.keys[0].lengths + block.request));
    const Interval within = keys_from_start(problem.mask, block, length.value);
    const auto of_token = [&](int token) {
      return keys_of_token(problem.mask, block, length.value, within, token);
    };
    // The blocks of a cluster load each tile together, so they go by the rows of both.
    const int first_row = block.first_row - problem.schedule.rank() * Core::kRows;
    const Interval top = of_token(problem.queries.token_of(block, first_row));
    const Interval bottom = of_token(problem.queries.token_of(
        block, first_row + problem.schedule.geometry.cluster_blocks * Core::kRows - 1));
    request_keys = {of_token(0).begin, of_token(block.q_len - 1).end};
    keys[0] = {top.begin, bottom.end};
    seen_by_all = {bottom.begin, top.end};
    if (problem.mask.tree != nullptr) {
      keys[0] = request_keys;
      seen_by_all.end = min(top.end, length.value - block.q_len);
    }
    if (keys[0].end <= keys[0].begin) keys[0] = {0, 0};
  }
};

}  // namespace jax_mla::decode
