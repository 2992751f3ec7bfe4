#include "prefill/backward.cuh"

namespace jax_mla::prefill {

// These compile in a file of their own, in parallel.
extern template void launch_backward_pass<Pass::kKeys>(const BackwardParams&, Stream);
extern template void launch_backward_pass<Pass::kQueries>(const BackwardParams&, Stream);

namespace {

// Scales and rounds one tile of the summed gradient of the queries. A warp takes 16 rows.
template <class Element>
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

  const float4* source = sums.of_warp(head, tile, warp, dim) + lane_index();
  for (int column = 0; column < dim; column += kSlabColumns) {
    float values[kSlabColumns / 2];
#pragma unroll
    for (int block = 0; block < 8; ++block)
      reinterpret_cast<float4*>(values)[block] = __ldcs(source + (column / 8 + block) * kWarpThreads);
    store_tile<Element>(dq, values, {scale, scale}, rows, column, staging[warp]);
  }
}

}  // namespace

void launch_backward(const BackwardParams& params, Stream stream) {
  if (params.pass == Pass::kKeys) return launch_backward_pass<Pass::kKeys>(params, stream);
  if (params.pass == Pass::kQueries) return launch_backward_pass<Pass::kQueries>(params, stream);

  const QuerySums sums(params);
  const int tiles = sums.tiles * params.q.nope.heads,
            dim = tiling_for(params.q.width(), params.v.width(), true).dim;
  stream.fill_bytes(sums.data, 0, sizeof(float) * tiles * kSumRows * dim);
  launch_backward_pass<Pass::kAll>(params, stream);
  launch(params.element == ElementType::kBf16 ? round_sums<Bf16> : round_sums<Fp16>,
         {tiles, kWarpgroupThreads, stream}, ordinary(), sums, params.schedule, params.dq, dim,
         params.softmax_scale);
}

}  // namespace jax_mla::prefill
