// Multiplies each item's keys by 128 resident vectors, and turns the products into weights.
//
// Keys go down a tile and the vectors across. For the attention's gradients those are one block's queries and
// their outputs' gradients, and otherwise both blocks' queries. Keys stream through a ring a slab at a time.
// Two warpgroups take tiles in turn, so that one multiplies while the other weighs.
#include "common/launch.cuh"
#include "common/wgmma.cuh"
#include "sparse/weights.cuh"

namespace jax_mla::sparse {
namespace {

constexpr int kMaxSlabs = kMaxDim / kSlabColumns;
constexpr int kStages = 10, kGatherWarps = 4, kMathWarps = 8;
// A warpgroup skips the other's tile, and a barrier tells only its last two phases apart.
static_assert(kStages > kMaxSlabs);

struct Shared {
  alignas(kAtomBytes) uint8_t resident[kMaxSlabs][2][kSquareBytes];
  uint8_t stages[kStages][kSquareBytes];
  Barrier resident_full[kMaxSlabs], resident_empty[kMaxSlabs];
  Barrier landed[kStages], full[kStages], empty[kStages];
};

template <int kFirst, int kCount>
struct Blocks {};

template <class Element, Product kProduct>
struct Weigher {
  using Epilogue = Weights<Element, kProduct>;
  using Work = WeighWork;
  static constexpr bool kIsAttention = Epilogue::kIsAttention;

  const Problem& problem;
  Shared& shared;
  const int slabs = ceil_div(problem.dim, kSlabColumns);

  // Calls body(work, phase).
  template <class Body>
  __device__ void for_each_work(Body body) const {
    const unsigned blocks = kIsAttention ? problem.stored_blocks : 1;
    int phase = 0;
    for (unsigned index = blockIdx.x; index < problem.items() * blocks; index += gridDim.x, phase ^= 1) {
      const unsigned item_index = index >> blocks / 2;
      const Item item = problem.item(item_index);
      const KeyList list = problem.list(item);
      // The second half often has a tile more, so a multiprocessor takes the two in turn.
      const int block = index + item_index / ceil_div(gridDim.x, blocks) * (blocks / 2) & blocks - 1;
      const int half = problem.half_of_block(block), begin = list.begin(half);
      body(Work{item, list, block, begin, max(kIsAttention ? list.end(half) : list.tiles(), begin + 2)},
           phase);
    }
  }

  __device__ void load_by_tma() const {
    for_each_work([&](const Work& work, int phase) {
      for (int slab = 0; slab < slabs; ++slab) {
        shared.resident_empty[slab].wait(phase ^ 1);
        if (elect_one()) {
          Barrier& landed = shared.resident_full[slab];
#pragma unroll
          for (int half = 0; half < 2; ++half) {
            (kIsAttention && half ? problem.second_reader : problem.q_reader)
                .copy(shared_address(shared.resident[slab][half]), work.item,
                      kIsAttention ? work.block : half, slab * kSlabColumns, landed);
          }
          landed.arrive_expecting(2 * kSquareBytes);
        }
        __syncwarp();
      }
    });
  }

  // Eight lanes copy a slab of a row.
  __device__ void load_rows(int warp) const {
    constexpr int kWarpKeys = kTileKeys / kGatherWarps, kPasses = kWarpKeys / 4;
    const int first_key = warp * kWarpKeys;
    const int vector = lane_index() % kSlabVectors, first_row = lane_index() / kSlabVectors;
    RingCursor<kStages> cursor;
    for_each_work([&](const Work& work, int) {
      const auto look_up = [&](int tile) {
        return work.list.entry(tile * kTileKeys + first_key + lane_index() % kWarpKeys);
      };
      int entry = look_up(work.begin);
      for (int tile = work.begin; tile < work.end; ++tile) {
        RowSource sources[kPasses];
#pragma unroll
        for (int pass = 0; pass < kPasses; ++pass)
          sources[pass] = {problem, __shfl_sync(kAllLanes, entry, 4 * pass + first_row), 8 * vector};
        entry = look_up(tile + 1);
#pragma unroll
        for (int slab = 0; slab < kMaxSlabs; ++slab, cursor.advance()) {
          if (slab == slabs) break;
          shared.empty[cursor.stage].wait(cursor.previous_phase());
          const SharedAddress target = shared_address(shared.stages[cursor.stage]) + first_key * kSlabBytes;
#pragma unroll
          for (int pass = 0; pass < kPasses; ++pass)
            sources[pass].copy_vector(target + swizzled_offset(4 * pass + first_row, vector),
                                      slab * kSlabColumns);
          shared.landed[cursor.stage].arrive_after_async_copies();
        }
      }
    });
    wait_for_all_copies();
  }

  // The fence waits for all of a thread's loads and stores, so the warps that multiply must not run it.
  __device__ void publish_rows() const {
    RingCursor<kStages> cursor;
    for_each_work([&](const Work& work, int) {
      for (int left = (work.end - work.begin) * slabs; left > 0; --left, cursor.advance()) {
        shared.landed[cursor.stage].wait(cursor.phase);
        fence_async_proxy();
        shared.full[cursor.stage].arrive_as_warp();
      }
    });
  }

  // Each of the first blocks adds an item from the middle of the span.
  __device__ void measure_working_set() const {
    const int sampled = min(problem.items(), 2 * gridDim.x / (problem.slices() * problem.item_blocks));
    if (blockIdx.x >= sampled) return;
    const KeyList list = problem.list(problem.item((problem.items() - sampled) / 2 + blockIdx.x));
    WorkingSet& set = *problem.working_set;
    int added = 0;
    constexpr int kBatch = 8;
    for (int first = lane_index(); first < list.count; first += kBatch * kWarpThreads) {
      unsigned rows[kBatch], seen[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) rows[i] = list.entry(first + i * kWarpThreads);
#pragma unroll
      for (int i = 0; i < kBatch; ++i)
        seen[i] = problem.picks_row(rows[i])
                      ? atomicOr(set.seen + rows[i] / 32 % WorkingSet::kWords, 1 << rows[i] % 32)
                      : ~0u;
#pragma unroll
      for (int i = 0; i < kBatch; ++i) added += ~seen[i] >> rows[i] % 32 & 1;
    }
    added = __reduce_add_sync(kAllLanes, added);
    if (lane_index() == 0) atomicAdd(&set.rows, added);
  }

  __device__ void multiply(int warp) const {
    const Epilogue epilogue{problem};
    const int own_key = warp % 4 * 16 + lane_row();
    int turn = warp / 4;
    RingCursor<kStages> cursor = {turn * slabs};
    for_each_work([&](const Work& work, int phase) {
      auto next = epilogue.look_up(work, (work.begin + turn) * kTileKeys + own_key);
      typename Epilogue::PerHead per_head;
      epilogue.load_per_head(per_head, work);
      for (int tile = work.begin + turn; tile < work.end; tile += 2) {
        const int first_key = tile * kTileKeys + own_key;
        const auto picks = next;
        next = epilogue.look_up(work, first_key + 2 * kTileKeys);
        const bool first = tile < work.begin + 2, last = tile + 2 >= work.end;
        const auto multiply_halves = [&](auto& products, int first_half) {
          first || last ? multiply_tile<true>(products, first_half, cursor, phase, last)
                        : multiply_tile<false>(products, first_half, cursor, phase, false);
        };
        const auto weigh_blocks = [&]<int kFirst, int kCount>(Blocks<kFirst, kCount>) {
          float products[32 * kCount];
          multiply_halves(products, kFirst);
          if constexpr (kIsAttention) {
            if (problem.is_tainted != nullptr) epilogue.note_taint(products, work, first);
            if (tile < work.list.end(problem.half_of_block(work.block)))
              epilogue.store_attention_weights(products, per_head, picks, work, tile, own_key);
          } else if constexpr (kProduct == Product::kIndexGradients) {
            if (tile < work.list.tiles())
              epilogue.template store_index_weights<kFirst>(products, picks, work, tile, own_key);
          } else {
            epilogue.template store_sums<kFirst>(products, per_head, picks, work);
          }
        };
        if constexpr (kIsAttention) {
          weigh_blocks(Blocks<0, 2>{});
        } else if (work.list.takes(0, tile) && work.list.takes(1, tile)) {
          weigh_blocks(Blocks<0, 2>{});
        } else if (work.list.takes(0, tile)) {
          weigh_blocks(Blocks<0, 1>{});
        } else {
          weigh_blocks(Blocks<1, 1>{});
        }
      }
      turn ^= (work.end - work.begin) & 1;
    });
  }

 private:
  // The first tile of an item waits for the resident vectors, and the last frees them.
  template <bool kFirstOrLast, int kFloats>
  __device__ void multiply_tile(float (&products)[kFloats], int first_half, RingCursor<kStages>& cursor,
                                int phase, bool last) const {
    const bool leads = lane_index() == 0;
    int previous_stage = 0;
    const auto release = [&](int slab) {
      shared.empty[previous_stage].arrive_if(leads & (slab >= 0));
      if (kFirstOrLast) shared.resident_empty[slab].arrive_if(leads & last & (slab >= 0));
    };
    int slab = 0;
    const auto multiply_until = [&](int end, auto& sums) {
#pragma unroll 1
      for (; slab < end; ++slab, cursor.advance()) {
        if (kFirstOrLast) shared.resident_full[slab].wait(phase);
        shared.full[cursor.stage].wait(cursor.phase);
        const auto keys = summed_over_columns(shared_address(shared.stages[cursor.stage]));
        const auto vectors = summed_over_columns(shared_address(shared.resident[slab][first_half]));
        cute::warpgroup_arrive();
#pragma unroll
        for (int step = 0; step < 4; ++step)
          wgmma<Element>(sums, keys + 32 * step, vectors + 32 * step, slab + step > 0);
        wgmma_commit();
        cute::warpgroup_wait<1>();
        release(slab - 1);
        previous_stage = cursor.stage;
      }
    };
    if constexpr (kIsAttention) {
      // The output's gradient may be narrower than the queries.
      multiply_until(ceil_div(problem.second.widths[0], kSlabColumns), products);
      wgmma_wait(products);
      multiply_until(slabs, columns<kBlockRows>(products, 0));
    } else {
      multiply_until(slabs, products);
    }
    wgmma_wait(products);
    release(slabs - 1);
    cursor.stage += slabs;
    if (cursor.stage >= kStages) cursor = {cursor.stage - kStages, cursor.phase ^ 1};
  }
};

template <class Element, Product kProduct>
__global__ void __launch_bounds__(kThreads, 1) weigh_kernel(const __grid_constant__ Problem problem) {
  Shared& shared = dynamic_shared<Shared>();
  if (threadIdx.x < kStages) {
    shared.landed[threadIdx.x].init(kGatherWarps * kWarpThreads);
    shared.full[threadIdx.x].init(1);
    shared.empty[threadIdx.x].init(kMathWarps / 2);
    if (threadIdx.x < kMaxSlabs) {
      shared.resident_full[threadIdx.x].init(1);
      shared.resident_empty[threadIdx.x].init(kMathWarps);
    }
    fence_barrier_init();
  }
  __syncthreads();
  const Weigher<Element, kProduct> roles{problem, shared};
  constexpr int kEven = even_registers(kThreads);
  const int warp = warp_index();
  if (warp < kMathWarps) {
    resize_registers<kEven, 208>();
    roles.multiply(warp);
  } else if (warp < kMathWarps + 4) {
    resize_registers<kEven, 56>();
    roles.load_rows(warp - kMathWarps);
  } else {
    resize_registers<kEven, 40>();
    if (warp == kMathWarps + 4) {
      roles.load_by_tma();
    } else if (warp == kMathWarps + 5) {
      roles.publish_rows();
    } else if (warp == kMathWarps + 6) {
      is_backward(kProduct) ? roles.measure_working_set()
                            : Weights<Element, kProduct>{problem}.fill_skipped();
    }
  }
}

template <Product kProduct>
void launch_for(const Problem& problem, Stream stream) {
  launch<Shared>(
      problem.element == ElementType::kBf16 ? weigh_kernel<Bf16, kProduct> : weigh_kernel<Fp16, kProduct>,
      {multiprocessor_count(), kThreads, stream}, ordinary(), problem);
}

}  // namespace

void launch_weigh(const Problem& problem, Stream stream) {
  using enum Product;
  constexpr decltype(&launch_weigh) kLaunches[] = {launch_for<kAttentionGradients>,
                                                   launch_for<kProbabilities>, launch_for<kIndexGradients>,
                                                   launch_for<kIndexScores>};
  kLaunches[static_cast<int>(problem.product)](problem, stream);
}

}  // namespace jax_mla::sparse
