// The keys of a pair of neighbouring queries, as one list.
//
// It starts with keys that only the first query has, and ends with those of only the second. Chosen keys
// come from their union. Where there is none, or the two share nothing, one's keys follow the other's.
#pragma once

#include "common/fragment.cuh"
#include "loss/params.h"

namespace jax_mla::loss {

// Multiplies the scores' gradients, most of which would be subnormal in fp16.
constexpr float kGradientGain = 16384.f;

// Both queries' gradients of one key's score, as the products take them.
template <class Element>
__device__ inline uint32_t pack_gradients(float first, float second) {
  return pack<Element>(first * kGradientGain, second * kGradientGain);
}

// A place in the list, for one of the queries. It holds what was loaded, so that nothing waits for that yet.
struct Entry {
  int key;      // Within its row, or -1.
  int members;  // A bit for each query that has the key.
  int origin;   // If this query is one: where among its scores.
};

class Pair {
 public:
  // The last queries have the most keys, so they start first.
  __device__ explicit Pair(const GradientParams& params)
      : params(params),
        index(gridDim.x - 1 - blockIdx.x),
        first_token(2 * index),
        members(min(params.batch * params.q_len - first_token, 2)) {
    const int united = params.unions.counts == nullptr ? kNoUnion : params.unions.counts[index];
    if (params.unions.counts != nullptr) middle = params.unions.middles[index];
#pragma unroll
    for (int member = 0; member < 2; ++member) {
      const int token = first_token + min(member, members - 1), end = params.ends[token];
      first_keys[member] = token / params.q_len * params.kv_len;
      starts[member] = params.starts[token];
      const bool learns = (member < members) & (starts[member] < end) & (params.d_losses[token] != 0.f);
      sizes[member] = !learns ? 0 : params.indices == nullptr ? end - starts[member] : params.width;
    }
    const int later_start = max(starts[0], starts[1]);
    const int ends[2] = {starts[0] + sizes[0], starts[1] + sizes[1]};
    are_apart = first_keys[0] != first_keys[1] || sizes[0] == 0 || sizes[1] == 0 ||
                (params.indices == nullptr ? min(ends[0], ends[1]) <= later_start : united == kNoUnion);
    if (are_apart) {
      count = sizes[0] + sizes[1];
      middle = {sizes[0], sizes[0]};
    } else if (params.indices == nullptr) {
      count = max(ends[0], ends[1]) - min(starts[0], starts[1]);
      middle = {0, count};
    } else {
      count = united;
    }
  }

  __device__ Entry entry(int place, int member) const {
    if (place >= count) return {-1};
    if (are_apart) {
      const bool is_second = place >= sizes[0];
      const int origin = place - is_second * sizes[0];
      return {params.indices == nullptr ? (is_second ? starts[1] : starts[0]) + origin
                                        : __ldg(params.indices + scores_of(is_second) + origin),
              1 << is_second, origin};
    }
    if (params.indices == nullptr) {
      const int key = min(starts[0], starts[1]) + place;
      const auto has = [&](int own) { return unsigned(key - starts[own]) < unsigned(sizes[own]); };
      return {key, has(0) | has(1) << 1, key - (member ? starts[1] : starts[0])};
    }
    const int64_t capacity = union_capacity(2, params.width), first = index * capacity;
    return {__ldg(params.unions.keys + first + place), __ldg(params.unions.members + first + place),
            __ldg(params.unions.origins + 2 * first + member * capacity + place)};
  }

  // Among the keys of all rows, or -1.
  __device__ int key_of(const Entry& entry) const {
    return entry.key < 0 ? -1 : entry.key + (entry.members & 1 ? first_keys[0] : first_keys[1]);
  }

  __device__ static bool has(const Entry& entry, int member) {
    return (entry.key >= 0) & (entry.members >> member & 1);
  }

  __device__ const float* gradient_of(const Entry& entry, int member) const {
    return params.d_scores + scores_of(member) + entry.origin;
  }

  const GradientParams& params;
  const int index, first_token, members;
  int count;
  UnionMiddle middle;

 private:
  __device__ int64_t scores_of(int member) const { return int64_t{first_token + member} * params.width; }

  int first_keys[2], starts[2], sizes[2];
  bool are_apart;
};

}  // namespace jax_mla::loss
