#include "common/softmax.cuh"
#include "common/tensor_map.h"
#include "latent/problem.cuh"

namespace jax_mla::latent {
namespace {

constexpr int64_t kElementBytes = 2;

int64_t partial_lines(int rows, int dim_v) {
  return int64_t{kMaxBlocks} * kPartialsPerBlock * block_rows_for(rows) * (dim_v / kSlabColumns);
}

int rows_of(const DecodeParams& params) { return params.q_len * (params.heads / params.kv_heads); }

}  // namespace

Problem::Problem(const DecodeParams& params)
    : DecodeParams(params),
      geometry(rows_of(params), kv_heads),
      rows(rows_of(params)),
      slot_stride(kv_heads * row_width),
      scale_log2(softmax_scale * kLog2E),
      by_batch(batch),
      by_row_groups(geometry.row_groups),
      by_group_heads(heads / kv_heads),
      by_page_size(page_size),
      // A box of whole slabs would run past the end of a row that stops within one.
      has_cache_maps(dim % kSlabColumns == 0 && pages > 0),
      // Keys that only one worker reads should not push the plan, queries and partial results out of the L2.
      cache_policy(geometry.row_groups == 1 ? CachePolicy::EVICT_FIRST : CachePolicy::EVICT_NORMAL),
      partial_values(static_cast<Fp16*>(scratch)),
      partial_headers(
          reinterpret_cast<PartialHeader*>(partial_values + partial_lines(rows, dim_v) * kSlabColumns)),
      portions(reinterpret_cast<Portion*>(partial_headers + partial_lines(rows, dim_v))) {
  const auto query_map = [&](const void* data, int columns) {
    const int64_t row_bytes = columns * kElementBytes;
    return make_tensor_map(data, {{columns, kElementBytes, kSlabColumns},
                                  {rows, row_bytes, geometry.block_rows},
                                  {kv_heads, rows * row_bytes, 1},
                                  {batch, kv_heads * rows * row_bytes, 1}});
  };
  query_maps[0] = query_map(q_nope, nope_dim);
  if (nope_dim < dim) query_maps[1] = query_map(q_rope, dim - nope_dim);

  if (!has_cache_maps) return;
  const int64_t row_bytes = row_width * kElementBytes;
  const auto cache_map = [&](int box_slabs) {
    return make_tensor_map(cache, {{kSlabColumns, kElementBytes, kSlabColumns},
                                   {int64_t{pages} * page_size, kv_heads * row_bytes, kAtomRows},
                                   {dim / kSlabColumns, kSlabBytes, box_slabs},
                                   {kv_heads, row_bytes, 1}});
  };
  const int slabs = dim / kSlabColumns;
  const int first_part = geometry.block_rows == kWideRows ? wide_first_part(dim_v / kSlabColumns) : slabs;
  cache_maps[0] = cache_map(first_part);
  if (first_part < slabs) cache_maps[1] = cache_map(slabs - first_part);
}

int64_t decode_scratch_bytes(int rows, int dim_v) {
  return partial_lines(rows, dim_v) * (kSlabBytes + sizeof(PartialHeader)) +
         kMaxBlocks * kPartialsPerBlock * sizeof(Portion);
}

void launch_decode(const DecodeParams& params, cudaStream_t stream) {
  const Problem problem(params);
  (problem.geometry.block_rows == kWideRows ? launch_wide : launch_narrow)(problem, stream);
}

}  // namespace jax_mla::latent
