// Dense prefill, forward and backward: what the FFI layer calls.
//
// A pass gives each block a tile of *own* rows, and streams tiles of the *other* side past it. The forward
// pass owns queries. The backward pass owns keys, and then queries if their gradient must be repeatable.
#pragma once

#include <cstdint>

#include "common/host.h"
#include "common/mask_rule.h"

namespace jax_mla::prefill {

// `width` columns of each row of an array [tokens, heads, row_width]. `data` points at the first of them.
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

struct Schedule {
  const Sequence* sequences;  // Ends with an empty one, after the last token of either side.
  int sequence_count;         // Not counting that one.
  MaskRule rule;              // As the own side sees the other.

  // All null, or one tag per token and the classes [sequence, own_tiles, other_tiles].
  const Tag* own_tags;
  const Tag* other_tags;
  const TileClass* classes;
  int own_tiles, other_tiles;  // The second is a multiple of 4.

  int* claimed_items;  // Scratch. Null inside a kernel whose blocks have at most one item each.
};

struct Scratch {
  int claimed_items[2];  // One for each launch.
  int saw_non_finite;
};

struct Inputs {
  ElementType element;
  bool has_segments;
  Matrix q, k, v;
  float softmax_scale;
  Schedule schedule;
  Scratch* scratch;
};

struct ForwardParams : Inputs {
  const float* sink;  // [heads], or null
  Matrix out;
  float* lse;         // [tokens, heads]
  float* max_logits;  // Likewise, or null.
};

enum class Pass {
  kAll,      // Owns keys, and adds to the queries' gradient atomically.
  kKeys,     // Owns keys.
  kQueries,  // Owns queries.
};

struct BackwardParams : Inputs {
  Pass pass;
  Matrix d_out;
  const float* log2_sum_exp;  // [tokens, heads]
  const float* delta;         // [tokens, heads]: what the softmax's gradient subtracts in each row
  Matrix dq, dk, dv;          // Those that the pass computes.
  float* dq_sums;             // For kAll: scratch of heads * sum_tiles * kSumRows * Tiling::dim
};

constexpr int kMaxDim = 256;

constexpr int kSumRows = 64;
constexpr int sum_tiles(int tokens, int sequences) { return tokens / kSumRows + sequences + 1; }

// Hopper, with TMA and wgmma.
namespace sm90 {
void launch_forward(const ForwardParams& params, Stream stream);
void launch_backward(const BackwardParams& params, Stream stream);
}  // namespace sm90

// Every GPU from Ampere on, with cp.async and mma.sync.
namespace sm80 {
void launch_forward(const ForwardParams& params, Stream stream);
void launch_backward(const BackwardParams& params, Stream stream);
}  // namespace sm80

}  // namespace jax_mla::prefill
