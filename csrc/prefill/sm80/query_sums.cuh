// The queries' gradient, when blocks that own keys add it up atomically.
#pragma once

#include "prefill/isolation.cuh"

namespace jax_mla::prefill::sm80 {

// A tile's sums are blocks of 16 rows by 8 columns: [4, dim / 8, 4, lane], where a lane has the 4 values that
// it has in an accumulator.
constexpr int kSumBlockFloats = 4 * kWarpThreads;

__device__ inline float* sums_of_rows(const SumTiles& sums, int head, int tile, int first_row, int dim) {
  return &sums.data->x + ((int64_t{head} * sums.tiles + tile) * kSumRows + first_row) * dim + lane_index();
}

static __global__ void __launch_bounds__(kWarpgroupThreads)
    clear_sums(const SumTiles sums, const PassParams pass, const int tiles, const int dim) {
  if (has_nothing_to_isolate(pass)) return;
  const int64_t count = int64_t{tiles} * (kSumRows / 4) * dim;
  for (int64_t i = blockIdx.x * blockDim.x + threadIdx.x; i < count; i += gridDim.x * blockDim.x)
    sums.data[i] = {};
}

// Scales and rounds one tile. A warp takes 16 rows.
template <class Element>
__device__ inline void round_tile(const SumTiles& sums, const PassParams& pass, const Matrix& dq, int dim,
                                  float scale, int index) {
  __shared__ StagingAtom staging[4];
  const Schedule& schedule = pass.schedule;
  const int heads = dq.nope.heads, head = index % heads, tile = index / heads, warp = warp_index();
  // Tokens up to the next sequence go with this one, and those before the first with an imagined one. Their
  // sums are zero.
  const auto start_of = [&](int sequence) {
    return sequence < 0 ? 0 : sequence_at(schedule, sequence).other.start;
  };
  int sequence = -1;
  for (int end = schedule.sequence_count; sequence + 1 < end;) {
    const int middle = (sequence + end) / 2;
    (SumTiles::first_tile(middle, start_of(middle)) <= tile ? sequence : end) = middle;
  }
  const int first_token =
      start_of(sequence) + (tile - SumTiles::first_tile(sequence, start_of(sequence))) * kSumRows + 16 * warp;
  const int end_token = start_of(sequence + 1);
  if (first_token >= end_token) return;
  const auto row = [&](int token) { return token < end_token ? token * heads + head : -1; };
  const int rows[2] = {row(first_token + lane_row()), row(first_token + 8 + lane_row())};

  const float* source = sums_of_rows(sums, head, tile, 16 * warp, dim);
  for (int column = 0; column < dim; column += kSlabColumns) {
    float values[kSlabColumns / 2];
#pragma unroll
    for (int i = 0; i < kSlabColumns / 2; ++i) values[i] = __ldcs(source + (column / 2 + i) * kWarpThreads);
    report_non_finite(pass, values);
    store_tile<Element>(dq, values, {scale, scale}, rows, column, staging[warp]);
  }
}

template <class Element>
__global__ void __launch_bounds__(kWarpgroupThreads)
    round_sums(const SumTiles sums, const PassParams pass, const Matrix dq, const int tiles, const int dim,
               const float scale) {
  if (has_nothing_to_isolate(pass)) return;
  for (int tile = blockIdx.x; tile < tiles; tile += gridDim.x)
    round_tile<Element>(sums, pass, dq, dim, scale, tile);
}

// Clears the sums, calls `launch_adders`, and rounds them.
template <class Shape, class Launch>
void with_query_sums(const BackwardParams& params, const PassParams& pass, Stream stream,
                     Launch launch_adders) {
  const SumTiles sums(params);
  const int tiles = sums.tiles * params.q.nope.heads, dim = Shape::kDim;
  const Grid grid = {std::min(tiles, 16 * multiprocessor_count()), kWarpgroupThreads, stream};
  launch(clear_sums, grid, ordinary(), sums, pass, tiles, dim);
  launch_adders();
  launch(round_sums<typename Shape::Element>, grid, ordinary(), sums, pass, params.dq, tiles, dim,
         params.softmax_scale);
}

}  // namespace jax_mla::prefill::sm80
