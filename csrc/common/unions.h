// The union of the keys that a group of neighbouring queries picks, so that each is loaded once for them all.
//
// A union lists keys, each with its *members*: a bit for every query of the group that picked it. Each index
// that counts sets exactly one bit, so a key that a query repeats is listed again. A few other keys are
// listed more than once too, with different members. The same indices always give the same list.
#pragma once

#include <cstdint>

#include "common/host.h"

namespace jax_mla {

constexpr int kMaxUnionQueries = 8;
// After its last key, a list holds -1 without members up to a multiple of this.
constexpr int kUnionPadding = 128;
// The count of a group that has too little in common.
constexpr int kNoUnion = -1;

// How many queries a group may have. Below 2, there can be no groups.
constexpr int most_union_queries(int topk) {
  const int fitting = 16384 / (ceil_div(topk > 0 ? topk : 1, 512) * 512);
  return fitting < kMaxUnionQueries ? fitting : kMaxUnionQueries;
}

constexpr int union_capacity(int queries, int topk) {
  return ceil_div(queries * topk, kUnionPadding) * kUnionPadding;
}

// A list starts with the keys that only the first half of the queries picks, and ends with those that only
// the second half does. Between them, both do.
struct alignas(8) UnionMiddle {
  int begin, end;
};

struct Unions {
  int* keys;         // [groups, capacity]
  uint8_t* members;  // Likewise. Bit i stands for the group's query i.
  int* counts;       // [groups]
  // These two may be null.
  UnionMiddle* middles;  // [groups]
  uint16_t* origins;     // [groups, queries, capacity]: for a member, where its indices have that key.
};

struct UnionParams {
  int tokens;   // Group g has those from g * queries on. The last may be short.
  int queries;  // From 2 to most_union_queries(topk).
  int topk;
  const int* indices;  // [tokens, topk]
  int key_limit;       // An index counts if it is below this, and not negative.
  const int* lengths;  // [tokens / tokens_per_length], or null: only so many leading indices count.
  int tokens_per_length;
  // A group gets kNoUnion, and no list, if merging would save less than about this share of its indices.
  float least_saving;
  Unions unions;
};

// The next kernel may be launched with PDL.
void launch_unions(const UnionParams& params, Stream stream);

}  // namespace jax_mla
