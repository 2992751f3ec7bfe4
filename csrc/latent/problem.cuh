// A decode call as its kernel sees it: the arguments, what the host derived from them, and index arithmetic.
#pragma once

#include <functional>

#include "common/copy.cuh"
#include "common/divisor.h"
#include "common/fragment.cuh"
#include "latent/codec.cuh"
#include "latent/geometry.h"

namespace jax_mla::latent {

// Describes one slab of one row of a partial result. Its values are stored as fp16 fractions of `scale`,
// which has the range of f32 at half the traffic.
struct alignas(8) PartialHeader {
  float log2_sum_exp;
  float scale;
};

// A stored line has its columns in the order in which a warp holds them. This is the pair of columns in one
// word of one of its chunks.
__device__ constexpr int pair_in_line(int chunk, int word) { return word * kSlabChunks + chunk; }

// Lines are numbered by slot, row and slab. In a batch-invariant call each two rows swap halves of theirs, so
// that a warp stores whole lines of the L2. That slows a merge, and pays only where most are stored to be
// joined.
template <class Shape>
__device__ constexpr unsigned stored_chunk(unsigned line, unsigned chunk) {
  if (!Shape::kInvariant) return line * kSlabChunks + chunk;
  constexpr unsigned kOddRow = Shape::kValueSlabs;
  return (line & ~kOddRow | chunk / 4 * kOddRow) * kSlabChunks + line / kOddRow % 2 * 4 + chunk % 4;
}

// A block leaves at most two partial results: for the unit that it joins, and for the unit that it opens.
constexpr int kPartialsPerBlock = 2;
__device__ inline int partial_slot(int block, bool opens_unit) {
  return block * kPartialsPerBlock + opens_unit;
}

struct QueryRow {
  int token, head;
  int index;  // Into out, seen as a matrix.
};

// What one block merges of one unit.
struct alignas(16) Portion {
  RowBlock block;
  int pieces;
  int opener_slot;            // Of the first piece.
  int first_slot, slot_step;  // Any other piece i has first_slot + i * slot_step.
  int first_line, lines;
};

// What the workers leave of a unit in a batch-invariant call, in the order of the keys.
struct alignas(8) Subtrees {
  int count, segments;
  int16_t slots[kMaxSegments];
  int8_t starting_at[kMaxSegments];  // The index of the one that starts with each segment, or -1.
};

struct Keys {
  PagedCache cache;
  const int* table;
  const int* lengths;
  int table_width;
  int capacity;  // The keys that the table has room for.

  Keys(const KeyParams& params, bool sparse)
      : cache(params.cache),
        table(params.table),
        lengths(params.lengths),
        table_width(params.table_width),
        capacity(sparse ? table_width : table_width * cache.page_size) {}
};

// Masked calls are dense ones whose units leave out the keys that their rows do not see. They have kernels of
// their own, because code that a plain call merely jumps over costs it 3% in misses of the instruction cache.
// So have batch-invariant calls, of which the dense ones count as masked.
enum class Kind { kPlain, kMasked, kSparse, kInvariant, kSparseInvariant };

// kAmpere is the narrow core without Hopper's features, for every other GPU. It runs plain calls as masked.
enum class Cores { kNarrow, kWide, kAmpere };

// The workers that take part in a launch.
struct Crew {
  int first, size;

  __device__ bool has(int worker) const { return unsigned(worker - first) < unsigned(size); }
};

struct Length {
  int value;  // Zero if invalid.
  bool invalid;
};

struct Problem : DecodeParams {
  Geometry geometry;
  SegmentRule segment_rule;
  const ListedUnit* listed;  // Null unless ragged.
  const int* listed_count;
  int slot_rows;  // Of a partial result.
  bool shares;    // shares_device()
  int key_bytes, nope_slabs;
  Divisor by_batch, by_row_groups, by_group_heads, by_tokens;
  Keys keys[2];

  bool trimmed;   // Whether units are other than a plan assumes.
  bool converts;  // Whether any keys go through a KeyConverter.
  bool has_cache_maps;
  CachePolicy cache_policy;

  Fragment* partial_values;        // [slot, slot_rows, dim_v / 8]
  PartialHeader* partial_headers;  // [slot, slot_rows, dim_v / 64]
  Portion* portions;               // [block, 2]
  Subtrees* subtrees;              // [block, 2]

  CUtensorMap query_maps[2];  // Boxes of one slab of a block's rows, from the nope and the rope part.
  CUtensorMap cache_maps[2];  // Boxes of 8 consecutive slots, for each part of a stage.

  Problem(const DecodeParams& params, const RowTiling& tiling);

  // Clusters have one block or two.
  __device__ int rank() const { return blockIdx.x & (geometry.cluster_blocks - 1); }
  __device__ int worker() const { return blockIdx.x >> (geometry.cluster_blocks - 1); }

  __device__ int units() const { return listed == nullptr ? batch * geometry.groups : __ldg(listed_count); }

  template <class Core>
  __device__ Crew crew() const {
    if (!Core::kMasked) return {0, geometry.workers};
    if (Core::kInvariant || !Core::kHopper || !shares) return {0, units() == 0 ? 0 : geometry.workers};
    const int given_up = __ldg(lists.counts + 2);
    return Core::kMayPair ? Crew{given_up, geometry.workers - given_up} : Crew{0, 2 * given_up};
  }

  // A length beyond a block table is an error.
  __device__ Length checked_length(int given) const {
    const bool invalid = static_cast<unsigned>(given) > keys[0].capacity;
    return {invalid ? 0 : given, invalid};
  }

  // One beyond a list of slots takes them all.
  __device__ Length list_length(int cache, int request) const {
    const Keys& own = keys[cache];
    const int given =
        own.lengths == nullptr ? own.capacity : __ldg(own.lengths + by_tokens.divide(request).quotient);
    return {min(max(given, 0), own.capacity), given < 0};
  }

  template <bool kMasked>
  __device__ RowBlock row_block(int unit) const {
    if (kMasked && listed != nullptr) {
      RowBlock block = listed[unit].block;
      block.first_row += rank() * geometry.block_rows;
      return block;
    }
    const auto [group, request] = by_batch.divide(unit);
    const auto [kv_head, row_group] = by_row_groups.divide(group);
    return {request, kv_head, (row_group * geometry.cluster_blocks + rank()) * geometry.block_rows,
            request * q_len, q_len};
  }

  __device__ int rows_of(const RowBlock& block) const { return block.q_len * by_group_heads.value; }
  __device__ bool has_row(const RowBlock& block, int row) const {
    return block.first_row + row < rows_of(block);
  }

  // The token of one of a request's rows. Rows past the end go with the last.
  __device__ int token_of(const RowBlock& block, int request_row) const {
    return min(by_group_heads.divide(request_row).quotient, block.q_len - 1);
  }

  __device__ QueryRow query_row(const RowBlock& block, int row) const {
    const auto [token, in_group] = by_group_heads.divide(block.first_row + row);
    const int head = block.kv_head * by_group_heads.value + in_group;
    return {token, head, (block.first_token + token) * heads + head};
  }
};

// Launches whatever runs beside a core.
using Interlude = std::function<void()>;

// Instantiated in files of their own, which compile in parallel.
template <Cores kCores, Kind kKind>
void launch_cores(const Problem& problem, cudaStream_t stream, const Interlude& before_merge);

}  // namespace jax_mla::latent
