// Turns a call's parameters into a Problem for each core that it takes, and launches them.
#include <array>

#include "decode/problem.cuh"

namespace jax_mla::decode {
namespace {

Kind kind_of(const DecodeParams& params) {
  if (params.batch_invariant) return params.is_sparse() ? Kind::kSparseInvariant : Kind::kInvariant;
  if (params.is_sparse()) return Kind::kSparse;
  return has_trimmed_units(params) || params.mask.tree != nullptr ? Kind::kGeneral : Kind::kPlain;
}

// These two are in the order of Kind.
constexpr const char* kKindNames[] = {"plain", "general", "sparse", "invariant", "sparse invariant"};

template <CoreKind kCore, Kind kPlainAs = Kind::kPlain>
constexpr std::array kLaunches = {launch_cores<kCore, kPlainAs>, launch_cores<kCore, Kind::kGeneral>,
                                  launch_cores<kCore, Kind::kSparse>, launch_cores<kCore, Kind::kInvariant>,
                                  launch_cores<kCore, Kind::kSparseInvariant>};

int element_bytes(const DecodeShape& shape) { return shape.element == ElementType::kE4m3 ? 1 : 2; }
int key_bytes(const DecodeShape& shape) { return shape.dim * element_bytes(shape); }

// The maps count in units of two bytes, whatever the element type.
CUtensorMap make_query_map(const DecodeShape& shape, const RowTiling& tiling, const void* data, int columns) {
  const int64_t row_bytes = columns * element_bytes(shape), head_bytes = shape.rows() * row_bytes;
  return make_tensor_map(data, {{row_bytes / 2, 2, kSlabColumns},
                                {shape.rows(), row_bytes, tiling.block_rows},
                                {shape.kv_heads, head_bytes, 1},
                                {shape.is_ragged() ? 1 : shape.batch, shape.kv_heads * head_bytes, 1}});
}

// Returns whether TMA can copy the cache's rows. A map cannot describe several slabs of which the last is cut
// short.
bool make_cache_maps(CUtensorMap (&maps)[2], const DecodeShape& shape, const RowTiling& tiling,
                     const PagedCache& cache) {
  const bool fp8 = shape.element == ElementType::kE4m3, wide = tiling.is_wide();
  if (shape.is_sparse() || cache.slots == 0 || !(fp8 || cache.format == Format::k16Bit)) return false;
  const int slabs = ceil_div(key_bytes(shape), kSlabBytes);
  const int bounds[] = {0, wide ? wide_first_part(slabs, shape.dim_v / kSlabColumns, fp8) : slabs, slabs};
  for (int part = 0; part < 1 + wide; ++part) {
    const int first_byte = bounds[part] * kSlabBytes, count = bounds[part + 1] - bounds[part];
    const int bytes = std::min(count * kSlabBytes, key_bytes(shape) - first_byte);
    if (count > 1 && bytes % kSlabBytes != 0) return false;
    maps[part] = make_tensor_map(cache.data + first_byte, {{bytes / count / 2, 2, kSlabColumns},
                                                           {cache.slots, cache.slot_bytes, kAtomRows},
                                                           {count, kSlabBytes, count},
                                                           {cache.kv_heads, cache.row_bytes, 1}});
  }
  return true;
}

Queries queries_of(const DecodeParams& params) {
  return {.nope = params.q_nope,
          .rope = params.q_rope,
          .ragged = params.is_ragged(),
          .tokens = params.tokens,
          .batch = params.batch,
          .q_len = params.q_len,
          .heads = params.heads,
          .kv_heads = params.kv_heads,
          .dim = params.dim,
          .nope_dim = params.nope_dim,
          .nope_slabs = ceil_div(params.nope_dim * element_bytes(params), kSlabBytes),
          .by_group_heads = Divisor(params.group_heads()),
          .by_tokens = Divisor(params.tokens)};
}

Schedule schedule_of(const DecodeParams& params, const RowTiling& tiling) {
  Schedule schedule = {.geometry = {tiling, params.kv_heads},
                       .segment_rule = {params, tiling},
                       .by_batch = Divisor(std::max(params.batch, 1)),
                       .by_row_groups = Divisor(tiling.row_groups),
                       .trimmed = has_trimmed_units(params),
                       .runs_both_cores = runs_both_cores(params),
                       .cuts = has_trimmed_units(params) ? nullptr : params.cuts,
                       .stamp = params.stamp};
  if (params.is_ragged()) {
    schedule.listed = params.lists.units + int64_t{params.lists.room} * tiling.is_wide();
    schedule.listed_count = params.lists.counts + tiling.is_wide();
    schedule.narrow_pairs = params.lists.counts + 2;
  }
  return schedule;
}

int64_t partial_lines(const DecodeShape& shape, const RowTiling& tiling) {
  const int64_t buffers =
      kMaxBlocks * (shape.batch_invariant ? SegmentRule(shape, tiling).buffers_per_block : kPartialsPerBlock);
  return buffers * tiling.block_rows * (shape.dim_v / kSlabColumns);
}

Partials partials_of(const DecodeParams& params, const RowTiling& tiling) {
  const int64_t lines = partial_lines(params, tiling);
  Partials partials = {tiling.block_rows, static_cast<Fragment*>(params.scratch)};
  partials.headers = reinterpret_cast<PartialHeader*>(partials.values + lines * kSlabVectors);
  partials.tasks = reinterpret_cast<MergeTask*>(partials.headers + lines);
  partials.subtrees = reinterpret_cast<Subtrees*>(partials.tasks + kMaxBlocks * kPartialsPerBlock);
  return partials;
}

// `merged_as` is the tiling of the core whose merge follows.
Problem problem_of(const DecodeParams& params, const RowTiling& tiling, const RowTiling& merged_as) {
  Problem problem = {.queries = queries_of(params),
                     .schedule = schedule_of(params, tiling),
                     .keys = {{params.keys[0], params.is_sparse()}, {params.keys[1], params.is_sparse()}},
                     .loads = {.key_bytes = key_bytes(params),
                               .cache_policy = reads_keys_once(params, tiling) ? CachePolicy::EVICT_FIRST
                                                                               : CachePolicy::EVICT_NORMAL},
                     .mask = params.mask,
                     .softmax = params.softmax,
                     .results = params.results,
                     .partials = partials_of(params, merged_as)};
  if (!params.hopper) return problem;
  problem.maps.queries[0] = make_query_map(params, tiling, params.q_nope, params.nope_dim);
  if (params.nope_dim < params.dim)
    problem.maps.queries[1] = make_query_map(params, tiling, params.q_rope, params.dim - params.nope_dim);
  problem.loads.converts =
      params.element != ElementType::kE4m3 &&
      (params.keys[0].cache.format != Format::k16Bit || params.keys[1].cache.format != Format::k16Bit);
  problem.loads.has_cache_maps = make_cache_maps(problem.maps.cache, params, tiling, problem.keys[0].cache);
  return problem;
}

void launch_tiling(const DecodeParams& params, const RowTiling& tiling, const RowTiling& merged_as,
                   Stream stream, const SecondaryLaunch& launch_secondary = {}) {
  const Problem problem = problem_of(params, tiling, merged_as);
  const int kind = static_cast<int>(kind_of(params));
  stream.explain(
      "decode: %s call on the %s core, tiles of %d rows by %d keys, %d workers of %d blocks, %s, keys by %s",
      kKindNames[kind],
      !params.hopper     ? "sm_80"
      : tiling.is_wide() ? "wide"
                         : "narrow",
      tiling.block_rows, tiling.tile_keys, problem.schedule.geometry.workers, tiling.cluster_blocks,
      problem.schedule.cuts != nullptr ? "with a plan" : "planning for itself",
      problem.loads.has_cache_maps ? "TMA" : "cp.async");
  const auto launches = !params.hopper     ? kLaunches<CoreKind::kSm80, Kind::kGeneral>
                        : tiling.is_wide() ? kLaunches<CoreKind::kWide>
                                           : kLaunches<CoreKind::kNarrow>;
  launches[kind](problem, params.element, stream, launch_secondary);
}

}  // namespace

int64_t scratch_bytes(const DecodeShape& shape) {
  int64_t lines = 0;
  for (const RowTiling& tiling : tilings_for(shape)) lines = std::max(lines, partial_lines(shape, tiling));
  return lines * (kSlabBytes + sizeof(PartialHeader)) +
         kMaxBlocks * kPartialsPerBlock * (sizeof(MergeTask) + sizeof(Subtrees));
}

void launch_decode(const DecodeParams& params, Stream stream) {
  if (params.results.max_logits != nullptr)
    stream.fill_bytes(params.results.max_logits, 0xff, sizeof(float) * params.batch * params.heads);
  const std::vector<RowTiling> tilings = tilings_for(params);
  if (runs_both_cores(params)) {
    const RowTiling &narrow = tilings[0], &wide = tilings[1];
    return launch_tiling(params, wide, wide, stream, [&] { launch_tiling(params, narrow, wide, stream); });
  }
  for (const RowTiling& tiling : tilings) launch_tiling(params, tiling, tiling, stream);
}

}  // namespace jax_mla::decode
