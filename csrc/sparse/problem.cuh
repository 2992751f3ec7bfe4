// What the two kernels share.
#pragma once

#include "common/copy.cuh"
#include "common/fragment.cuh"
#include "common/registers.cuh"
#include "common/tensor_map.h"
#include "sparse/params.h"

namespace jax_mla::sparse {

constexpr int kMathWarps = 8;
constexpr int kThreads = 4 * kWarpgroupThreads;
constexpr int kSliceSlabs = 3, kSliceColumns = kSliceSlabs * kSlabColumns;
// 64 keys or heads, by one slab or by 64 heads.
constexpr int kSquareBytes = 64 * kSlabBytes;

// Weights are stored as wgmma reads them, without a swizzle: in matrices of 8 keys by 8 heads.
constexpr int kMatrixBytes = 128, kMatrixRowBytes = kBlockHeads / 8 * kMatrixBytes;

// Copies one slab of 64 heads of a token. What lies outside the array arrives as zeros.
struct HeadReader {
  CUtensorMap maps[2];
  int first_slabs;

  HeadReader(const Heads& array, const Shape& shape)
      : first_slabs(array.widths[1] > 0 ? array.widths[0] / kSlabColumns : INT32_MAX) {
    for (int part = 0; part < 2 && array.widths[part] > 0; ++part) {
      const int64_t row_bytes = array.widths[part] * 2, token_bytes = shape.heads * row_bytes;
      maps[part] = make_tensor_map(array.parts[part], {{array.widths[part], 2, kSlabColumns},
                                                       {shape.heads, row_bytes, kBlockHeads},
                                                       {shape.tokens, token_bytes, 1},
                                                       {1, token_bytes, 1}});
    }
  }

  __device__ void copy(SharedAddress target, int token, int head_block, int slab, Barrier& landed) const {
    const bool in_second = slab >= first_slabs;
    copy_box(target, maps[in_second],
             {(slab - (in_second ? first_slabs : 0)) * kSlabColumns, head_block * kBlockHeads, token, 0},
             landed, CachePolicy::EVICT_FIRST);
  }
};

struct Problem : Params {
  HeadReader q_reader, second_reader;
  int first_token, span_tokens;  // Those of this launch.
  int cluster_blocks = 1;        // Of the second kernel: a block for each slice, or one.

  explicit Problem(const Params& params)
      : Params(params),
        q_reader(q, params),
        second_reader(second, params),
        first_token(0),
        span_tokens(tokens) {}

  __device__ int length(int token) const {
    return lengths == nullptr ? topk : min(max(__ldg(lengths + token), 0), topk);
  }

  // The entry that names a token's `key`. It counts only if it also `picks_row`.
  __device__ int entry(int token, int key, int length) const {
    return key < length ? __ldg(indices + int64_t{token} * topk + key) : -1;
  }
  __device__ bool picks_row(int entry) const { return static_cast<unsigned>(entry) < row_count; }

  __device__ uint8_t* weights_of(int token, int head_block, int tile) const {
    const int64_t block = int64_t{token - first_token} * head_blocks() + head_block;
    return weights + (block * tiles_for(topk) + tile) * (weight_kinds() * kSquareBytes);
  }
};

// Some warps copy the rows of a tile, with 8 lanes on a slab of a row.
template <int kWarps>
class RowGatherer {
  static constexpr int kPasses = kTileKeys / kWarps / 4;

 public:
  __device__ RowGatherer(const Problem& problem, int warp)
      : problem(problem), first_key(kTileKeys / kWarps * warp) {}

  // Asks for a tile's entries, which `start_tile` then takes.
  __device__ void look_up(int token, int tile, int length) {
    entry = problem.entry(token, tile * kTileKeys + first_key + lane_index() % (4 * kPasses), length);
  }

  __device__ void start_tile(int first_slab) {
    const int column = first_slab * kSlabColumns + 8 * vector();
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const int row = __shfl_sync(kAllLanes, entry, row_in_warp(pass));
      sources[pass] = static_cast<const uint16_t*>(problem.rows) + column + int64_t{row} * problem.dim;
      columns[pass] = problem.picks_row(row) ? problem.dim - column : 0;
    }
  }

  // `slab` counts from the tile's first.
  __device__ void copy_slab(SharedAddress target, int slab) const {
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      copy_vector_async(target + first_key * kSlabBytes + swizzled_offset(row_in_warp(pass), vector()),
                        sources[pass] + slab * kSlabColumns, slab * kSlabColumns < columns[pass]);
    }
  }

 private:
  static __device__ int vector() { return lane_index() % kSlabVectors; }
  static __device__ int row_in_warp(int pass) { return 4 * pass + lane_index() / kSlabVectors; }

  const Problem& problem;
  const int first_key;
  int entry, columns[kPasses];
  const uint16_t* sources[kPasses];
};

// Runs the three roles of a block: two warpgroups that multiply, one that gathers rows, and one warp that has
// TMA load all else.
template <class Roles>
__device__ inline void run_roles(const Roles& roles) {
  constexpr int kEven = even_registers(kThreads);
  const int warp = warp_index();
  if (warp < kMathWarps) {
    resize_registers<kEven, 200>();
    roles.multiply(warp);
  } else if (warp < kMathWarps + 4) {
    resize_registers<kEven, 72>();
    roles.load_rows(warp - kMathWarps);
    wait_for_all_copies();
  } else {
    resize_registers<kEven, 40>();
    if (warp == kMathWarps + 4) roles.load_by_tma();
  }
}

void launch_weigh(const Problem& problem, Stream stream);
void launch_scatter(const Problem& problem, Stream stream);

}  // namespace jax_mla::sparse
