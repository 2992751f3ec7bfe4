// The indexer's scores: for each token and key, the sum over heads of weight * relu(q . k).
//
// A block is one warpgroup, which takes a few tokens and one split of the keys. Keys go down a tile, and
// tokens' heads across, so that a thread sums over heads in its own registers. The blocks of a multiprocessor
// take turns on the tensor cores by themselves.
#pragma once

#include "cache/codec.cuh"
#include "common/copy.cuh"
#include "common/launch.cuh"
#include "common/wgmma.cuh"
#include "indexer/heuristics.h"

namespace jax_mla::indexer {

struct Problem : ScoreParams {
  PagedCache cache;
  int splits, split_keys;
};

template <bool kHopper, class Query, class Key, int kHeads, int kTokens>
struct Scorer {
  static constexpr int kColumns = kHeads * kTokens;
  static constexpr bool kIsFp8 = std::is_same_v<Key, E4m3>, kWidens = !std::is_same_v<Query, Key>;
  static constexpr int kQuerySlabs = sizeof(Query), kKeySlabs = sizeof(Key);
  static constexpr int kStages = std::is_same_v<Query, E4m3> || kColumns == 64 ? 4 : 3;
  static constexpr int kKeySlabBytes = kTileKeys * kSlabBytes;

  using Products = float[kColumns / 2];

  struct Shared {
    alignas(kAtomBytes) uint8_t queries[kQuerySlabs][kColumns * kSlabBytes];
    // With FP8 keys, the stages are followed by any room to widen a tile, and by the scales.
    uint8_t keys[(kStages * kKeySlabs + 2 * kWidens) * kKeySlabBytes +
                 kIsFp8 * kStages * kTileKeys * sizeof(float)];

    __device__ uint8_t* stage(int index) { return keys + index * kKeySlabs * kKeySlabBytes; }
    __device__ uint8_t* widened() { return stage(kStages); }
    __device__ float* scales(int index) {
      return reinterpret_cast<float*>(stage(kStages + 2 * kWidens)) + index * kTileKeys;
    }
  };

  const Problem& problem;
  Shared& shared;
  const int first_token, first_key;
  const int warp = warp_index(), lane = lane_index();
  float weights[kColumns / 4];

  __device__ void run() {
    // Lane t holds what belongs to token t.
    const bool has_token = lane < kTokens && first_token + lane < problem.tokens;
    const int source = has_token ? __ldg(problem.sources + first_token + lane) : 0;
    const int end =
        has_token ? min(__ldg(problem.ends + first_token + lane), first_key + problem.split_keys) : 0;
    uint32_t left = __ballot_sync(kAllLanes, end > first_key);
    if (left) load_queries();
    while (left) {
      const int own_source = __shfl_sync(kAllLanes, source, __ffs(left) - 1);
      const uint32_t tokens = left & __ballot_sync(kAllLanes, source == own_source);
      score(own_source, __reduce_max_sync(kAllLanes, tokens >> lane & 1 ? end : 0), tokens);
      left &= ~tokens;
    }
  }

 private:
  __device__ void load_queries() {
#pragma unroll 4
    for (int column = threadIdx.x / kSlabVectors; column < kColumns;
         column += kWarpgroupThreads / kSlabVectors) {
      const int token = first_token + column / kHeads, head = column % kHeads, vector = lane % kSlabVectors;
      const uint8_t* source = static_cast<const uint8_t*>(problem.q) +
                              (int64_t{token} * problem.heads + head) * (kQuerySlabs * kSlabBytes);
#pragma unroll
      for (int slab = 0; slab < kQuerySlabs; ++slab) {
        copy_vector_async(shared_address(shared.queries[slab]) + swizzled_offset(column, vector),
                          source + slab * kSlabBytes + vector * kVectorBytes,
                          token < problem.tokens && head < problem.heads);
      }
    }
#pragma unroll
    for (int i = 0; i < kColumns / 4; ++i) {
      const int column = i / 2 * 8 + i % 2, token = first_token + column / kHeads,
                head = column % kHeads + lane_column();
      weights[i] = token < problem.tokens && head < problem.heads
                       ? __ldg(problem.weights + token * problem.heads + head)
                       : 0.f;
    }
  }

  // Scores one source's keys up to `end`, for the `tokens` whose bit is set.
  __device__ void score(int source, int end, uint32_t tokens) {
    const int tiles = ceil_div(end - first_key, kTileKeys);
    // A warp copies 16 keys of each tile, and a lane finds one of them. The next page is always on its way.
    int key = first_key + 16 * warp + lane % 16, page, offset;
    const auto look_up = [&] {
      page = source + key;
      offset = 0;
      if (problem.table != nullptr) {
        const auto [column, remainder] = problem.cache.by_page_size.divide(key);
        offset = remainder;
        if (key < end) page = __ldg(problem.table + int64_t{source} * problem.table_width + column);
      }
    };
    const auto fetch = [&](int stage) {
      copy_keys(stage, page, offset, key < end && static_cast<unsigned>(page) < problem.cache.pages);
      commit_copy_group();
      key += kTileKeys;
      look_up();
    };
    look_up();
#pragma unroll 1
    for (int stage = 0; stage < kStages - 1; ++stage) fetch(stage);

#pragma unroll 1
    for (int tile = 0, stage = 0, spare = kStages - 1; tile < tiles;
         ++tile, spare = stage, stage = (stage + 1) % kStages) {
      wait_for_copy_groups<kStages - 2>();
      if constexpr (kWidens) widen(stage);
      if constexpr (kHopper) fence_async_proxy();
      __syncthreads();
      Products products;
      start_products(products, shared_address(kWidens ? shared.widened() : shared.stage(stage)));
      fetch(spare);
      const int row = 16 * warp + lane % 2 * 8 + lane_row();
      const float scale = kIsFp8 && has_scales() ? shared.scales(stage)[row] : 1.f;
      if constexpr (kHopper) wgmma_wait(products);
      store_scores(products, scale, first_key + tile * kTileKeys + row, tokens);
    }
    wait_for_copy_groups<0>();
    __syncthreads();
  }

  __device__ void start_products(Products& products, SharedAddress keys) const {
    const SharedAddress queries = shared_address(shared.queries);
    if constexpr (kHopper) {
      const auto left = summed_over_columns(keys), right = summed_over_columns(queries);
      cute::warpgroup_arrive();
#pragma unroll
      for (int step = 0; step < 4 * kQuerySlabs; ++step)
        wgmma<Query>(products, left + step_offset(step, kTileKeys), right + step_offset(step, kColumns),
                     step > 0);
      wgmma_commit();
    } else {
#pragma unroll
      for (float& product : products) product = 0.f;
#pragma unroll
      for (int step = 0; step < 4 * kQuerySlabs; ++step) {
        const Fragment left =
            load_matrices(keys + step / 4 * kKeySlabBytes + fragment_offset(16 * warp, step % 4));
#pragma unroll
        for (int column = 0; column < kColumns; column += 16) {
          const Fragment right = load_matrices(queries + (step / 4 * kColumns + column) * kSlabBytes +
                                               right_fragment_offset(step % 4));
          warp_mma<Query>(products + column / 2, left, right.word);
          warp_mma<Query>(products + column / 2 + 4, left, right.word + 2);
        }
      }
    }
  }

  __device__ bool has_scales() const { return problem.table != nullptr || problem.scales != nullptr; }

  __device__ void copy_keys(int stage, int page, int offset, bool valid) const {
    const PagedCache& cache = problem.cache;
    const int slot = valid ? page * cache.page_size + offset : 0;
    const bool has_trailer = kIsFp8 && problem.table != nullptr;
    const uint8_t* own =
        has_trailer ? cache.body<Format::kIndexFp8>(slot, 0) : cache.body<Format::k16Bit>(slot, 0);
    const uint32_t present = __ballot_sync(kAllLanes, valid);
    if (kIsFp8 && has_scales() && lane < 16) {
      copy_value_async(shared.scales(stage)[16 * warp + lane],
                       has_trailer ? reinterpret_cast<const float*>(cache.scales<Format::kIndexFp8>(slot))
                                   : problem.scales + slot,
                       valid);
    }
    const auto for_vectors = [&](auto copy) {
#pragma unroll
      for (int pass = 0; pass < 4; ++pass) {
        const int row = 4 * pass + lane / kSlabVectors, vector = lane % kSlabVectors;
        const auto* source =
            reinterpret_cast<const uint8_t*>(__shfl_sync(kAllLanes, reinterpret_cast<uintptr_t>(own), row));
#pragma unroll
        for (int slab = 0; slab < kKeySlabs; ++slab) {
          copy(shared_address(shared.stage(stage)) + slab * kKeySlabBytes +
                   swizzled_offset(16 * warp + row, vector),
               source + slab * kSlabBytes + vector * kVectorBytes, present >> row & 1);
        }
      }
    };
    if (has_trailer && cache.page_size % 4 != 0) [[unlikely]] {
      // Such pages are only 4-byte aligned.
      for_vectors([](SharedAddress target, const uint8_t* source, bool valid) {
#pragma unroll
        for (int byte = 0; byte < kVectorBytes; byte += 4)
          copy_bytes_async<4>(target + byte, source + byte, valid);
      });
    } else {
      for_vectors([](SharedAddress target, const uint8_t* source, bool valid) {
        copy_vector_async(target, source, valid);
      });
    }
  }

  // Each thread widens the vectors that it copied.
  __device__ void widen(int stage) const {
    __syncthreads();  // The last tile's products are done.
#pragma unroll
    for (int pass = 0; pass < 4; ++pass) {
      const int row = 16 * warp + 4 * pass + lane / kSlabVectors, vector = lane % kSlabVectors;
      const Fragment codes =
          *reinterpret_cast<const Fragment*>(shared.stage(stage) + swizzled_offset(row, vector));
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        Fragment values;
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          values.word[i] = e4m3_to_fp16(codes.word[2 * half + i / 2], i % 2);
          if constexpr (std::is_same_v<Query, Bf16>)
            values.word[i] = pack<Bf16>(unpack<Fp16>(values.word[i]).x, unpack<Fp16>(values.word[i]).y);
        }
        store_shared(shared_address(shared.widened()) + vector / 4 * kKeySlabBytes +
                         swizzled_offset(row, vector % 4 * 2 + half),
                     values.word);
      }
    }
  }

  // The four lanes of a row swap their sums so that each ends with whole ones: of one half, and every other
  // token.
  __device__ void store_scores(const Products& products, float scale, int key, uint32_t tokens) const {
    const auto swap_and_add = [&](float low, float high, int bit) {
      return select(lane & bit, high, low) + __shfl_xor_sync(kAllLanes, select(lane & bit, low, high), bit);
    };
    float of_half[kTokens];
#pragma unroll
    for (int token = 0; token < kTokens; ++token) {
      float sums[2] = {};
#pragma unroll
      for (int i = 0; i < kHeads / 2; ++i)
        sums[half_of(i)] +=
            weights[token * kHeads / 4 + i / 4 * 2 + i % 2] * relu(products[token * kHeads / 2 + i]);
      of_half[token] = swap_and_add(sums[0], sums[1], 1);
    }
#pragma unroll
    for (int pair = 0; pair < kTokens; pair += 2) {
      const float score = scale * swap_and_add(of_half[pair], of_half[(pair + 1) % kTokens], 2);
      const int token = pair + lane / 2 % 2;
      if (tokens >> token & 1) problem.scores[int64_t{first_token + token} * problem.width + key] = score;
    }
  }
};

template <bool kHopper, class Query, class Key, int kHeads, int kTokens>
__global__ void __launch_bounds__(kWarpgroupThreads, kHeads* kTokens == 64 ? 4 : 2)
    score_kernel(const __grid_constant__ Problem problem) {
  using Block = Scorer<kHopper, Query, Key, kHeads, kTokens>;
  const int groups = gridDim.x / problem.splits;
  Block{problem, dynamic_shared<typename Block::Shared>(), int(blockIdx.x % groups) * kTokens,
        int(blockIdx.x / groups) * problem.split_keys}
      .run();
}

template <bool kHopper, class Query, class Key, int kHeads, int kTokens>
void launch_shape(const ScoreParams& params, Stream stream) {
  const int groups = ceil_div(params.tokens, kTokens), tiles = params.width / kTileKeys;
  const int split_tiles = split_tiles_for(tiles, groups);
  const Problem problem = {params, PagedCache(params.keys), ceil_div(tiles, split_tiles),
                           split_tiles * kTileKeys};
  launch<typename Scorer<kHopper, Query, Key, kHeads, kTokens>::Shared>(
      score_kernel<kHopper, Query, Key, kHeads, kTokens>,
      {groups * problem.splits, kWarpgroupThreads, stream}, ordinary(), problem);
}

template <bool kHopper, class Query, class Key>
void launch_types(const ScoreParams& params, Stream stream) {
  constexpr int kColumns = shared_key_columns(kHopper);
  if (!params.shares_keys) return launch_shape<kHopper, Query, Key, kMaxHeads, 1>(params, stream);
  if (params.heads <= 32) return launch_shape<kHopper, Query, Key, 32, kColumns / 32>(params, stream);
  launch_shape<kHopper, Query, Key, kMaxHeads, kColumns / kMaxHeads>(params, stream);
}

template <bool kHopper>
void launch_scores(const ScoreParams& params, Stream stream) {
  const auto launch_for = [&]<class Query>(Query) {
    (params.keys.format == Format::k16Bit ? launch_types<kHopper, Query, Query>
                                          : launch_types<kHopper, Query, E4m3>)(params, stream);
  };
  if (params.element == ElementType::kBf16) return launch_for(Bf16{});
  if (params.element == ElementType::kFp16) return launch_for(Fp16{});
  if constexpr (kHopper) return launch_for(E4m3{});
  throw std::invalid_argument("only Hopper's kernels take FP8 queries");
}

}  // namespace jax_mla::indexer
