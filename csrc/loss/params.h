// What the kernels of the indexer's loss are given.
#pragma once

#include <cstdint>

#include "common/host.h"
#include "common/unions.h"

namespace jax_mla::loss {

constexpr int kIndexDim = 128, kMaxIndexHeads = 64;
// A row of probabilities is padded to whole tiles.
constexpr int kProbabilityTileQueries = 256, kProbabilityTileKeys = 192;

// `[batch, q_len]` queries. Each has keys only in `[start, end)`, which lies within `[0, kv_len]`.
struct Queries {
  int batch, q_len, kv_len;
  const int *starts, *ends;
};

// Some columns of an array `[batch, tokens, heads, row_width]`.
struct Part {
  const void* data;
  int heads, width, row_width;
};

struct Tile {
  int row, first_query, first_key;
};

struct ProbabilityParams : Queries {
  ElementType element;
  Part q[2], k[2];  // The nope and rope parts. The second may have no columns.
  const float* log2_sum_exp;
  float scale;
  float* sums;  // `[batch, q_len, width]`, by key. Undefined outside a query's keys.
  int width;
  Tile* tiles;  // Scratch: room for all of them, and how many are listed.
  int* tile_count;
  int most_tiles;
};

struct DivergenceParams : Queries {
  const float* probabilities;  // As above.
  int probability_width;
  const float* scores;  // `[batch, q_len, width]`.
  const int* indices;   // Their keys, or -1. If null, they run from a query's first key on.
  int width;
  float* d_scores;  // Like the scores. Without indices, they may be null or take the scores' place.
  float* losses;
};

// On the size of a key's gradient: `largest` times a multiple of `shares`.
struct alignas(16) KeyBound {
  unsigned long long shares;
  float largest;
};

struct GradientParams : Queries {
  ElementType element;
  int heads;
  const void *q, *k;
  const float *weights, *d_losses;
  const float* d_scores;  // `[batch, q_len, width]`, of each query's own loss, and so at most 1.
  const int* indices;     // Their keys. If null, they run from a query's first key on.
  int width;
  Unions unions;  // Scratch, for pairs of queries. Null without indices, or with too many.
  void* dq;
  float *dk, *d_weights;
  // Null unless the call is deterministic.
  const float* query_sizes;  // The most that a query adds to a column of dk, if its score's gradient is 1.
  KeyBound* bounds;          // These two are scratch, for each key.
  int64_t* fixed_sums;
};

void launch_probabilities(const ProbabilityParams& params, Stream stream);
void launch_divergence(const DivergenceParams& params, Stream stream);
void launch_gradients(const GradientParams& params, Stream stream);

}  // namespace jax_mla::loss
