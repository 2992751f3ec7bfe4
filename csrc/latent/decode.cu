#include <array>
#include <vector>

#include "common/tensor_map.h"
#include "latent/problem.cuh"

namespace jax_mla::latent {
namespace {

int block_rows_for(const DecodeShape& shape, int rows) {
  if (!shape.hopper) return 32;
  if (shape.needs_wide_core()) return kWideRows;
  // A few tiles for each multiprocessor are done soonest in small blocks, even if those read them again.
  if (shape.sparse && !shape.batch_invariant) {
    const int64_t tiles =
        int64_t{shape.batch} * ceil_div(std::max(shape.capacity, 1), narrow_tile_keys(true));
    if (tiles * ceil_div(rows, 16) <= 2 * kMaxBlocks) return 16;
    if (rows > 16 && tiles * ceil_div(rows, 32) <= 4 * kMaxBlocks) return 32;
  }
  // Sparse prefill reads its keys from the L2, faster than the narrow core could use them for 32 rows.
  return shape.wants_max_logits && rows > 16 ? kWideRows : usual_block_rows(rows);
}

// One for each launch, the wide one last.
std::vector<RowTiling> tilings_for(const DecodeShape& shape) {
  const int rows = shape.q_len * shape.group_heads();
  if (!shape.ragged) return {RowTiling(rows, block_rows_for(shape, rows), shape.hopper)};
  std::vector<RowTiling> tilings;
  if (shape.lists_narrow()) tilings.emplace_back(kListedNarrowRows, kListedNarrowRows, shape.hopper);
  if (shape.lists_wide()) tilings.emplace_back(kListedWideRows, kWideRows);
  return tilings;
}

int slot_rows_for(const DecodeShape& shape, const RowTiling& tiling) {
  return shape.shares_device() ? kWideRows : tiling.block_rows;
}

int64_t partial_lines(const DecodeShape& shape, const RowTiling& tiling) {
  const int64_t slots =
      kMaxBlocks * (shape.batch_invariant ? SegmentRule(shape, tiling).slots_per_block : kPartialsPerBlock);
  return slots * slot_rows_for(shape, tiling) * (shape.dim_v / kSlabColumns);
}

// Whether units are other than all rows of a request against all its keys, which is what a plan assumes. A
// causal mask over a few tokens hides too little to be worth leaving out.
bool has_trimmed_units(const DecodeParams& params) {
  const MaskParams& mask = params.mask;
  return params.ragged || mask.starts != nullptr || mask.bounds != nullptr ||
         mask.rule.before < MaskRule::kUnbounded || mask.rule.chunk > 0 ||
         (mask.rule.after == 0 && params.q_len > kWideTileKeys);
}

Kind kind_of(const DecodeParams& params) {
  if (params.batch_invariant) return params.sparse ? Kind::kSparseInvariant : Kind::kInvariant;
  if (params.sparse) return Kind::kSparse;
  return has_trimmed_units(params) || params.mask.tree != nullptr ? Kind::kMasked : Kind::kPlain;
}

// In the order of Kind.
template <Cores kCores, Kind kPlainAs = Kind::kPlain>
constexpr std::array kLaunches = {launch_cores<kCores, kPlainAs>, launch_cores<kCores, Kind::kMasked>,
                                  launch_cores<kCores, Kind::kSparse>, launch_cores<kCores, Kind::kInvariant>,
                                  launch_cores<kCores, Kind::kSparseInvariant>};

int element_bytes(const DecodeParams& params) { return params.element == ElementType::kE4m3 ? 1 : 2; }

// The maps count in units of two bytes, whatever the element type.
CUtensorMap make_query_map(const Problem& problem, const void* data, int columns) {
  const int64_t row_bytes = columns * element_bytes(problem);
  const int rows = problem.q_len * problem.group_heads();
  return make_tensor_map(data,
                         {{row_bytes / 2, 2, kSlabColumns},
                          {rows, row_bytes, problem.geometry.block_rows},
                          {problem.kv_heads, rows * row_bytes, 1},
                          {problem.ragged ? 1 : problem.batch, problem.kv_heads * (rows * row_bytes), 1}});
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

Problem::Problem(const DecodeParams& params, const RowTiling& tiling)
    : DecodeParams(params),
      geometry(tiling, kv_heads),
      segment_rule(params, tiling),
      listed(ragged ? lists.units + int64_t{lists.room} * (tiling.block_rows == kWideRows) : nullptr),
      listed_count(ragged ? lists.counts + (tiling.block_rows == kWideRows) : nullptr),
      slot_rows(slot_rows_for(params, tiling)),
      shares(shares_device()),
      key_bytes(dim * element_bytes(params)),
      nope_slabs(ceil_div(nope_dim * element_bytes(params), kSlabBytes)),
      by_batch(std::max(batch, 1)),
      by_row_groups(geometry.row_groups),
      by_group_heads(group_heads()),
      by_tokens(tokens),
      keys{{key_params[0], sparse}, {key_params[1], sparse}},
      // Keys that only one worker reads should not push the plan, queries and partial results out of the L2.
      cache_policy(geometry.row_groups == 1 && !(ragged && tiling.block_rows == kWideRows && q_len > batch)
                       ? CachePolicy::EVICT_FIRST
                       : CachePolicy::EVICT_NORMAL) {
  const int64_t lines = partial_lines(params, tiling);
  partial_values = static_cast<Fragment*>(scratch);
  partial_headers = reinterpret_cast<PartialHeader*>(partial_values + lines * kSlabChunks);
  portions = reinterpret_cast<Portion*>(partial_headers + lines);
  subtrees = reinterpret_cast<Subtrees*>(portions + kMaxBlocks * kPartialsPerBlock);
  trimmed = has_trimmed_units(params);
  if (trimmed) cuts = nullptr;
  if (!hopper) return;
  query_maps[0] = make_query_map(*this, q_nope, nope_dim);
  if (nope_dim < dim) query_maps[1] = make_query_map(*this, q_rope, dim - nope_dim);
  converts = element != ElementType::kE4m3 &&
             (keys[0].cache.format != Format::k16Bit || keys[1].cache.format != Format::k16Bit);
  has_cache_maps = make_cache_maps(*this);
}

int64_t decode_scratch_bytes(const DecodeShape& shape) {
  int64_t lines = 0;
  for (const RowTiling& tiling : tilings_for(shape)) lines = std::max(lines, partial_lines(shape, tiling));
  return lines * (kSlabBytes + sizeof(PartialHeader)) +
         kMaxBlocks * kPartialsPerBlock * (sizeof(Portion) + sizeof(Subtrees));
}

void launch_decode(const DecodeParams& params, cudaStream_t stream) {
  if (params.max_logits != nullptr) {
    check_cuda(cudaMemsetAsync(params.max_logits, 0xff, sizeof(float) * params.batch * params.heads, stream),
               "clearing max_logits");
  }
  const auto launch = [&](const RowTiling& tiling, const Interlude& before_merge = {}) {
    const auto launches = !params.hopper                   ? kLaunches<Cores::kAmpere, Kind::kMasked>
                          : tiling.block_rows == kWideRows ? kLaunches<Cores::kWide>
                                                           : kLaunches<Cores::kNarrow>;
    launches[static_cast<int>(kind_of(params))](Problem(params, tiling), stream, before_merge);
  };
  const std::vector<RowTiling> tilings = tilings_for(params);
  if (params.shares_device()) return launch(tilings[1], [&] { launch(tilings[0]); });
  for (const RowTiling& tiling : tilings) launch(tiling);
}

}  // namespace jax_mla::latent
