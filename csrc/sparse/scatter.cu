// Multiplies the stored weights out into the gradients of the queries and of the rows.
//
// A block takes one item and a slice of three slabs at a time. One warpgroup sums the queries' gradient. Two
// take tiles in turn for the rows' gradient, so that one adds to the sums while the other multiplies.
#include "common/launch.cuh"
#include "common/wgmma.cuh"
#include "sparse/sums.cuh"

namespace jax_mla::sparse {
namespace {

// The kinds of weights are dS, which multiplies the queries, and P, which multiplies the output's gradient.
template <class Element, int kKinds, bool kFixedPoint>
struct Scatterer {
  static constexpr int kStages = kKinds == 2 ? 2 : 4;
  using Sums = float[kSliceColumns / 2];

  struct Stage {
    uint8_t rows[kSliceSlabs][kSquareBytes];
    uint8_t weights[2][kKinds][kSquareBytes];
  };

  struct Shared {
    alignas(kAtomBytes) uint8_t resident[2][kKinds][kSliceSlabs][kSquareBytes];
    Stage stages[kStages];
    StagingAtom staging[4];
    Barrier resident_full, resident_empty, full[kStages], empty[kStages];
  };

  struct Work {
    Item item;
    KeyList list;
    int first_slab;
    uint32_t among;  // The members that take part.
  };

  const Problem& problem;
  Shared& shared;

  // A tainted group is taken one token at a time, with zeros for the others' queries and keys.
  template <class Body>
  __device__ void for_each_work(Body body) const {
    const unsigned slices = ceil_div(problem.dim, kSliceColumns), items = problem.items();
    for (unsigned index = blockIdx.x; index < items * slices; index += gridDim.x) {
      const Item item = problem.item(problem.by_slice ? index % items : index / slices);
      const int slice = problem.by_slice ? index / items : index % slices;
      const bool is_tainted = problem.is_tainted != nullptr && warp_uniform(problem.is_tainted[item.group]);
      Work work = {item, problem.list(item), slice * kSliceSlabs, is_tainted ? 1 : kAllMembers};
      do body(work);
      while ((work.among *= 2) < 1 << problem.group_tokens);
    }
  }

  __device__ void load(int warp) const {
    RowGatherer<4> gatherer(problem, warp);
    RingCursor<kStages> cursor;
    int resident_phase = 1;
    for_each_work([&](const Work& work) {
      gatherer.look_up(work.list, 0, work.among);
      for (int tile = 0; tile < work.list.tiles(); ++tile, cursor.advance()) {
        gatherer.start_tile(work.first_slab);
        gatherer.look_up(work.list, tile + 1, work.among);
        shared.empty[cursor.stage].wait(cursor.previous_phase());
        if (warp < 2 && elect_one()) load_weights(work, warp, tile, cursor.stage);
        __syncwarp();
#pragma unroll
        for (int slab = 0; slab < kSliceSlabs; ++slab)
          gatherer.copy_slab(shared_address(shared.stages[cursor.stage].rows[slab]), slab);
        shared.full[cursor.stage].arrive_after_async_copies();
        if (warp >= 2 && tile == 0) {
          shared.resident_empty.wait(resident_phase);
          resident_phase ^= 1;
          if (elect_one()) load_resident(work, warp - 2);
          __syncwarp();
        }
      }
    });
    wait_for_all_copies();
  }

  __device__ void sum_rows(int warp) const {
    const int own_key = warp % 4 * 16 + lane_row();
    const bool leads = lane_index() == 0;
    RingCursor<kStages> cursor;
    int resident_phase = 0;
    for_each_work([&](const Work& work) {
      const KeyList& list = work.list;
      for (int tile = 0; tile < list.tiles(); ++tile, cursor.advance()) {
        if (tile == 0) {
          shared.resident_full.wait(resident_phase);
          resident_phase ^= 1;
        }
        if (cursor.stage % 2 != warp / 4) {
          shared.resident_empty.arrive_if(leads & (list.tiles() == 1));
          continue;
        }
        const int entries[2] = {list.entry(tile * kTileKeys + own_key, work.among),
                                list.entry(tile * kTileKeys + own_key + 8, work.among)};
        shared.full[cursor.stage].wait(cursor.phase);
        Sums rows;
        const int first_block = !list.takes(0, tile), last_block = list.takes(1, tile);
#pragma unroll 1
        for (int block = first_block; block <= last_block; ++block) {
          cute::warpgroup_arrive();
#pragma unroll
          for (int kind = 0; kind < kKinds; ++kind) {
            const Operand<Major::K> weights(shared_address(shared.stages[cursor.stage].weights[block][kind]),
                                            kMatrixBytes, kMatrixRowBytes, false);
            const auto heads = summed_over_rows(shared_address(shared.resident[block][kind]), kSquareBytes);
#pragma unroll
            for (int step = 0; step < 4; ++step) {
              wgmma<Element>(rows, weights + 2 * step * kMatrixBytes, heads + 16 * step * kSlabBytes,
                             block + kind + step > first_block);
            }
          }
          wgmma_commit();
        }
        float scales[2] = {};
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          if (kFixedPoint && problem.picks_row(entries[half]))
            scales[half] = __ldg(problem.fixed.scales + entries[half]);
        }
        wgmma_wait(rows);
        shared.empty[cursor.stage].arrive_if(leads);
        shared.resident_empty.arrive_if(leads & (tile + 2 >= list.tiles()));
        add_to_sums<kFixedPoint>(problem, rows, entries, scales, work.first_slab * kSlabColumns);
      }
    });
  }

  __device__ void sum_queries(int warp) const {
    RingCursor<kStages> cursor;
    for_each_work([&](const Work& work) {
      Sums dq[2] = {};
      for (int tile = 0; tile < work.list.tiles(); ++tile, cursor.advance()) {
        const Stage& stage = shared.stages[cursor.stage];
        shared.full[cursor.stage].wait(cursor.phase);
        fence_async_proxy();
#pragma unroll
        for (int block = 0; block < 2; ++block) {
          if (!work.list.takes(block, tile)) continue;
          const Operand<Major::MN> weights(shared_address(stage.weights[block][0]), kMatrixRowBytes,
                                           kMatrixBytes, false);
          const auto keys = summed_over_rows(shared_address(stage.rows), kSquareBytes);
          wgmma_begin(dq[block]);
#pragma unroll
          for (int step = 0; step < 4; ++step)
            wgmma<Element>(dq[block], weights + 2 * step * kMatrixRowBytes, keys + 16 * step * kSlabBytes);
          wgmma_commit();
          wgmma_wait(dq[block]);
        }
        shared.empty[cursor.stage].arrive_if(lane_index() == 0);
      }
#pragma unroll
      for (int block = 0; block < 2; ++block)
        store_queries(dq[block], work, block * kBlockRows + 16 * warp, shared.staging[warp]);
    });
  }

 private:
  __device__ void load_weights(const Work& work, int block, int tile, int stage) const {
    constexpr int kBytes = kKinds * kSquareBytes;
    const bool takes = work.list.takes(block, tile);
    if (takes) {
      copy_bulk_to_cluster(shared_address(shared.stages[stage].weights[block]),
                           problem.weights_of(work.item, work.list, block, tile), kBytes, shared.full[stage],
                           1, CachePolicy::EVICT_FIRST);
    }
    shared.full[stage].arrive_expecting(takes ? kBytes : 0);
  }

  __device__ void load_resident(const Work& work, int block) const {
#pragma unroll
    for (int kind = 0; kind < kKinds; ++kind) {
#pragma unroll 1
      for (int slab = 0; slab < kSliceSlabs; ++slab) {
        (kind + 1 < kKinds ? problem.q_reader : problem.second_reader)
            .copy(shared_address(shared.resident[block][kind][slab]), work.item, block,
                  work.first_slab + slab, shared.resident_full, work.among);
      }
    }
    shared.resident_full.arrive_expecting(sizeof(shared.resident[block]));
  }

  __device__ void store_queries(const Sums& sums, const Work& work, int first_row,
                                StagingAtom& staging) const {
    if (!(work.among >> problem.member_of(first_row) & 1)) return;
    const float per_gain = __frcp_rn(problem.weight_gain);
    const int heads[2] = {problem.head_of(work.item, first_row + lane_row()),
                          problem.head_of(work.item, first_row + lane_row() + 8)};
    store_rows<Element>(
        sums, {per_gain, per_gain}, heads, staging, [&](int head, int slab, int vector, uint4 bytes) {
          const Heads& dq = problem.dq;
          const int column = (work.first_slab + slab) * kSlabColumns;
          const bool in_second = column >= dq.widths[0];
          const int width = in_second ? dq.widths[1] : dq.widths[0],
                    place = column - (in_second ? dq.widths[0] : 0) + 8 * vector;
          store_if(
              head >= 0 && place < width,
              static_cast<Element*>(in_second ? dq.parts[1] : dq.parts[0]) + (int64_t{head} * width + place),
              bytes);
        });
  }
};

template <class Roles>
__global__ void __launch_bounds__(kThreads, 1) scatter_kernel(const __grid_constant__ Problem problem) {
  auto& shared = pinned_dynamic_shared<typename Roles::Shared>();
  if (threadIdx.x == 0) {
    shared.resident_full.init(2);
    shared.resident_empty.init(8);
    for (Barrier& barrier : shared.full) barrier.init(kWarpgroupThreads + 2);
    for (Barrier& barrier : shared.empty) barrier.init(8);
    fence_barrier_init();
  }
  __syncthreads();
  const Roles roles{problem, shared};
  constexpr int kEven = even_registers(kThreads);
  const int warp = warp_index();
  if (warp < 8) {
    roles.sum_rows(warp);
  } else if (warp < 12) {
    resize_registers<kEven, 224>();
    roles.sum_queries(warp - 8);
  } else {
    resize_registers<kEven, 32>();
    roles.load(warp - 12);
  }
}

template <class Element, int kKinds>
void launch_for(const Problem& problem, Stream stream) {
  using Plain = Scatterer<Element, kKinds, false>;
  launch<typename Plain::Shared>(
      problem.is_deterministic ? scatter_kernel<Scatterer<Element, kKinds, true>> : scatter_kernel<Plain>,
      {multiprocessor_count(), kThreads, stream}, ordinary(), problem);
}

}  // namespace

void launch_scatter(const Problem& problem, Stream stream) {
  constexpr decltype(&launch_scatter) kLaunches[2][2] = {{launch_for<Bf16, 1>, launch_for<Bf16, 2>},
                                                         {launch_for<Fp16, 1>, launch_for<Fp16, 2>}};
  kLaunches[problem.element == ElementType::kFp16][problem.weight_kinds() - 1](problem, stream);
}

}  // namespace jax_mla::sparse
