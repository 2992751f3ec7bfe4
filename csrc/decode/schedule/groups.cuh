// Groups of neighbouring sparse queries, which share a block of rows and the union of their keys.
//
// A grouped launch comes before the ordinary one, and one of the two returns at once. The ordinary one runs
// if the groups have too little in common. It also repeats the call if a result is not finite, because a
// weight of zero does not hide a neighbour's NaN.
#pragma once

#include "decode/problem.cuh"

namespace jax_mla::decode {

// A group's keys in one cache: their union, or if it has none, its queries' indices one after another.
struct GroupKeys {
  const int* entries;
  const uint8_t* members;  // Null without a union.
  int count;

  __device__ GroupKeys(const Problem& problem, const RowBlock& block, int cache) {
    const Keys& keys = problem.keys[cache];
    const GroupLists& lists = problem.groups.lists[cache];
    count = keys.table_width == 0 ? kNoUnion : __ldcg(lists.unions.counts + block.request);
    const int64_t first = int64_t{block.request} * lists.capacity;
    entries = lists.unions.keys + first;
    members = lists.unions.members + first;
    if (count != kNoUnion) return;
    entries = keys.table + int64_t{block.first_token} * keys.table_width;
    members = nullptr;
    count = block.q_len * keys.table_width;
  }
};

// The list that a unit's keys come from.
template <class Core>
__device__ inline const int* entries_of(const Problem& problem, const RowBlock& block, int cache) {
  if constexpr (Core::kGrouped) return GroupKeys(problem, block, cache).entries;
  const Keys& keys = problem.keys[cache];
  return keys.table + int64_t{warp_uniform(block.request)} * keys.table_width;
}

// Follows one lane's key from tile to tile, like a Source, and gives a bit for each query that picked it.
class Members {
 public:
  __device__ Members(const Problem& problem, const RowBlock& block, int cache, int first_key)
      : problem(problem),
        first_token(block.first_token),
        cache(cache),
        list(problem, block, cache),
        key(first_key) {
    fetch();
  }

  __device__ uint32_t next(int step) {
    const uint32_t found = bits;
    key += step;
    fetch();
    return found;
  }

 private:
  __device__ void fetch() {
    bits = 0;
    if (key >= list.count) return;
    if (list.members != nullptr) [[likely]] {
      bits = __ldg(list.members + key);
    } else {
      const auto [query, place] = problem.groups.lists[cache].by_topk.divide(key);
      bits = (place < problem.keys[cache].list_length(problem.queries, first_token + query).value) << query;
    }
  }

  const Problem& problem;
  const int first_token, cache;
  const GroupKeys list;
  int key;
  uint32_t bits;
};

// Called by a whole block. All blocks come to the same answer. `scratch` has a word for each warp.
template <class Core>
__device__ inline bool are_groups_faster(const Problem& problem, float* scratch) {
  float saved_keys = 0.f;
  bool invalid = false;
#pragma unroll 1
  for (int group = threadIdx.x; group < problem.queries.batch; group += Core::kThreads) {
    const RowBlock block = problem.row_block<Core>(group);
#pragma unroll
    for (int cache = 0; cache < 2; ++cache) {
      saved_keys -= GroupKeys(problem, block, cache).count * problem.groups.key_cost;
#pragma unroll
      for (int query = 0; query < kMaxUnionQueries; ++query) {
        if (query >= block.q_len) continue;
        const Length length = problem.keys[cache].list_length(problem.queries, block.first_token + query);
        saved_keys += length.value;
        invalid |= length.invalid;
      }
    }
  }
  saved_keys = warp_inclusive_sum(saved_keys);
  if (lane_index() == kWarpThreads - 1) scratch[threadIdx.x / kWarpThreads] = saved_keys;
  if (__syncthreads_or(invalid)) return false;  // The ordinary launch gives those queries their NaN.
  saved_keys = 0.f;
#pragma unroll
  for (int warp = 0; warp < Core::kThreads / kWarpThreads; ++warp) saved_keys += scratch[warp];
  return saved_keys > 0.f;
}

// Called by a whole block: whether the call's work falls to the other of the two launches.
template <class Core>
__device__ inline bool leaves_call_to_other_launch(const Problem& problem, float* scratch) {
  const Groups& groups = problem.groups;
  if constexpr (Core::kGrouped) {
    const bool declines = !are_groups_faster<Core>(problem, scratch);
    if (threadIdx.x == 0) groups.unfinished[blockIdx.x] = declines;
    return declines;
  } else if constexpr (Core::kSparse && Core::kHopper && !Core::kInvariant) {
    return groups.unfinished != nullptr &&
           !__syncthreads_or(threadIdx.x < groups.blocks && groups.unfinished[threadIdx.x]);
  }
  return false;
}

template <int kFloats>
__device__ inline void repeat_call_unless_finite(const Problem& problem, const float (&output)[kFloats]) {
  float zeros[4] = {};
#pragma unroll
  for (int i = 0; i < kFloats; ++i) zeros[i % 4] = fmaf(output[i], 0.f, zeros[i % 4]);
  if (isnan(zeros[0] + zeros[1] + (zeros[2] + zeros[3]))) problem.groups.unfinished[blockIdx.x] = true;
}

}  // namespace jax_mla::decode
