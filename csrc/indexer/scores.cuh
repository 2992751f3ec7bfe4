// The indexer's scores: for each token and key, the sum over heads of weight * relu(q . k).
//
// A block is one warpgroup, and takes a few tokens at a time. Keys go down a tile, and tokens' heads across,
// so that a thread sums over heads in its own registers. The blocks of a multiprocessor share the tensor
// cores without any schedule.
//
// FP8 keys under 16-bit queries are widened to fp16 in registers. Each warp then reads only the keys that it
// copied, so warps need not meet between tiles.
#pragma once

#include "cache/codec.cuh"
#include "common/copy.cuh"
#include "common/launch.cuh"
#include "common/wgmma.cuh"
#include "indexer/keys.cuh"
#include "indexer/queries.cuh"
#include "indexer/shares.cuh"

namespace jax_mla::indexer {

struct Problem : ScoreParams {
  KeyLayout layout;
  Shares shares;
};

template <bool kHopper, class Query, class Key, int kHeads, int kTokens>
struct Scorer {
  static constexpr int kColumns = kHeads * kTokens;
  static constexpr bool kIsFp8 = std::is_same_v<Key, E4m3>, kWidens = !std::is_same_v<Query, Key>;
  static constexpr int kQuerySlabs = sizeof(Query), kKeySlabs = sizeof(Key), kSteps = 4 * kQuerySlabs;
  static constexpr BlockShape kShape = block_shape(kHopper, kColumns, kIsFp8);
  static constexpr int kStages = kShape.stages;

  using Products = float[kColumns / 2];
  using Weights = float[kColumns / 4];

  struct Shared {
    alignas(kAtomBytes) uint8_t queries[kQuerySlabs][kColumns * kSlabBytes];
    uint8_t keys[kStages][kKeySlabs * kKeySlabBytes];
    alignas(int4) float weights[kColumns];  // And before that, scratch for the shares.
    [[no_unique_address]] std::conditional_t<kIsFp8, float[kStages][kTileKeys], NoShared> scales;
  };

  // The driver keeps 1 KB of each block's shared memory.
  static_assert(!kHopper || kShape.per_multiprocessor * (sizeof(Shared) + 1024) <= 228 * 1024);

  const Problem& problem;
  Shared& shared;
  const int first_token, first_key;
  const int warp = warp_index(), lane = lane_index();
  const QueryLoader<Query, kHeads, kTokens> queries{problem, shared.queries, shared.weights};

  __device__ void run(int end_key) const {
    // Lane t holds what belongs to token t.
    const int token = first_token + lane % kTokens;
    const int end = min(keys_to_score(problem, token), end_key);
    const int source = __ldg(problem.sources + min(token, problem.tokens - 1));
    if constexpr (kTokens == 1) {
      if (end > first_key) score(source, end, 1, true);
    } else {
      uint32_t left = __ballot_sync(kAllLanes, lane < problem.shares.group_tokens && end > first_key);
#pragma unroll 1
      for (bool is_first = true; left; is_first = false) {
        const int own_source = __shfl_sync(kAllLanes, source, __ffs(left) - 1);
        const uint32_t tokens = left & __ballot_sync(kAllLanes, source == own_source);
        score(own_source, __reduce_max_sync(kAllLanes, tokens >> lane & 1 ? end : 0), tokens, is_first);
        left &= ~tokens;
      }
    }
  }

 private:
  __device__ float* scales(int stage) const {
    if constexpr (kIsFp8) return shared.scales[stage] + 16 * warp;
    return nullptr;
  }

  // Scores one source's keys up to `end`, for the `tokens` whose bit is set.
  __device__ void score(int source, int end, uint32_t tokens, bool needs_queries) const {
    const int first = warp_uniform(first_key);
    end = warp_uniform(end);
    KeyReader<Key> reader(problem, problem.layout, source, first + 16 * warp, end);
    if (needs_queries) queries.load(first_token);
    const auto fetch = [&](int stage) {
      reader.fetch(shared_address(shared.keys[stage]) + 16 * warp * kSlabBytes, scales(stage));
    };
#pragma unroll 1
    for (int stage = 0; stage < kStages - 1; ++stage)
      (first + stage * kTileKeys < end) ? fetch(stage) : commit_copy_group();
    wait_for_copy_groups<kStages - 1>();
    if constexpr (kWidens) {
      if (needs_queries) queries.match_widened_keys();
    }
    if constexpr (kHopper) fence_async_proxy();
    __syncthreads();
    Weights weights;
#pragma unroll
    for (int i = 0; i < kColumns / 4; ++i) weights[i] = shared.weights[i / 2 * 8 + i % 2 + lane_column()];

#pragma unroll 1
    for (int key = first, stage = 0, spare = kStages - 1; key < end;
         key += kTileKeys, spare = stage, stage = stage + 1 < kStages ? stage + 1 : 0) {
      wait_for_copy_groups<kStages - 2>();
      if constexpr (kHopper && !kWidens) {
        fence_async_proxy();
        __syncthreads();
      } else {
        __syncwarp();
      }
      Products products;
      start_products(products, shared_address(shared.keys[stage]));
      fetch(spare);
      const int row = lane % 2 * 8 + lane_row();
      const float scale = kIsFp8 && problem.layout.scales != nullptr ? scales(stage)[row] : 1.f;
      if constexpr (kHopper) wgmma_wait(products);
      store_scores(products, weights, scale, key + 16 * warp + row, tokens);
    }
    wait_for_copy_groups<0>();
    __syncthreads();
  }

  // The warp's keys as the left operands of two steps, from `step` on.
  __device__ void load_keys(Fragment* left, SharedAddress keys, int step) const {
    if constexpr (kWidens) {
      const Fragment codes = load_matrices(keys + fragment_offset(16 * warp, step / 2));
#pragma unroll
      for (int i = 0; i < 8; ++i)
        left[i / 4].word[i % 4] = e4m3_to_fp16(codes.word[i / 4 * 2 + i % 2], i / 2 % 2);
    } else {
#pragma unroll
      for (int i = 0; i < 2; ++i)
        left[i] = load_matrices(keys + step / 4 * kKeySlabBytes + fragment_offset(16 * warp, step % 4 + i));
    }
  }

  __device__ void start_products(Products& products, SharedAddress keys) const {
    const SharedAddress heads = shared_address(shared.queries);
    if constexpr (kHopper && kWidens) {
      Fragment left[kSteps];
#pragma unroll
      for (int step = 0; step < kSteps; step += 2) load_keys(left + step, keys, step);
      const auto right = summed_over_columns(heads);
      cute::warpgroup_arrive();
#pragma unroll
      for (int step = 0; step < kSteps; ++step)
        wgmma<Query>(products, left[step], right + step_offset(step, kColumns), step > 0);
      wgmma_commit();
    } else if constexpr (kHopper) {
      const auto left = summed_over_columns(keys), right = summed_over_columns(heads);
      cute::warpgroup_arrive();
#pragma unroll
      for (int step = 0; step < kSteps; ++step)
        wgmma<Query>(products, left + step_offset(step, kTileKeys), right + step_offset(step, kColumns),
                     step > 0);
      wgmma_commit();
    } else {
#pragma unroll
      for (float& product : products) product = 0.f;
      Fragment left[2];
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
        if (step % 2 == 0) load_keys(left, keys, step);
#pragma unroll
        for (int column = 0; column < kColumns; column += 16) {
          const Fragment right = load_matrices(heads + (step / 4 * kColumns + column) * kSlabBytes +
                                               right_fragment_offset(step % 4));
          warp_mma<Query>(products + column / 2, left[step % 2], right.word);
          warp_mma<Query>(products + column / 2 + 4, left[step % 2], right.word + 2);
        }
      }
    }
  }

  // The four lanes of a row swap their sums so that each ends with whole ones: of one half, and every other
  // token.
  __device__ void store_scores(const Products& products, const Weights& weights, float scale, int key,
                               uint32_t tokens) const {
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

template <bool kHopper, class Query, class Key, int kHeads, int kTokens,
          class Block = Scorer<kHopper, Query, Key, kHeads, kTokens>>
__global__ void __launch_bounds__(kWarpgroupThreads, Block::kShape.per_multiprocessor)
    score_kernel(const __grid_constant__ Problem problem) {
  auto& shared = dynamic_shared<typename Block::Shared>();
  if constexpr (kHopper) cudaTriggerProgrammaticLaunchCompletion();
  for_own_share<kTokens>(problem, problem.shares, reinterpret_cast<int4&>(shared.weights),
                         [&](int first_token, int first_key, int end_key) {
                           Block{problem, shared, first_token, first_key}.run(end_key);
                         });
}

template <bool kHopper, class Query, class Key, int kHeads, int kTokens>
void launch_shape(const ScoreParams& params, Stream stream) {
  using Block = Scorer<kHopper, Query, Key, kHeads, kTokens>;
  const int group_tokens = std::min(kTokens, params.request_tokens),
            groups = ceil_div(params.tokens, group_tokens);
  const int blocks = score_blocks(int64_t{groups} * (params.width / kTileKeys + kStartTiles), Block::kShape);
  const Problem problem = {
      params, KeyLayout(params, params.request_tokens <= kTokens), {group_tokens, groups, Divisor(blocks)}};
  launch<typename Block::Shared>(score_kernel<kHopper, Query, Key, kHeads, kTokens>,
                                 {blocks, kWarpgroupThreads, stream}, ordinary(), problem);
}

template <bool kHopper, class Query, class Key, int kHeads>
void launch_heads(const ScoreParams& params, Stream stream) {
  constexpr int kMost = most_columns(kHopper, !std::is_same_v<Query, Key>);
  const int columns = columns_for(params.request_tokens, kHeads, kMost);
  if (columns == 64) return launch_shape<kHopper, Query, Key, kHeads, 64 / kHeads>(params, stream);
  if (columns == 128) return launch_shape<kHopper, Query, Key, kHeads, 128 / kHeads>(params, stream);
  if constexpr (kMost > 192) {
    if (columns == 192) return launch_shape<kHopper, Query, Key, kHeads, 192 / kHeads>(params, stream);
  }
  launch_shape<kHopper, Query, Key, kHeads, kMost / kHeads>(params, stream);
}

template <bool kHopper, class Query, class Key>
void launch_types(const ScoreParams& params, Stream stream) {
  if (params.heads <= 32 && params.request_tokens > 1)
    return launch_heads<kHopper, Query, Key, 32>(params, stream);
  launch_heads<kHopper, Query, Key, kMaxHeads>(params, stream);
}

template <bool kHopper>
void launch_scores(const ScoreParams& params, Stream stream) {
  if (params.element == ElementType::kE4m3) {
    if constexpr (kHopper) return launch_types<kHopper, E4m3, E4m3>(params, stream);
    throw std::invalid_argument("only Hopper's kernels take FP8 queries");
  }
  if (params.keys.format != Format::k16Bit) return launch_types<kHopper, Fp16, E4m3>(params, stream);
  (params.element == ElementType::kBf16 ? launch_types<kHopper, Bf16, Bf16>
                                        : launch_types<kHopper, Fp16, Fp16>)(params, stream);
}

}  // namespace jax_mla::indexer
