#include "common/tensor_map.h"
#include "latent/problem.cuh"

namespace jax_mla::latent {
namespace {

int64_t partial_lines(int block_rows, int dim_v) {
  return int64_t{kMaxBlocks} * kPartialsPerBlock * block_rows * (dim_v / kSlabColumns);
}

int rows_of(const DecodeParams& params) { return params.q_len * (params.heads / params.kv_heads); }

int element_bytes(const DecodeParams& params) { return params.element == ElementType::kE4m3 ? 1 : 2; }

// The maps count in units of two bytes, whatever the element type.
CUtensorMap make_query_map(const Problem& problem, const void* data, int columns) {
  const int64_t row_bytes = columns * element_bytes(problem);
  return make_tensor_map(data, {{row_bytes / 2, 2, kSlabColumns},
                                {problem.rows, row_bytes, problem.geometry.block_rows},
                                {problem.kv_heads, problem.rows * row_bytes, 1},
                                {problem.batch, problem.kv_heads * (problem.rows * row_bytes), 1}});
}

// A map cannot describe several slabs of which the last is cut short.
bool make_cache_maps(Problem& problem) {
  const PagedCache& cache = problem.keys[0].cache;
  const bool fp8 = problem.element == ElementType::kE4m3;
  if (problem.sparse || cache.slots == 0 || !(fp8 || cache.format == Format::k16Bit)) return false;
  const int slabs = ceil_div(problem.key_bytes, kSlabBytes);
  const bool wide = problem.geometry.block_rows == kWideRows;
  const int bounds[] = {0, wide ? wide_first_part(slabs, problem.dim_v / kSlabColumns, fp8) : slabs, slabs};
  for (int part = 0; part < 1 + wide; ++part) {
    const int first_byte = bounds[part] * kSlabBytes, count = bounds[part + 1] - bounds[part];
    const int bytes = std::min(count * kSlabBytes, problem.key_bytes - first_byte);
    if (count > 1 && bytes % kSlabBytes != 0) return false;
    problem.cache_maps[part] =
        make_tensor_map(cache.data + first_byte, {{bytes / count / 2, 2, kSlabColumns},
                                                  {cache.slots, cache.slot_bytes, kAtomRows},
                                                  {count, kSlabBytes, count},
                                                  {cache.kv_heads, cache.row_bytes, 1}});
  }
  return true;
}

}  // namespace

Problem::Problem(const DecodeParams& params)
    : DecodeParams(params),
      geometry(rows_of(params), kv_heads,
               needs_wide_core(element == ElementType::kE4m3, max_logits != nullptr)),
      rows(rows_of(params)),
      key_bytes(dim * element_bytes(params)),
      nope_slabs(ceil_div(nope_dim * element_bytes(params), kSlabBytes)),
      by_batch(batch),
      by_row_groups(geometry.row_groups),
      by_group_heads(heads / kv_heads),
      by_tokens(tokens),
      keys{{key_params[0], sparse}, {key_params[1], sparse}},
      // Keys that only one worker reads should not push the plan, queries and partial results out of the L2.
      cache_policy(geometry.row_groups == 1 ? CachePolicy::EVICT_FIRST : CachePolicy::EVICT_NORMAL) {
  const int64_t lines = partial_lines(geometry.block_rows, dim_v);
  partial_values = static_cast<Fp16*>(scratch);
  partial_headers = reinterpret_cast<PartialHeader*>(partial_values + lines * kSlabColumns);
  portions = reinterpret_cast<Portion*>(partial_headers + lines);
  query_maps[0] = make_query_map(*this, q_nope, nope_dim);
  if (nope_dim < dim) query_maps[1] = make_query_map(*this, q_rope, dim - nope_dim);
  converts = element != ElementType::kE4m3 &&
             (keys[0].cache.format != Format::k16Bit || keys[1].cache.format != Format::k16Bit);
  has_cache_maps = make_cache_maps(*this);
}

int64_t decode_scratch_bytes(int rows, int dim_v, bool fp8_queries, bool wants_max_logits) {
  return partial_lines(block_rows_for(rows, needs_wide_core(fp8_queries, wants_max_logits)), dim_v) *
             (kSlabBytes + sizeof(PartialHeader)) +
         kMaxBlocks * kPartialsPerBlock * sizeof(Portion);
}

void launch_decode(const DecodeParams& params, cudaStream_t stream) {
  const Problem problem(params);
  if (problem.max_logits != nullptr) {
    check_cuda(
        cudaMemsetAsync(problem.max_logits, 0xff, sizeof(float) * problem.batch * problem.heads, stream),
        "clearing max_logits");
  }
  const bool wide = problem.geometry.block_rows == kWideRows;
  if (problem.sparse) return (wide ? launch_cores<true, true> : launch_cores<false, true>)(problem, stream);
  (wide ? launch_cores<true, false> : launch_cores<false, false>)(problem, stream);
}

}  // namespace jax_mla::latent
