// Multiplies each token's picked rows by 128 resident vectors, and turns the products into weights.
//
// Keys go down a tile and the vectors across. For the attention's gradients those are 64 queries and their
// outputs' gradients, and otherwise 128 queries. The two warpgroups take tiles in
// turn. Each has a ring of its own, through which keys stream a slab at a time.
#include "common/launch.cuh"
#include "common/softmax.cuh"
#include "common/wgmma.cuh"
#include "sparse/problem.cuh"

namespace jax_mla::sparse {
namespace {

constexpr int kMaxSlabs = kMaxDim / kSlabColumns;
constexpr int kStages = 5, kRingWarps = 2;

struct Shared {
  alignas(kAtomBytes) uint8_t resident[kMaxSlabs][2][kSquareBytes];
  uint8_t stages[2][kStages][kSquareBytes];
  Barrier resident_full[kMaxSlabs], resident_empty[kMaxSlabs];
  Barrier full[2][kStages], empty[2][kStages];
};

template <class Element, Product kProduct>
struct Weigher {
  static constexpr bool kIsAttention = kProduct == Product::kAttentionGradients;
  using Products = float[64];
  // Indexed like the products of one row. The attention's second half holds delta.
  using PerHead = float[32];

  struct Item {
    int token, group, length, tiles;
  };

  const Problem& problem;
  Shared& shared;
  const int slabs = ceil_div(problem.dim, kSlabColumns);

  static constexpr int groups(const Shape& shape) {
    return kIsAttention ? shape.head_blocks() : shape.head_groups();
  }

  // Calls body(item, phase).
  template <class Body>
  __device__ void for_each_item(Body body) const {
    int phase = 0;
    for (unsigned index = blockIdx.x; index < problem.span_tokens * groups(problem);
         index += gridDim.x, phase ^= 1) {
      const int token = problem.first_token + index / groups(problem),
                length = warp_uniform(problem.length(token));
      const int tiles = problem.tiles_for(is_backward(kProduct) ? length : problem.topk);
      body(Item{token, int(index % groups(problem)), length, tiles}, phase);
    }
  }

  __device__ void load_by_tma() const {
    for_each_item([&](const Item& item, int phase) {
      for (int slab = 0; slab < slabs; ++slab) {
        shared.resident_empty[slab].wait(phase ^ 1);
        if (elect_one()) {
          Barrier& landed = shared.resident_full[slab];
#pragma unroll
          for (int half = 0; half < 2; ++half) {
            (kIsAttention && half ? problem.second_reader : problem.q_reader)
                .copy(shared_address(shared.resident[slab][half]), item.token,
                      kIsAttention ? item.group : 2 * item.group + half, slab, landed);
          }
          landed.arrive_expecting(2 * kSquareBytes);
        }
        __syncwarp();
      }
    });
  }

  __device__ void load_rows(int warp) const {
    const int ring = warp / kRingWarps;
    RowGatherer<kRingWarps> gatherer(problem, warp % kRingWarps);
    RingCursor<kStages> cursor;
    for_each_item([&](const Item& item, int) {
      gatherer.look_up(item.token, ring, item.length);
      for (int tile = ring; tile < item.tiles; tile += 2) {
        gatherer.start_tile(0);
        gatherer.look_up(item.token, tile + 2, item.length);
#pragma unroll
        for (int slab = 0; slab < kMaxSlabs; ++slab, cursor.advance()) {
          if (slab == slabs) break;
          shared.empty[ring][cursor.stage].wait(cursor.previous_phase());
          gatherer.copy_slab(shared_address(shared.stages[ring][cursor.stage]), slab);
          shared.full[ring][cursor.stage].arrive_after_async_copies();
        }
      }
    });
  }

  __device__ void multiply(int warp) const {
    const int ring = warp / 4;
    RingCursor<kStages> cursor;
    for_each_item([&](const Item& item, int phase) {
      PerHead per_head;
      load_per_head(per_head, item);
      for (int tile = ring; tile < item.tiles; tile += 2) {
        const int first_key = tile * kTileKeys + warp % 4 * 16 + lane_row();
        const int entries[2] = {problem.entry(item.token, first_key, item.length),
                                problem.entry(item.token, first_key + 8, item.length)};
        Products products;
        if (tile < 2 || tile + 2 >= item.tiles) {
          multiply_tile<true>(products, ring, cursor, phase, tile + 2 >= item.tiles);
        } else {
          multiply_tile<false>(products, ring, cursor, phase, false);
        }
        const bool counts[2] = {problem.picks_row(entries[0]), problem.picks_row(entries[1])};
        if constexpr (is_backward(kProduct)) {
          store_weights(products, per_head, counts, item, tile, first_key);
        } else {
          store_sums(products, per_head, counts, item, first_key);
        }
      }
    });
  }

 private:
  __device__ void load_per_head(PerHead& values, const Item& item) const {
    if constexpr (kProduct == Product::kIndexGradients) return;
    constexpr int kHeads = kIsAttention ? kBlockHeads : 2 * kBlockHeads;
#pragma unroll
    for (int i = 0; i < 32; ++i) {
      const int column = i / 2 * 8 + i % 2, head = item.group * kHeads + column % kHeads + lane_column();
      // Heads that do not exist get no weight.
      values[i] = column >= kHeads || kProduct == Product::kIndexScores ? 0.f : INFINITY;
      if (head < problem.heads)
        values[i] =
            __ldg((column < kHeads ? problem.per_head : problem.delta) + item.token * problem.heads + head);
    }
  }

  // The first tile of an item waits for the resident vectors, and the last frees them.
  template <bool kFirstOrLast>
  __device__ void multiply_tile(Products& products, int ring, RingCursor<kStages>& cursor, int phase,
                                bool last) const {
    const bool leads = lane_index() == 0;
    int previous_stage = 0;
    const auto release = [&](int slab) {
      shared.empty[ring][previous_stage].arrive_if(leads & (slab >= 0));
      if (kFirstOrLast) shared.resident_empty[slab].arrive_if(leads & last & (slab >= 0));
    };
#pragma unroll 1
    for (int slab = 0; slab < slabs; ++slab, cursor.advance()) {
      if (kFirstOrLast) shared.resident_full[slab].wait(phase);
      shared.full[ring][cursor.stage].wait(cursor.phase);
      fence_async_proxy();
      const auto keys = summed_over_columns(shared_address(shared.stages[ring][cursor.stage]));
      const auto vectors = summed_over_columns(shared_address(shared.resident[slab]));
      cute::warpgroup_arrive();
#pragma unroll
      for (int step = 0; step < 4; ++step)
        wgmma<Element>(products, keys + 32 * step, vectors + 32 * step, slab + step > 0);
      wgmma_commit();
      cute::warpgroup_wait<1>();
      release(slab - 1);
      previous_stage = cursor.stage;
    }
    wgmma_wait(products);
    release(slabs - 1);
  }

  static __device__ constexpr int head_of(int element) { return element / 4 * 2 + element % 2; }

  __device__ float probability(const Products& products, const PerHead& per_head, int i) const {
    // The forward pass summed in another order, and with logits of 1e8 that difference alone can overflow.
    return fast_exp2(min_keeping_nan(fmaf(products[i], problem.scale * kLog2E, -per_head[head_of(i)]), 0.f));
  }

  __device__ void store_weights(const Products& products, const PerHead& per_head, const bool (&counts)[2],
                                const Item& item, int tile, int first_key) const {
    // A warp's register is one 8 x 8 matrix.
    const auto store = [&](uint8_t* square, int i, float low, float high) {
      const int offset =
          (first_key % kTileKeys / 8 + half_of(i)) * kMatrixRowBytes + i % 32 / 4 * kMatrixBytes;
      __stcs(reinterpret_cast<uint32_t*>(square + offset) + lane_index(),
             counts[half_of(i)] ? pack<Element>(low, high) : 0);
    };
    if constexpr (kIsAttention) {
      uint8_t* const squares = problem.weights_of(item.token, item.group, tile);
#pragma unroll
      for (int i = 0; i < 32; i += 2) {
        float weights[2], gradients[2];
#pragma unroll
        for (int j = 0; j < 2; ++j) {
          weights[j] = problem.weight_gain * probability(products, per_head, i + j);
          gradients[j] = weights[j] * problem.scale * (products[32 + i + j] - per_head[16 + head_of(i + j)]);
        }
        store(squares, i, gradients[0], gradients[1]);
        store(squares + kSquareBytes, i, weights[0], weights[1]);
      }
    } else {
      const float* per_key = problem.per_key + int64_t{item.token} * problem.topk + first_key;
      const float gradients[2] = {counts[0] ? problem.weight_gain * per_key[0] : 0.f,
                                  counts[1] ? problem.weight_gain * per_key[8] : 0.f};
#pragma unroll
      for (int i = 0; i < 64; i += 2) {
        if (i >= 32 && problem.head_blocks() == 1) break;
        const auto through_relu = [&](int j) { return products[j] > 0.f ? gradients[half_of(j)] : 0.f; };
        store(problem.weights_of(item.token, 2 * item.group + i / 32, tile), i, through_relu(i),
              through_relu(i + 1));
      }
    }
  }

  __device__ void store_sums(const Products& products, const PerHead& per_head, const bool (&counts)[2],
                             const Item& item, int first_key) const {
    constexpr bool kIsIndex = kProduct == Product::kIndexScores;
    float sums[2] = {};
#pragma unroll
    for (int i = 0; i < 64; ++i)
      sums[half_of(i)] +=
          kIsIndex ? per_head[head_of(i)] * relu(products[i]) : probability(products, per_head, i);
    float* const target =
        problem.sums + (int64_t{item.token} * problem.head_groups() + item.group) * problem.topk;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float sum = row_sum(sums[half]);
      const int key = first_key + 8 * half;
      if (lane_column() == 0 && key < problem.topk)
        target[key] = counts[half] ? sum : kIsIndex ? -INFINITY : 0.f;
    }
  }
};

template <class Element, Product kProduct>
__global__ void __launch_bounds__(kThreads, 1) weigh_kernel(const __grid_constant__ Problem problem) {
  Shared& shared = dynamic_shared<Shared>();
  if (threadIdx.x < 2 * kStages) {
    shared.full[threadIdx.x % 2][threadIdx.x / 2].init(kRingWarps * kWarpThreads);
    shared.empty[threadIdx.x % 2][threadIdx.x / 2].init(kMathWarps / 2);
    if (threadIdx.x < kMaxSlabs) {
      shared.resident_full[threadIdx.x].init(1);
      shared.resident_empty[threadIdx.x].init(kMathWarps);
    }
    fence_barrier_init();
  }
  __syncthreads();
  run_roles(Weigher<Element, kProduct>{problem, shared});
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
