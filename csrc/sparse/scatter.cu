// Multiplies the stored weights out into the gradients of the queries and of the rows.
//
// A thread block takes one item and a slice of 192 columns, or half a slice if the item has four blocks of
// rows. One warpgroup sums the queries' gradient. Two take tiles in turn for the rows' gradient, so that one
// adds to the sums while the other multiplies.
#include "common/launch.cuh"
#include "common/wgmma.cuh"
#include "sparse/heuristics.h"
#include "sparse/sums.cuh"

namespace jax_mla::sparse {
namespace {

constexpr int kGatherWarps = 2;

// The kinds of weights are dS, which multiplies the queries, and P, which multiplies the output's gradient.
template <class Element, int kKinds, int kBlocks, bool kFixedPoint>
struct Scatterer {
  // The own columns are stored in three strips: slabs, or their halves with the 64-byte swizzle.
  static constexpr int kHalfBlocks = kBlocks / 2, kColumns = kSliceColumns / kHalfBlocks, kStrips = 3;
  static constexpr int kStripColumns = kColumns / kStrips, kRowBytes = 2 * kStripColumns;
  static constexpr int kRowStages = kKinds == 2 ? 2 : 4, kWeightStages = kKinds == 1    ? 7
                                                                         : kBlocks == 2 ? 5
                                                                                        : 6;
  // Weights land on barriers of their tile. With an even number of those, each belongs to one warpgroup,
  // which so sees all its phases.
  static constexpr int kTileSlots = 8;
  static_assert(kTileSlots > kWeightStages);
  using Sums = float[kColumns / 2];
  using Strips = uint8_t[kStrips][64 * kRowBytes];

  struct Shared {
    alignas(kAtomBytes) Strips resident[kBlocks][kKinds];
    Strips rows[kRowStages];
    uint8_t weights[kWeightStages][kKinds][kSquareBytes];
    Barrier resident_full, resident_empty, rows_full[kRowStages], rows_empty[kRowStages];
    Barrier weights_full[kTileSlots][kBlocks], weights_empty[kWeightStages];
  };

  const Problem& problem;
  Shared& shared;
  const Item item;
  const int first_column;
  const int sharers;  // The thread blocks that share these weights: the whole cluster, or this one.
  const KeyList list = problem.list(item);

  // Calls body(the members that take part). A tainted group is taken one token at a time, with zeros for the
  // others' queries and keys.
  template <class Body>
  __device__ void for_each_pass(Body body) const {
    const bool is_tainted = problem.is_tainted != nullptr && warp_uniform(problem.is_tainted[item.group]);
    uint32_t among = is_tainted ? 1 : kAllMembers;
    do body(among);
    while ((among *= 2) < 1 << problem.group_tokens);
  }

  __device__ void load_resident() const {
    int phase = 1;
    for_each_pass([&](uint32_t among) {
      if (list.tiles() == 0) return;
      shared.resident_empty.wait(phase);
      phase ^= 1;
      if (elect_one()) {
#pragma unroll 1
        for (int box = 0; box < kBlocks * kKinds * kStrips; ++box) {
          const int strip = box % kStrips, kind = box / kStrips % kKinds, block = box / kStrips / kKinds;
          (kind + 1 < kKinds ? problem.q_reader : problem.second_reader)
              .copy(shared_address(shared.resident[block][kind][strip]), item, block,
                    first_column + strip * kStripColumns, shared.resident_full, among);
        }
        shared.resident_full.arrive_expecting(sizeof(shared.resident));
      }
      __syncwarp();
    });
  }

  // The sharers take turns to copy weights for all.
  __device__ void load_weights() const {
    RingCursor<kWeightStages> cursor;
    RingCursor<kTileSlots> tiles;
    int turn = cute::block_rank_in_cluster() % sharers;
    for_each_pass([&](uint32_t) {
      for (int tile = 0; tile < list.tiles(); ++tile, tiles.advance()) {
#pragma unroll 1
        for (int block = 0; block < kBlocks; ++block) {
          Barrier& landed = shared.weights_full[tiles.stage][block];
          if (takes(block, tile)) {
            shared.weights_empty[cursor.stage].wait(cursor.previous_phase());
            if (turn == 0 && elect_one())
              copy_weights(shared_address(shared.weights[cursor.stage]),
                           problem.weights_of(item, list, block, tile), landed);
            turn = (turn == 0 ? sharers : turn) - 1;
            cursor.advance();
          }
          if (elect_one()) landed.arrive_expecting(takes(block, tile) ? sizeof(shared.weights[0]) : 0);
          __syncwarp();
        }
      }
    });
  }

  __device__ void load_rows(int warp) const {
    constexpr int kVectors = kRowBytes / kVectorBytes, kPassRows = kWarpThreads / kVectors;
    const int first_key = warp * kWarpThreads, vector = lane_index() % kVectors;
    RingCursor<kRowStages> cursor;
    for_each_pass([&](uint32_t among) {
      for (int tile = 0; tile < list.tiles(); ++tile, cursor.advance()) {
        const int entry = list.entry(tile * kTileKeys + first_key + lane_index(), among);
        shared.rows_empty[cursor.stage].wait(cursor.previous_phase());
#pragma unroll 2
        for (int pass = 0; pass < kVectors; ++pass) {
          const int row = pass * kPassRows + lane_index() / kVectors;
          const RowSource source(problem, __shfl_sync(kAllLanes, entry, row), first_column + 8 * vector);
          const int offset = (first_key + row) * kRowBytes +
                             (vector ^ row * kRowBytes / kSlabBytes % kVectors) * kVectorBytes;
#pragma unroll
          for (int strip = 0; strip < kStrips; ++strip)
            source.copy_vector(shared_address(shared.rows[cursor.stage][strip]) + offset,
                               strip * kStripColumns);
        }
        shared.rows_full[cursor.stage].arrive_after_async_copies();
      }
    });
    wait_for_all_copies();
  }

  __device__ void sum_rows(int warp) const {
    const int own_key = warp % 4 * 16 + lane_row();
    const bool leads = lane_index() == 0;
    RingCursor<kWeightStages> cursor;
    RingCursor<kTileSlots> tiles;
    int resident_phase = 0;
    for_each_pass([&](uint32_t among) {
      for (int tile = 0; tile < list.tiles(); ++tile, tiles.advance()) {
        if (tile == 0) {
          shared.resident_full.wait(resident_phase);
          resident_phase ^= 1;
        }
        const int first_block = list.takes(0, tile) ? 0 : kHalfBlocks,
                  end_block = list.takes(1, tile) ? kBlocks : kHalfBlocks;
        if (tiles.stage % 2 != warp / 4) {
          shared.resident_empty.arrive_if(leads & (list.tiles() == 1));
          for (int block = first_block; block < end_block; ++block) cursor.advance();
          continue;
        }
        const int entries[2] = {list.entry(tile * kTileKeys + own_key, among),
                                list.entry(tile * kTileKeys + own_key + 8, among)};
        Sums rows;
        int previous_stage = 0;
#pragma unroll 1
        for (int block = first_block; block < end_block; ++block, cursor.advance()) {
          shared.weights_full[tiles.stage][block].wait(tiles.phase);
          cute::warpgroup_arrive();
#pragma unroll
          for (int kind = 0; kind < kKinds; ++kind) {
            const Operand<Major::K> weights(shared_address(shared.weights[cursor.stage][kind]), kMatrixBytes,
                                            kMatrixRowBytes, false);
            const auto heads = right_operand(shared.resident[block][kind]);
#pragma unroll
            for (int step = 0; step < 4; ++step) {
              wgmma<Element>(rows, weights + 2 * step * kMatrixBytes, heads + 16 * step * kRowBytes,
                             block + kind + step > first_block);
            }
          }
          wgmma_commit();
          cute::warpgroup_wait<1>();
          release_weights(previous_stage, block > first_block);
          previous_stage = cursor.stage;
        }
        float scales[2] = {};
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          if (kFixedPoint && problem.picks_row(entries[half]))
            scales[half] = __ldg(problem.fixed.scales + entries[half]);
        }
        wgmma_wait(rows);
        release_weights(previous_stage);
        shared.resident_empty.arrive_if(leads & (tile + 2 >= list.tiles()));
        add_to_sums<kFixedPoint>(problem, rows, entries, scales, first_column);
      }
    });
  }

  __device__ void sum_queries(int warp) const {
    const bool leads = lane_index() == 0;
    RingCursor<kRowStages> rows;
    RingCursor<kWeightStages> cursor;
    RingCursor<kTileSlots> tiles;
    for_each_pass([&](uint32_t among) {
      Sums dq[kBlocks] = {};
      int last_stage = 0;
      for (int tile = 0; tile < list.tiles(); ++tile, rows.advance(), tiles.advance()) {
        shared.rows_full[rows.stage].wait(rows.phase);
        fence_async_proxy();
#pragma unroll
        for (int block = 0; block < kBlocks; ++block) {
          if (!takes(block, tile)) continue;
          shared.weights_full[tiles.stage][block].wait(tiles.phase);
          const Operand<Major::MN> weights(shared_address(shared.weights[cursor.stage][0]), kMatrixRowBytes,
                                           kMatrixBytes, false);
          const auto keys = right_operand(shared.rows[rows.stage]);
          wgmma_begin(dq[block]);
#pragma unroll
          for (int step = 0; step < 4; ++step)
            wgmma<Element>(dq[block], weights + 2 * step * kMatrixRowBytes, keys + 16 * step * kRowBytes);
          wgmma_commit();
          wgmma_wait(dq[block]);
          release_weights(cursor.stage);
          cursor.advance();
        }
        shared.rows_empty[rows.stage].arrive_if(leads & (tile + 1 < list.tiles()));
        last_stage = rows.stage;
      }
      // The last stage serves as scratch.
      sync_threads(1, kWarpgroupThreads);
      StagingAtom& staging = reinterpret_cast<StagingAtom*>(shared.rows[last_stage])[warp];
#pragma unroll
      for (int block = 0; block < kBlocks; ++block)
        store_queries(dq[block], among, block * kBlockRows + 16 * warp, staging);
      if (list.tiles() > 0) shared.rows_empty[last_stage].arrive_as_warp();
    });
  }

 private:
  __device__ bool takes(int block, int tile) const { return list.takes(block / kHalfBlocks, tile); }

  static __device__ Operand<Major::MN> right_operand(const Strips& strips) {
    constexpr uint32_t kSwizzleMode = kRowBytes == kSlabBytes ? 1 : 2;
    Operand<Major::MN> operand(shared_address(strips), sizeof(strips[0]), kAtomRows * kRowBytes, false);
    operand.high |= kSwizzleMode << 30;
    return operand;
  }

  __device__ void copy_weights(SharedAddress target, const uint8_t* source, Barrier& landed) const {
    constexpr int kBytes = sizeof(shared.weights[0]);
    if (sharers > 1)
      return copy_bulk_to_cluster(target, source, kBytes, landed, sharers, CachePolicy::EVICT_FIRST);
    asm volatile(
        "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, "
        "[%3], %4;" ::"r"(target),
        "l"(source), "n"(kBytes), "r"(landed.address()), "l"(static_cast<uint64_t>(CachePolicy::EVICT_FIRST))
        : "memory");
  }

  __device__ void release_weights(int stage, bool condition = true) const {
    const int rank = sharers > 1 ? lane_index() : cute::block_rank_in_cluster();
    shared.weights_empty[stage].arrive_in_block_if(rank, condition & (lane_index() < sharers));
  }

  __device__ void store_queries(const Sums& sums, uint32_t among, int first_row, StagingAtom& staging) const {
    if (!(among >> problem.member_of(first_row) & 1)) return;
    const float per_gain = __frcp_rn(problem.weight_gain);
    const int heads[2] = {problem.head_of(item, first_row + lane_row()),
                          problem.head_of(item, first_row + lane_row() + 8)};
    float whole_slabs[ceil_div(kColumns, kSlabColumns) * kSlabColumns / 2] = {};
#pragma unroll
    for (int i = 0; i < kColumns / 2; ++i) whole_slabs[i] = sums[i];
    store_rows<Element>(
        whole_slabs, {per_gain, per_gain}, heads, staging, [&](int head, int slab, int vector, uint4 bytes) {
          const Heads& dq = problem.dq;
          const int own = slab * kSlabColumns + 8 * vector, column = first_column + own;
          const bool in_second = column >= dq.widths[0];
          const int width = in_second ? dq.widths[1] : dq.widths[0],
                    place = column - (in_second ? dq.widths[0] : 0);
          store_if(
              head >= 0 && own < kColumns && place < width,
              static_cast<Element*>(in_second ? dq.parts[1] : dq.parts[0]) + (int64_t{head} * width + place),
              bytes);
        });
  }
};

// A cluster takes the two halves of a slice, or whole slices: all of one item's, or one each of several
// items.
template <class Roles>
__global__ void __launch_bounds__(kThreads, 1) scatter_kernel(const __grid_constant__ Problem problem) {
  auto& shared = pinned_dynamic_shared<typename Roles::Shared>();
  const unsigned slices = problem.slices(), items = problem.items(), index = blockIdx.x / Roles::kHalfBlocks;
  const bool together = warp_uniform(slices_run_together(problem.working_set->rows, problem.dim));
  const int sharers = together ? __clusterSizeInBlocks() : Roles::kHalfBlocks;
  if (threadIdx.x == 0) {
    shared.resident_full.init(1);
    shared.resident_empty.init(8);
    for (Barrier& barrier : shared.rows_full) barrier.init(kGatherWarps * kWarpThreads);
    for (Barrier& barrier : shared.rows_empty) barrier.init(4);
    for (auto& of_tile : shared.weights_full) {
      for (Barrier& barrier : of_tile) barrier.init(1);
    }
    for (Barrier& barrier : shared.weights_empty) barrier.init(8 * sharers);
    fence_barrier_init();
  }
  const int slice = together ? index % slices : index / items;
  const Roles roles{problem, shared, problem.item(together ? index / slices : index % items),
                    slice * kSliceColumns + int(blockIdx.x % Roles::kHalfBlocks) * Roles::kColumns, sharers};
  __syncwarp();
  cute::cluster_sync();
  constexpr int kEven = even_registers(kThreads);
  const int warp = warp_index();
  if (warp < 8) {
    roles.sum_rows(warp);
  } else if (warp < 12) {
    resize_registers<kEven, 224>();
    roles.sum_queries(warp - 8);
  } else {
    resize_registers<kEven, 32>();
    if (warp < 12 + kGatherWarps) {
      roles.load_rows(warp - 12);
    } else if (warp == 12 + kGatherWarps) {
      roles.load_weights();
    } else {
      roles.load_resident();
    }
  }
  // A block must outlive the others' last arrival at its barriers.
  __syncwarp();
  cute::cluster_arrive_relaxed();
  cute::cluster_wait();
}

template <class Roles>
void launch_roles(Problem problem, Stream stream) {
  if (Roles::kStripColumns != kSlabColumns) {
    problem.q_reader = {problem.q, problem, problem.token_rows, Roles::kStripColumns};
    problem.second_reader = {problem.second, problem, problem.token_rows, Roles::kStripColumns};
  }
  const int cluster = Roles::kHalfBlocks > 1 ? Roles::kHalfBlocks : problem.slices();
  launch<typename Roles::Shared>(scatter_kernel<Roles>,
                                 {problem.items() * problem.slices() * Roles::kHalfBlocks, kThreads, stream},
                                 in_clusters_of(cluster), problem);
}

template <class Element, bool kFixedPoint>
void launch_for(const Problem& problem, Stream stream) {
  if (problem.weight_kinds() == 1)
    return launch_roles<Scatterer<Element, 1, 2, kFixedPoint>>(problem, stream);
  if (problem.item_blocks == 2) return launch_roles<Scatterer<Element, 2, 2, kFixedPoint>>(problem, stream);
  launch_roles<Scatterer<Element, 2, 4, kFixedPoint>>(problem, stream);
}

}  // namespace

void launch_scatter(const Problem& problem, Stream stream) {
  constexpr decltype(&launch_scatter) kLaunches[2][2] = {{launch_for<Bf16, false>, launch_for<Bf16, true>},
                                                         {launch_for<Fp16, false>, launch_for<Fp16, true>}};
  kLaunches[problem.element == ElementType::kFp16][problem.is_deterministic](problem, stream);
}

}  // namespace jax_mla::sparse
