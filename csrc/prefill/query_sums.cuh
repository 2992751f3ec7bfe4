// The queries' gradient, when blocks that own keys add it up atomically.
#pragma once

#include "prefill/tile.cuh"

namespace jax_mla::prefill {

// Sums are f32, in blocks of 16 rows by 8 columns: [heads, tiles, 4, dim / 8, 128]. Tiles start with their
// sequence, which a spare tile for each makes room for. Within a block, neighbouring lanes add to
// neighbouring words: with their four values at once on Hopper, and one at a time on other GPUs.
struct QuerySums {
  static constexpr int kSlabFragments = kSlabColumns / 8 * kWarpThreads;
  float4* data;
  int tiles;

  explicit QuerySums(const BackwardParams& params)
      : data(reinterpret_cast<float4*>(params.dq_sums)),
        tiles(sum_tiles(params.q.nope.tokens, params.schedule.sequence_count)) {}

  static __device__ int first_tile(int sequence, int first_token) {
    return first_token / kSumRows + sequence + 1;
  }

  __device__ float4* of_warp(int head, int tile, int warp, int dim) const {
    return data + ((int64_t{head} * tiles + tile) * 4 + warp) * (dim / kSlabColumns * kSlabFragments);
  }
};

// Scales and rounds one tile of the summed gradient of the queries. A warp takes 16 rows.
template <class Element, bool kHopper>
__global__ void __launch_bounds__(kWarpgroupThreads)
    round_sums(const QuerySums sums, const Schedule schedule, const Matrix dq, const int dim,
               const float scale) {
  __shared__ StagingAtom staging[4];
  const int heads = dq.nope.heads, head = blockIdx.x % heads, tile = blockIdx.x / heads, warp = warp_index();
  // Tokens up to the next sequence go with this one, and those before the first with an imagined one. Their
  // sums are zero.
  const auto start_of = [&](int sequence) {
    return sequence < 0 ? 0 : schedule.sequences[sequence].other.start;
  };
  int sequence = -1;
  for (int end = schedule.sequence_count; sequence + 1 < end;) {
    const int middle = (sequence + end) / 2;
    (QuerySums::first_tile(middle, start_of(middle)) <= tile ? sequence : end) = middle;
  }
  const int first_token = start_of(sequence) +
                          (tile - QuerySums::first_tile(sequence, start_of(sequence))) * kSumRows + 16 * warp;
  const int end_token = start_of(sequence + 1);
  if (first_token >= end_token) return;
  const auto row = [&](int token) { return token < end_token ? token * heads + head : -1; };
  const int rows[2] = {row(first_token + lane_row()), row(first_token + 8 + lane_row())};

  const float4* source = sums.of_warp(head, tile, warp, dim);
  for (int column = 0; column < dim; column += kSlabColumns) {
    float values[kSlabColumns / 2];
#pragma unroll
    for (int block = 0; block < 8; ++block) {
      const float4* const own = source + (column / 8 + block) * kWarpThreads;
      if constexpr (kHopper) {
        reinterpret_cast<float4*>(values)[block] = __ldcs(own + lane_index());
      } else {
#pragma unroll
        for (int i = 0; i < 4; ++i) values[4 * block + i] = __ldcs(&own->x + i * kWarpThreads + lane_index());
      }
    }
    store_tile<Element>(dq, values, {scale, scale}, rows, column, staging[warp]);
  }
}

}  // namespace jax_mla::prefill
