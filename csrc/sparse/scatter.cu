// Multiplies the stored weights out into the gradients of the queries and of the rows.
//
// A block takes one token, up to 128 of its heads, and a slice of three slabs. Each warpgroup has one and a
// half of those. It adds a tile's rows to the sums while the tensor cores work on the queries' gradient.
#include "common/launch.cuh"
#include "common/store.cuh"
#include "common/wgmma.cuh"
#include "sparse/problem.cuh"

namespace jax_mla::sparse {
namespace {

constexpr int kOwnColumns = kSliceColumns / 2;

// The kinds of weights are dS, which multiplies the queries, and P, which multiplies the output's gradient.
template <class Element, int kBlocks, int kKinds>
struct Scatterer {
  static constexpr int kStages = kBlocks * kKinds == 4 ? 2 : 4;
  using Sums = float[kOwnColumns / 2];

  struct Stage {
    uint8_t rows[kSliceSlabs][kSquareBytes];
    uint8_t weights[kBlocks][kKinds][kSquareBytes];
  };

  struct Shared {
    alignas(kAtomBytes) uint8_t resident[kBlocks][kKinds][kSliceSlabs][kSquareBytes];
    Stage stages[kStages];
    Barrier resident_full, full[kStages], empty[kStages];
  };

  const Problem& problem;
  Shared& shared;
  const int token, first_block, first_slab;
  const int length = warp_uniform(problem.length(token)), tiles = ceil_div(length, kTileKeys);

  __device__ void load_by_tma() const {
    if (tiles == 0 || !elect_one()) return;
    for (int block = 0; block < kBlocks; ++block) {
      for (int kind = 0; kind < kKinds; ++kind) {
        for (int slab = 0; slab < kSliceSlabs; ++slab) {
          (kind + 1 < kKinds ? problem.q_reader : problem.second_reader)
              .copy(shared_address(shared.resident[block][kind][slab]), token, first_block + block,
                    first_slab + slab, shared.resident_full);
        }
      }
    }
    shared.resident_full.arrive_expecting(sizeof(shared.resident));
    // The blocks of a cluster take turns to copy weights for all.
    const auto is_own = [&](int tile, int block) {
      return (tile * kBlocks + block) % problem.cluster_blocks == blockIdx.x % problem.cluster_blocks;
    };
    RingCursor<kStages> cursor;
    for (int tile = 0; tile < tiles; ++tile, cursor.advance()) {
      // A short ring does not cover a read from memory.
      for (int block = 0; block < kBlocks && tile + 1 < tiles; ++block) {
        if (is_own(tile + 1, block))
          prefetch_bulk(problem.weights_of(token, first_block + block, tile + 1), kKinds * kSquareBytes,
                        CachePolicy::EVICT_FIRST);
      }
      shared.empty[cursor.stage].wait(cursor.previous_phase());
      for (int block = 0; block < kBlocks; ++block) {
        if (!is_own(tile, block)) continue;
        copy_bulk_to_cluster(shared_address(shared.stages[cursor.stage].weights[block]),
                             problem.weights_of(token, first_block + block, tile), kKinds * kSquareBytes,
                             shared.full[cursor.stage], problem.cluster_blocks, CachePolicy::EVICT_FIRST);
      }
      shared.full[cursor.stage].arrive_expecting(sizeof(Stage::weights));
    }
  }

  __device__ void load_rows(int warp) const {
    RowGatherer<4> gatherer(problem, warp);
    RingCursor<kStages> cursor;
    gatherer.look_up(token, 0, length);
    for (int tile = 0; tile < tiles; ++tile, cursor.advance()) {
      gatherer.start_tile(first_slab);
      gatherer.look_up(token, tile + 1, length);
      shared.empty[cursor.stage].wait(cursor.previous_phase());
#pragma unroll
      for (int slab = 0; slab < kSliceSlabs; ++slab)
        gatherer.copy_slab(shared_address(shared.stages[cursor.stage].rows[slab]), slab);
      shared.full[cursor.stage].arrive_after_async_copies();
    }
  }

  __device__ void multiply(int warp) const {
    const int warpgroup = warp / 4, first_row = warp % 4 * 16 + lane_row();
    // A warpgroup's columns are its own slab, then its half of the last.
    const auto own_columns = [&](const uint8_t (&slabs)[kSliceSlabs][kSquareBytes]) {
      return summed_over_rows(shared_address(slabs[warpgroup]),
                              (2 - warpgroup) * kSquareBytes + warpgroup * kSlabBytes / 2);
    };
    Sums dq[kBlocks] = {};
    RingCursor<kStages> cursor;
    if (tiles > 0) shared.resident_full.wait(0);
    for (int tile = 0; tile < tiles; ++tile, cursor.advance()) {
      const int entries[2] = {problem.entry(token, tile * kTileKeys + first_row, length),
                              problem.entry(token, tile * kTileKeys + first_row + 8, length)};
      const Stage& stage = shared.stages[cursor.stage];
      shared.full[cursor.stage].wait(cursor.phase);
      fence_async_proxy();

      Sums rows;
      for (Sums& sums : dq) pin_registers(sums);
      cute::warpgroup_arrive();
#pragma unroll
      for (int square = 0; square < kBlocks * kKinds; ++square) {
        const int block = square / kKinds, kind = square % kKinds;
        const Operand<Major::K> weights(shared_address(stage.weights[block][kind]), kMatrixBytes,
                                        kMatrixRowBytes, false);
        const auto heads = own_columns(shared.resident[block][kind]);
#pragma unroll
        for (int step = 0; step < 4; ++step)
          wgmma<Element>(rows, weights + 2 * step * kMatrixBytes, heads + 16 * step * kSlabBytes,
                         square + step > 0);
      }
      wgmma_commit();
      const auto keys = own_columns(stage.rows);
#pragma unroll
      for (int block = 0; block < kBlocks; ++block) {
        const Operand<Major::MN> weights(shared_address(stage.weights[block][0]), kMatrixRowBytes,
                                         kMatrixBytes, false);
#pragma unroll
        for (int step = 0; step < 4; ++step)
          wgmma<Element>(dq[block], weights + 2 * step * kMatrixRowBytes, keys + 16 * step * kSlabBytes);
      }
      wgmma_commit();

      wgmma_wait<1>(rows);
      add_to_sums(rows, 0, entries[0], warpgroup);
      for (Sums& sums : dq) wgmma_wait(sums);
      shared.empty[cursor.stage].arrive_in_block_if(lane_index(), lane_index() < problem.cluster_blocks);
      add_to_sums(rows, 1, entries[1], warpgroup);
    }

    const float per_gain = __frcp_rn(problem.weight_gain);
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) {
#pragma unroll
      for (int i = 0; i < kOwnColumns / 2; i += 2) {
        store_pair((first_block + block) * kBlockHeads + first_row + 8 * half_of(i),
                   column_in_row(column_of(i), warpgroup) + lane_column(),
                   pack<Element>(dq[block][i] * per_gain, dq[block][i + 1] * per_gain));
      }
    }
  }

 private:
  __device__ int column_in_row(int own, int warpgroup) const {
    return first_slab * kSlabColumns +
           (own < kSlabColumns ? warpgroup * kSlabColumns + own : kSlabColumns + warpgroup * 32 + own);
  }

  // The L2 adds a fifth faster in whole lines, which take 8 lanes. So those of two rows swap half their
  // values.
  __device__ void add_to_sums(const Sums& values, int half, int entry, int warpgroup) const {
    const bool odd = lane_row() % 2;
    const int rows[2] = {__shfl_sync(kAllLanes, entry, lane_index() & ~4),
                         __shfl_sync(kAllLanes, entry, lane_index() | 4)};
    constexpr int kLines = kOwnColumns / kLineColumns;
    float fours[kLines][2][4];
#pragma unroll
    for (int j = 0; j < 4 * kLines; ++j) {
      const int i = j / 4 * 16 + 2 * half + j / 2 % 2 * 4 + j % 2;
      const float low = values[i], high = values[i + 8];
      const float swapped = __shfl_xor_sync(kAllLanes, select(odd, low, high), 4);
      fours[j / 4][0][j % 4] = select(odd, swapped, low);
      fours[j / 4][1][j % 4] = select(odd, high, swapped);
    }
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      if (!problem.picks_row(rows[row])) continue;
      float* const target = problem.sums + int64_t{rows[row]} * problem.dim + lane_index() % 8 * 4;
#pragma unroll
      for (int line = 0; line < kLines; ++line) {
        const auto& [a, b, c, d] = fours[line][row];
        const int column = column_in_row(kLineColumns * line, warpgroup);
        if (column < problem.dim) add_atomically(reinterpret_cast<float4*>(target + column), {a, b, c, d});
      }
    }
  }

  __device__ void store_pair(int head, int column, uint32_t pair) const {
    if (head >= problem.heads || column >= problem.dim) return;
    const Heads& dq = problem.dq;
    const bool in_second = column >= dq.widths[0];
    Element* const row = static_cast<Element*>(in_second ? dq.parts[1] : dq.parts[0]) +
                         int64_t{token * problem.heads + head} * (in_second ? dq.widths[1] : dq.widths[0]);
    *reinterpret_cast<uint32_t*>(row + column - (in_second ? dq.widths[0] : 0)) = pair;
  }
};

template <class Roles, int kBlocks>
__global__ void __launch_bounds__(kThreads, 1) scatter_kernel(const __grid_constant__ Problem problem) {
  auto& shared = pinned_dynamic_shared<typename Roles::Shared>();
  if (threadIdx.x == 0) {
    shared.resident_full.init(1);
    for (Barrier& barrier : shared.full) barrier.init(kWarpgroupThreads + 1);
    for (Barrier& barrier : shared.empty) barrier.init(kMathWarps * problem.cluster_blocks);
    fence_barrier_init();
  }
  __syncwarp();
  cute::cluster_sync();
  const unsigned slices = ceil_div(problem.dim, kSliceColumns), items = gridDim.x / slices;
  const bool together = problem.cluster_blocks > 1;
  const int slice = warp_uniform(together ? blockIdx.x % slices : blockIdx.x / items);
  const int item = together ? blockIdx.x / slices : blockIdx.x % items;
  const Roles roles = {problem, shared, warp_uniform(problem.first_token + item / problem.head_groups()),
                       item % problem.head_groups() * kBlocks, slice * kSliceSlabs};
  run_roles(roles);
  // A block must outlive the others' last arrival at its barriers.
  __syncwarp();
  cute::cluster_arrive_relaxed();
  cute::cluster_wait();
}

template <class Element, int kBlocks, int kKinds>
void launch_for(const Problem& problem, Stream stream) {
  using Roles = Scatterer<Element, kBlocks, kKinds>;
  const int blocks = problem.span_tokens * problem.head_groups() * ceil_div(problem.dim, kSliceColumns);
  launch<typename Roles::Shared>(scatter_kernel<Roles, kBlocks>, {blocks, kThreads, stream},
                                 in_clusters_of(problem.cluster_blocks), problem);
}

template <class Element>
void launch_for(const Problem& problem, Stream stream) {
  constexpr decltype(&launch_scatter) kLaunches[2][2] = {
      {launch_for<Element, 1, 1>, launch_for<Element, 1, 2>},
      {launch_for<Element, 2, 1>, launch_for<Element, 2, 2>}};
  kLaunches[problem.head_blocks() > 1][problem.weight_kinds() - 1](problem, stream);
}

}  // namespace

void launch_scatter(const Problem& problem, Stream stream) {
  problem.element == ElementType::kBf16 ? launch_for<Bf16>(problem, stream)
                                        : launch_for<Fp16>(problem, stream);
}

}  // namespace jax_mla::sparse
