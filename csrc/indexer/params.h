// The indexer's scores and the exact top-k: what the FFI layer calls.
#pragma once

#include "cache/cache.h"

namespace jax_mla::indexer {

constexpr int kMaxRowScores = 1 << 22;

// Without clusters, one block holds two bits for each score of a row.
constexpr int kMaxRowScoresSm80 = 1 << 18;

struct TopKParams {
  bool hopper;
  const float* scores;  // [rows, width]
  int rows, width, k;
  const int* starts;  // [rows], or null
  const int* ends;    // Likewise.
  int* indices;       // [rows, k]: ascending, then -1

  // Whether the kernel before it is the indexer's, which writes nothing but the scores.
  bool follows_scores;
  float* chosen_scores;  // Like the indices, with -inf for -1; or null.
  int* slots;            // Like the indices, or null. The rest is for them, and as in ScoreParams.
  const int* sources;
  const int* table;
  int table_width, page_size = 1;
};

constexpr int kDim = 128, kTileKeys = 64, kMaxHeads = 64;

struct ScoreParams {
  ElementType element;  // Of q. With e4m3, so are the keys.
  int tokens, heads;
  int request_tokens;    // A guess at how many neighbouring tokens belong to one request.
  const void* q;         // [tokens, heads, kDim]
  const float* weights;  // [tokens, heads]
  // Each token scores the first ends[token] keys from sources[token]: a row of the table, or a packed key.
  const int* sources;
  const int* ends;
  int unscored_keys;  // A token with no more keys than this is skipped.

  Cache keys;           // 16-bit or kIndexFp8 pages; or packed keys as pages of one, 16-bit or kFp8.
  const float* scales;  // One for each packed kFp8 key, or null.
  const int* table;     // [requests, table_width], or null for packed keys
  int table_width;

  float* scores;  // [tokens, width]. Those past a token's end hold anything.
  int width;      // A multiple of kTileKeys.
};

void launch_top_k(const TopKParams& params, Stream stream);

// Only Hopper takes FP8 queries.
template <bool kHopper>
void launch_scores(const ScoreParams& params, Stream stream);

}  // namespace jax_mla::indexer
