// Dense prefill, forward and backward: what the FFI layer calls.
//
// A pass gives each block a tile of *own* rows, and streams tiles of the *other* side past it. The forward
// pass owns queries. The backward pass owns keys, and in some calls a second one owns queries.
#pragma once

#include <cstdint>

#include "common/host.h"
#include "common/mask_rule.h"

namespace jax_mla::prefill {

// `width` columns of each row of an array [tokens, heads, row_width]. `data` points at the first of them.
// Two FP8 codes count as one column.
struct Columns {
  void* data;
  int tokens, heads, row_width, width;
};

// A matrix in one part or two. With two, the first is a whole number of slabs wide.
struct Matrix {
  Columns nope, rope;

  int width() const { return nope.width + rope.width; }
};

struct Span {
  int start, length;
  int position;  // Of the first token.
};

// Spans ascend and do not overlap. Own rows outside all spans are filled as rows that attend nothing.
struct alignas(16) Sequence {
  Span own, other;
  int invalid;
  int tiles_before;  // Own tiles in earlier sequences.
};

// Replaces the index of a token in the masks.
struct alignas(8) Tag {
  int segment, position;
};

enum TileClass : uint8_t { kSkipped, kMasked, kUnmasked };

// A mask as the accumulators need it: [sequence, other_blocks, own_blocks, lane]. A block is 16 own rows by
// 64 other rows, and bit i of a lane's word says whether to keep element i of its scores.
struct MaskWords {
  uint32_t* data;
  int other_blocks, own_blocks;
};

struct Schedule {
  // Ends with an empty one, after the last token of either side. Null if all are like `first`, end to end.
  const Sequence* sequences;
  Sequence first;
  int sequence_count;  // Not counting that one.
  MaskRule rule;       // As the own side sees the other.

  // With tags or a mask, the classes [sequence, own_tiles, other_tiles] say which tiles to visit.
  const TileClass* classes;
  int own_tiles, other_tiles;  // The second is a multiple of 4.
  // Both null, or one tag per token.
  const Tag* own_tags;
  const Tag* other_tags;
  MaskWords mask;  // If there is one, it stands for the rule and the tags too.

  const int* reach;    // If not null, about how many other rows a head's running items stream.
  int* claimed_items;  // Scratch. Null inside a kernel whose blocks have at most one item each.
};

struct Scratch {
  int claimed_items[2];  // One for each launch.
  int saw_non_finite;
};

struct Inputs {
  ElementType element;
  bool needs_isolation;  // Whether tiles may hold rows that must not affect the others.
  Matrix q, k, v;
  float softmax_scale;
  Schedule schedule;
  Scratch* scratch;
};

struct ForwardParams : Inputs {
  const float* sink;      // [heads], or null
  const float* descales;  // Of the scores, then of the values; or null.
  Matrix out;
  float* lse;         // [tokens, heads]
  float* max_logits;  // Likewise, or null.
};

enum class Pass {
  kAll,      // Owns keys, and adds to f32 sums of the queries' gradient.
  kKeys,     // Owns keys.
  kQueries,  // Owns queries.
};

struct BackwardParams : Inputs {
  Pass pass;
  Matrix d_out;
  const float* log2_sum_exp;  // [tokens, heads]
  const float* delta;         // [tokens, heads]: what the softmax's gradient subtracts in each row
  Matrix dq, dk, dv;          // Those that the pass computes.
  // For kAll: scratch [heads, sum_tiles, kSumRows, Dims::dim]. Hopper needs none if one tile holds all keys.
  float* dq_sums;
  // The rest is for kAll on Hopper; see sm90/query_sums.cuh.
  int* dq_counters;  // Scratch [launches, heads, sum_tiles, 2], which follows `Scratch` in memory.
  const int* turns;  // With classes, and in their shape.
  bool deterministic;
};

constexpr int kMaxDim = 256;

constexpr int kSumRows = 64;
constexpr int sum_tiles(int tokens, int sequences) { return tokens / kSumRows + sequences + 1; }

// Turns bools [rows, entries], or with `from_indices` int32 keys, into the bits [rows, words] of
// jax_mla/_prefill/bitmask.py.
struct PackParams {
  const void* choice;
  bool from_indices;
  const int* ends;  // Null, or for each of a sequence's `queries` the first key whose bool need not be read.
  int queries;
  int64_t rows;
  int entries, keys, words;
  uint32_t* bits;
};

void launch_pack_mask(const PackParams& params, Stream stream);

// Intersects those bits with the rule and the tags, and lays them out for one pass.
constexpr int kMaskSquare = 128;  // Both sides are padded to a multiple of this.

struct ArrangeParams {
  const uint32_t* bits;
  bool batch_shares_bits;
  int batch, queries, keys, words;
  const Tag* query_tags;
  const Tag* key_tags;
  MaskRule rule;  // As queries see keys.
  bool owns_queries;
  int own_rows, other_rows;
  MaskWords mask;
  TileClass* classes;
  int own_tiles, other_tiles;
};

void launch_arrange_mask(const ArrangeParams& params, Stream stream);

// Hopper, with TMA and wgmma.
namespace sm90 {
void launch_forward(const ForwardParams& params, Stream stream);
void launch_backward(const BackwardParams& params, Stream stream);
void launch_fp8_forward(const ForwardParams& params, Stream stream);
void launch_wide_backward(const BackwardParams& params, Stream stream);  // Serves it at dims of 256.
}  // namespace sm90

// Every GPU from Ampere on, with cp.async and mma.sync.
namespace sm80 {
void launch_forward(const ForwardParams& params, Stream stream);
void launch_backward(const BackwardParams& params, Stream stream);
}  // namespace sm80

}  // namespace jax_mla::prefill
