// What every pass has on any GPU: its shape, its inputs, and its launch.
//
// Each side has a *key-wide* matrix (q or k), and a *value-wide* one (v or the output's gradient).
#pragma once

#include <algorithm>

#include "common/launch.cuh"
#include "prefill/schedule.cuh"
#include "prefill/tile.cuh"

namespace jax_mla::prefill {

template <class Element_, int kDim_, int kDimV_, bool kIsBackward_, bool kOwnsQueries_, bool kHopper>
struct PassShape {
  using Element = Element_;
  static constexpr int kDim = kDim_, kDimV = kDimV_;
  static constexpr bool kIsBackward = kIsBackward_, kOwnsQueries = kOwnsQueries_;
  static constexpr Tiling kTiling = tiling_for(kDim, kDimV, kIsBackward, kOwnsQueries, kHopper);
  static constexpr int kOwnRows = kTiling.own_rows, kOtherRows = kTiling.other_rows;
};

template <class Body>
void with_element(ElementType element, Body body) {
  if (element == ElementType::kBf16) return body(Bf16{});
#ifdef JAX_MLA_ONE_SHAPE
  throw std::invalid_argument("this build has no kernels for float16");
#else
  body(Fp16{});
#endif
}

// Calls body(PassShape) with the instantiation that serves the inputs.
template <bool kIsBackward, bool kOwnsQueries, bool kHopper, class Body>
void with_pass_shape(const Inputs& inputs, Body body) {
  const Dims dims = kernel_dims(inputs.q.width(), inputs.v.width(), kIsBackward);
  with_element(inputs.element, [&]<class Element>(Element) {
    if (dims.dim == 192) return body(PassShape<Element, 192, 128, kIsBackward, kOwnsQueries, kHopper>{});
    if (dims.dim_v == 128) return body(PassShape<Element, 128, 128, kIsBackward, kOwnsQueries, kHopper>{});
#ifndef JAX_MLA_ONE_SHAPE
    if (dims.dim == 256) return body(PassShape<Element, 256, 256, kIsBackward, kOwnsQueries, kHopper>{});
    if constexpr (!kIsBackward)
      return body(PassShape<Element, 128, 64, kIsBackward, kOwnsQueries, kHopper>{});
#endif
    throw std::invalid_argument("this build has no prefill kernel with these dims");
  });
}

// An output, and what its rows outside all sequences hold.
struct Fill {
  void* data;
  int words_per_token;
  float value;
};

inline Fill zero_fill(const Columns& part) { return {part.data, part.heads * part.width / 2, 0.f}; }

struct PassParams {
  Schedule schedule;
  int own_heads;
  int group;  // Query heads per kv head.
  int section_tokens;
  const float* other_statistics[2];  // [tokens, heads], copied with each tile when the queries are streamed
  Fill fills[3];
  // See isolation.cuh. The flag is null in a call that needs no isolation.
  int* saw_non_finite;
  bool isolates;
};

template <class Reader>
struct LoadParams : PassParams {
  Reader own[2], other[2];  // Key-wide, then value-wide.
};

// `d_out` is null in the forward pass.
template <class Shape, class Reader>
LoadParams<Reader> make_load_params(const Inputs& inputs, const Matrix* d_out, int streamed_bytes_per_token) {
  constexpr bool kOwn = Shape::kOwnsQueries;
  const int heads = inputs.q.nope.heads, kv_heads = inputs.v.nope.heads, group = heads / kv_heads;
  const int tokens = kL2Budget / streamed_bytes_per_token;
  LoadParams<Reader> loads = {{.schedule = inputs.schedule,
                               .own_heads = kOwn ? heads : kv_heads,
                               .group = group,
                               .section_tokens = kOwn ? tokens * std::min(group, 1024) : tokens / group}};
  Reader* const of_queries = kOwn ? loads.own : loads.other;
  Reader* const of_keys = kOwn ? loads.other : loads.own;
  constexpr int kQueryRows = kOwn ? Shape::kOwnRows : Shape::kOtherRows;
  constexpr int kKeyRows = kOwn ? Shape::kOtherRows : Shape::kOwnRows;
  of_queries[0] = {inputs.q, kQueryRows};
  if (d_out != nullptr) of_queries[1] = {*d_out, kQueryRows};
  of_keys[0] = {inputs.k, kKeyRows};
  of_keys[1] = {inputs.v, kKeyRows};
  return loads;
}

// Launches persistent blocks, which claim items until there are none. `launch_once(problem)` launches them;
// see isolation.cuh for why it may be called again. `counters` more words after the scratch start as zeros.
template <class Shape, class Problem, class Launch>
void launch_pass(Problem problem, const Inputs& inputs, const Grid& grid, size_t counters,
                 Launch launch_once) {
  grid.stream.explain("prefill: dims %d/%d, tiles of %d %s against %d rows", Shape::kDim, Shape::kDimV,
                      Shape::kOwnRows, Shape::kOwnsQueries ? "queries" : "keys", Shape::kOtherRows);
  PassParams& pass = problem.loads;
  const int own_tokens = (Shape::kOwnsQueries ? inputs.q : inputs.k).nope.tokens;
  const int64_t most_padding = int64_t{inputs.schedule.sequence_count} * (Shape::kOwnRows - 1);
  const int64_t most_items = (own_tokens + most_padding) / Shape::kOwnRows * pass.own_heads;
  // Without the counter, a call this small saves a launch that it would notice.
  if (most_items > grid.blocks || inputs.needs_isolation || counters > 0) {
    grid.stream.fill_bytes(inputs.scratch, 0, sizeof(Scratch) + counters * sizeof(int));
    pass.schedule.claimed_items = inputs.scratch->claimed_items;
  }
  if (inputs.needs_isolation) pass.saw_non_finite = &inputs.scratch->saw_non_finite;
  launch_once(problem);
  if (!inputs.needs_isolation) return;
  pass.isolates = true;
  ++pass.schedule.claimed_items;
  launch_once(problem);
}

// Starts copying the tag and the statistics of one row of the streamed tile that starts at `first_row` of
// `span`.
template <class Shape>
__device__ inline void copy_row_info(TileInfo<Shape>& info, const PassParams& pass, const Span& span,
                                     int first_row, int row, int head, bool needs_tags) {
  const int token = span.start + first_row + row;
  const bool exists = first_row + row < span.length;
  if (needs_tags) copy_value_async(info.tags[row], pass.schedule.other_tags + token, exists);
  if constexpr (!Shape::kOwnsQueries) {
    const int index = token * pass.own_heads * pass.group + head;
    copy_value_async(info.statistics[0][row], pass.other_statistics[0] + index, exists);
    copy_value_async(info.statistics[1][row], pass.other_statistics[1] + index, exists);
  }
}

// Fills the own rows, or the other ones, that no item visits. All filling warps of the grid share each gap.
template <bool kOwn, int kFills>
__device__ inline void fill_gaps(const Schedule& schedule, const Fill (&fills)[kFills], int warp, int warps) {
  if (schedule.sequences == nullptr) return;
  for (int base = 0; base <= schedule.sequence_count; base += kWarpThreads) {
    const int index = base + lane_index();
    Interval gap = {0, 0};
    if (index <= schedule.sequence_count) {
      const auto span = [](const Sequence& sequence) { return kOwn ? sequence.own : sequence.other; };
      if (index > 0) {
        const Sequence& before = schedule.sequences[index - 1];
        gap.begin = span(before).start + (before.own.length > 0 ? span(before).length : 0);
      }
      gap.end = span(schedule.sequences[index]).start;
    }
    for (uint32_t left = __ballot_sync(kAllLanes, gap.begin < gap.end); left; left &= left - 1) {
      const int begin = __shfl_sync(kAllLanes, gap.begin, __ffs(left) - 1);
      const int end = __shfl_sync(kAllLanes, gap.end, __ffs(left) - 1);
#pragma unroll 1
      for (int token = begin + (warp + warps - begin % warps) % warps; token < end; token += warps) {
#pragma unroll
        for (const Fill& fill : fills) {
          float* row = static_cast<float*>(fill.data) + int64_t{token} * fill.words_per_token;
#pragma unroll 2
          for (int word = lane_index(); word < fill.words_per_token; word += kWarpThreads)
            row[word] = fill.value;
        }
      }
    }
  }
}

}  // namespace jax_mla::prefill
