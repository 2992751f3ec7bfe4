#include <algorithm>
#include <numeric>

#include "sparse/heuristics.h"
#include "sparse/problem.cuh"

namespace jax_mla::sparse {
namespace {

// Lays out the scratch of one span.
struct Scratch {
  const Shape& shape;
  const int group_tokens = group_tokens_for(shape), groups = ceil_div(shape.tokens, group_tokens);
  const bool has_unions = group_tokens > 1, has_weights = is_backward(shape.product);
  const int capacity = has_unions ? union_capacity(group_tokens, shape.topk) : 0;
  const int stored_blocks = has_unions || shape.heads > kBlockRows ? item_blocks_for(shape) : 1;
  // The second block's keys may start within a tile.
  const int stored_tiles = ceil_div(std::max(group_tokens / 2, 1) * shape.topk, kTileKeys) + has_unions;

  // Calls place(pointer, count for each group), with the most aligned arrays first.
  template <class Place>
  void for_each_array(uint8_t*& weights, Unions& unions, Place place) const {
    if (has_weights)
      place(weights, int64_t{shape.head_groups()} * stored_blocks * stored_tiles * shape.weight_kinds() *
                         kSquareBytes);
    if (!has_unions) return;
    place(unions.keys, capacity);
    place(unions.members, capacity);
    if (!has_weights) place(unions.origins, group_tokens * capacity);
    place(unions.middles, 1);
    place(unions.counts, 1);
  }

  int64_t group_bytes() const {
    uint8_t* weights;
    Unions unions;
    int64_t bytes = 0;
    for_each_array(weights, unions, [&](auto*& array, int64_t count) { bytes += count * sizeof(*array); });
    return bytes;
  }

  int most_groups() const {
    return std::clamp<int64_t>(kScratchBytes / std::max<int64_t>(group_bytes(), 1), 1,
                               std::min(groups, shape.is_deterministic ? kMostFixedPointGroups : groups));
  }

  // These come first, and start as zeros.
  int64_t fixed_point_bytes() const {
    if (!shape.is_deterministic) return 0;
    const int64_t row_bytes = sizeof(int) * shape.dim + sizeof(RowBound) + sizeof(float);
    return ceil_div<int64_t>(shape.row_count * row_bytes, kSquareBytes) * kSquareBytes;
  }

  // These come last, and each span starts them as zeros.
  int64_t notes_bytes() const { return has_weights ? sizeof(WorkingSet) + most_groups() * sizeof(int) : 0; }

  void give_to(Problem& problem) const {
    if (shape.is_deterministic) {
      FixedPointSums& fixed = problem.fixed;
      fixed.pairs = reinterpret_cast<int64_t*>(problem.scratch);
      fixed.bounds = reinterpret_cast<RowBound*>(fixed.pairs + int64_t{shape.row_count} * shape.dim / 2);
      fixed.scales = reinterpret_cast<float*>(fixed.bounds + shape.row_count);
    }
    uint8_t* next = problem.scratch + fixed_point_bytes();
    for_each_array(problem.weights, problem.unions, [&]<class Value>(Value*& array, int64_t count) {
      array = reinterpret_cast<Value*>(next);
      next += most_groups() * count * sizeof(Value);
    });
    problem.working_set = reinterpret_cast<WorkingSet*>(next);
    if (has_weights && has_unions) problem.is_tainted = reinterpret_cast<int*>(problem.working_set + 1);
    problem.capacity = capacity;
    problem.stored_blocks = stored_blocks;
    problem.stored_tiles = stored_tiles;
  }
};

void make_unions(const Problem& problem, Stream stream) {
  const int first = problem.first_token;
  launch_unions({.tokens = std::min(problem.tokens - first, problem.span_groups * problem.group_tokens),
                 .queries = problem.group_tokens,
                 .topk = problem.topk,
                 .indices = problem.indices + int64_t{first} * problem.topk,
                 .key_limit = problem.row_count,
                 .lengths = problem.lengths == nullptr ? nullptr : problem.lengths + first,
                 .tokens_per_length = 1,
                 .least_saving = 0,
                 .unions = problem.unions},
                stream);
}

}  // namespace

int64_t scratch_bytes(const Shape& shape) {
  const Scratch scratch{shape};
  return scratch.fixed_point_bytes() + scratch.most_groups() * scratch.group_bytes() + scratch.notes_bytes();
}

void launch_product(const Params& params, Stream stream) {
  const Scratch scratch{params};
  Problem problem(params, item_blocks_for(params), scratch.group_tokens);
  scratch.give_to(problem);
  if (scratch.has_weights) {
    const int64_t sum_bytes = sizeof(float) * params.row_count * params.dim;
    stream.fill_bytes(params.sums, 0, sum_bytes);
    if (params.is_deterministic) stream.fill_bytes(params.scratch, 0, scratch.fixed_point_bytes());
  }
  // Whole waves, so that only the last span ends with idle multiprocessors.
  int span = scratch.most_groups();
  const int wave = multiprocessor_count() / std::gcd(multiprocessor_count(), scratch.stored_blocks);
  if (span < scratch.groups && span > wave) span -= span % wave;
  for (int first = 0; first < scratch.groups; first += span) {
    problem.first_token = first * scratch.group_tokens;
    problem.span_groups = std::min(span, scratch.groups - first);
    if (scratch.has_weights) stream.fill_bytes(problem.working_set, 0, scratch.notes_bytes());
    if (scratch.has_unions) make_unions(problem, stream);
    launch_weigh(problem, stream);
    if (params.is_deterministic) launch_choose_scales(problem.fixed, params.row_count, stream);
    if (scratch.has_weights) launch_scatter(problem, stream);
    if (params.is_deterministic)
      launch_fold(problem.fixed, params.sums, params.row_count, params.dim, stream);
  }
}

}  // namespace jax_mla::sparse
