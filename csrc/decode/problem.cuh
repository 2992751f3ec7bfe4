// A decode call as its kernel sees it: the arguments, what the host derived from them, and index arithmetic.
#pragma once

#include <functional>

#include "cache/codec.cuh"
#include "common/copy.cuh"
#include "common/divisor.h"
#include "decode/merge/buffers.cuh"

namespace jax_mla::decode {

// Each kind of call has kernels of its own, because code that a plain call merely jumps over costs it 3% in
// misses of the instruction cache. A plain call is dense, with at most a short causal mask. A general one may
// have any mask and ragged queries, and so may a dense batch-invariant one.
enum class Kind { kPlain, kGeneral, kSparse, kInvariant, kSparseInvariant };

// kSm80 is the narrow core without Hopper's features, for every other GPU. It runs plain calls as general
// ones.
enum class CoreKind { kNarrow, kWide, kSm80 };

struct QueryRow {
  int token, head;
  int index;  // Into out, seen as a matrix.
};

// Where the queries are, and how their rows are numbered.
struct Queries {
  const void* nope;
  const void* rope;
  bool ragged;
  int tokens, batch, q_len, heads, kv_heads, dim;  // As in DecodeShape.
  int nope_dim, nope_slabs;
  Divisor by_group_heads, by_tokens;

  __device__ int rows_of(const RowBlock& block) const { return block.q_len * by_group_heads.value; }
  __device__ bool has_row(const RowBlock& block, int row) const {
    return block.first_row + row < rows_of(block);
  }

  // The token of one of a request's rows. Rows past the end go with the last.
  __device__ int token_of(const RowBlock& block, int request_row) const {
    return min(by_group_heads.divide(request_row).quotient, block.q_len - 1);
  }

  __device__ QueryRow row(const RowBlock& block, int row) const {
    const auto [token, in_group] = by_group_heads.divide(block.first_row + row);
    const int head = block.kv_head * by_group_heads.value + in_group;
    return {token, head, (block.first_token + token) * heads + head};
  }
};

struct Length {
  int value;  // Zero if invalid.
  bool invalid;
};

// A cache, and which of its rows each request attends.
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

  // A length beyond a block table is an error.
  __device__ Length checked_length(int given) const {
    const bool invalid = static_cast<unsigned>(given) > capacity;
    return {invalid ? 0 : given, invalid};
  }

  // One beyond a list of slots takes them all.
  __device__ Length list_length(const Queries& queries, int request) const {
    const int given =
        lengths == nullptr ? capacity : __ldg(lengths + queries.by_tokens.divide(request).quotient);
    return {min(max(given, 0), capacity), given < 0};
  }
};

// How keys get into the ring.
struct Loads {
  int key_bytes;
  bool converts;  // Whether any keys go through a KeyConverter.
  bool has_cache_maps;
  CachePolicy cache_policy;
};

struct TensorMaps {
  CUtensorMap queries[2];  // Boxes of one slab of a block's rows, from the nope and the rope part.
  CUtensorMap cache[2];    // Boxes of 8 consecutive slots, for each part of a stage.
};

// The workers that take part in a launch.
struct WorkerRange {
  int first, size;

  __device__ bool has(int worker) const { return unsigned(worker - first) < unsigned(size); }
};

// The units, and the workers that divide them.
struct Schedule {
  Geometry geometry;
  SegmentRule segment_rule;
  Divisor by_batch, by_row_groups;
  bool trimmed;  // Whether units are other than a plan assumes.
  bool runs_both_cores;
  const Cut* cuts;  // Null without a usable plan.
  const PlanStamp* stamp;
  // Null unless ragged.
  const ListedUnit* listed;
  const int* listed_count;
  const int* narrow_pairs;

  // Clusters have one block or two.
  __device__ int rank() const { return blockIdx.x & (geometry.cluster_blocks - 1); }
  __device__ int worker() const { return blockIdx.x >> (geometry.cluster_blocks - 1); }

  template <class Core>
  __device__ bool is_paired() const {
    return Core::kMaxClusterBlocks == 2 && geometry.cluster_blocks == 2;
  }
};

struct Problem {
  Queries queries;
  Schedule schedule;
  Keys keys[2];
  Loads loads;
  MaskParams mask;
  SoftmaxParams softmax;
  Results results;
  Partials partials;
  TensorMaps maps;

  __device__ int units() const {
    return schedule.listed == nullptr ? queries.batch * schedule.geometry.groups
                                      : __ldg(schedule.listed_count);
  }

  template <class Core>
  __device__ WorkerRange active_workers() const {
    const int all = schedule.geometry.workers;
    if (!Core::kMayBeRagged) return {0, all};
    if (Core::kInvariant || !Core::kHopper || !schedule.runs_both_cores) return {0, units() == 0 ? 0 : all};
    const int pairs = __ldg(schedule.narrow_pairs);
    return Core::kMaxClusterBlocks == 2 ? WorkerRange{pairs, all - pairs} : WorkerRange{0, 2 * pairs};
  }

  template <bool kMayBeRagged>
  __device__ RowBlock row_block(int unit) const {
    const Geometry& geometry = schedule.geometry;
    if (kMayBeRagged && schedule.listed != nullptr) {
      RowBlock block = schedule.listed[unit].block;
      block.first_row += schedule.rank() * geometry.block_rows;
      return block;
    }
    const auto [group, request] = schedule.by_batch.divide(unit);
    const auto [kv_head, row_group] = schedule.by_row_groups.divide(group);
    return {request, kv_head, (row_group * geometry.cluster_blocks + schedule.rank()) * geometry.block_rows,
            request * queries.q_len, queries.q_len};
  }
};

// Launches a core that runs beside another, as its PDL secondary.
using SecondaryLaunch = std::function<void()>;

// CMake generates a file for each instantiation, so that they compile in parallel.
template <CoreKind kCore, Kind kKind>
void launch_cores(const Problem& problem, ElementType element, Stream stream,
                  const SecondaryLaunch& launch_secondary);

}  // namespace jax_mla::decode
