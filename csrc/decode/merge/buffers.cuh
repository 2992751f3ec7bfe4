// The scratch of split-KV: buffers for partial results, and what each block is to merge of them.
#pragma once

#include "common/fragment.cuh"
#include "decode/heuristics.h"

namespace jax_mla::decode {

// Describes one slab of one row of a partial result. Its values are stored as fp16 fractions of `scale`,
// which has the range of f32 at half the traffic.
struct alignas(8) PartialHeader {
  float log2_sum_exp;
  float scale;
};

// A stored line has its columns in the order in which a warp holds them. This is the pair of columns in one
// word of one of its vectors.
__device__ constexpr int pair_in_line(int vector, int word) { return word * kSlabVectors + vector; }

// Lines are numbered by buffer, row and slab. In a batch-invariant call each two rows swap halves of theirs,
// so that a warp stores whole lines of the L2. That slows a merge, and pays only where most are stored to be
// joined.
template <class Shape>
__device__ constexpr unsigned stored_vector(unsigned line, unsigned vector) {
  if (!Shape::kInvariant) return line * kSlabVectors + vector;
  constexpr unsigned kOddRow = Shape::kValueSlabs;
  return (line & ~kOddRow | vector / 4 * kOddRow) * kSlabVectors + line / kOddRow % 2 * 4 + vector % 4;
}

// A block leaves at most two partial results: for the unit that it joins, and for the unit that it opens.
constexpr int kPartialsPerBlock = 2;
__device__ inline int partial_buffer(int block, bool opens_unit) {
  return block * kPartialsPerBlock + opens_unit;
}

// What one block merges of one unit.
struct alignas(16) MergeTask {
  RowBlock block;
  int pieces;
  int opener_buffer;              // Of the first piece.
  int first_buffer, buffer_step;  // Any other piece i has first_buffer + i * buffer_step.
  int first_line, lines;
};

// What the workers leave of a unit in a batch-invariant call, in the order of the keys.
struct alignas(8) Subtrees {
  int count, segments;
  int16_t buffers[kMaxSegments];
  int8_t starting_at[kMaxSegments];  // The index of the one that starts with each segment, or -1.
};

// Lives in the block's shared memory while it attends, since there is no register to spare.
struct PendingMerge {
  MergeTask tasks[kPartialsPerBlock];
  Subtrees subtrees[kPartialsPerBlock];
  bool any_split;
};

struct Partials {
  int buffer_rows;
  Fragment* values;        // [buffer, buffer_rows, dim_v / 8]
  PartialHeader* headers;  // [buffer, buffer_rows, dim_v / 64]
  // [block, 2], for a merge in a second kernel.
  MergeTask* tasks;
  Subtrees* subtrees;
};

}  // namespace jax_mla::decode
