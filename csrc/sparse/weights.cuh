// Turns a tile's products into weights, and stores them, or their sums over each token's heads.
#pragma once

#include "common/softmax.cuh"
#include "sparse/problem.cuh"

namespace jax_mla::sparse {

// The fewest rows that a token has.
constexpr int kPartRows = kItemRows / kMaxUnionQueries;

struct WeighWork {
  Item item;
  KeyList list;
  int block;       // For the attention's gradients.
  int begin, end;  // Tiles. Each warpgroup gets at least one, if only to free the resident vectors.
};

template <class Element, Product kProduct>
struct Weights {
  static constexpr bool kIsAttention = kProduct == Product::kAttentionGradients;
  using Products = float[64];
  // Indexed like the products of one row. The attention's second half holds delta.
  using PerHead = float[32];

  using Work = WeighWork;

  // What a thread needs to know of its two keys.
  struct Picks {
    int entries[2];  // Or in a group, members.
    int origins[kMaxUnionQueries / 2];
  };

  const Problem& problem;

  // No list has the indices that do not count.
  __device__ void fill_skipped() const {
    constexpr int kBatch = 16;
    const int end = min(problem.tokens - problem.first_token, problem.span_groups * problem.group_tokens);
    for (int index = blockIdx.x; index < end * problem.head_groups(); index += gridDim.x) {
      const int token = problem.first_token + index / problem.head_groups();
      const KeyList own = {problem.indices + int64_t{token} * problem.topk, nullptr, problem.length(token)};
      float* const target =
          problem.sums + (int64_t{problem.first_token} * problem.head_groups() + index) * problem.topk;
      for (int first = lane_index(); first < problem.topk; first += kBatch * kWarpThreads) {
        int entries[kBatch];
#pragma unroll
        for (int i = 0; i < kBatch; ++i) entries[i] = own.entry(first + i * kWarpThreads);
#pragma unroll
        for (int i = 0; i < kBatch; ++i) {
          if (first + i * kWarpThreads < problem.topk && !problem.picks_row(entries[i]))
            target[first + i * kWarpThreads] = kProduct == Product::kIndexScores ? -INFINITY : 0.f;
        }
      }
    }
  }

  // In `store_sums`, a lane has one of the two keys, and every other token.
  static __device__ int summed_half() { return lane_index() % 2; }
  static __device__ int summed_member(int i) { return 2 * i + lane_index() / 2 % 2; }

  __device__ Picks look_up(const Work& work, int first_key) const {
    const KeyList& list = work.list;
    Picks picks;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int key = first_key + 8 * half;
      picks.entries[half] = list.members == nullptr ? list.entry(key)
                            : key < list.count      ? __ldg(list.members + key)
                                                    : 0;
    }
    if constexpr (!is_backward(kProduct)) {
      const int key = first_key + 8 * summed_half();
#pragma unroll
      for (int i = 0; i < kMaxUnionQueries / 2; ++i) {
        picks.origins[i] = key;
      }
      const uint16_t* origins =
          problem.unions.origins +
          (int64_t{work.item.group * problem.group_tokens + summed_member(0)} * problem.capacity + key);
#pragma unroll
      for (int i = 0; i < kMaxUnionQueries / 2; ++i) {
        if (2 * i + 1 >= problem.group_tokens) break;
        if (key < list.count) picks.origins[i] = __ldg(origins + 2 * i * problem.capacity);
      }
    }
    return picks;
  }

  __device__ uint32_t members(int entry) const {
    return problem.group_tokens == 1 ? problem.picks_row(entry) : entry;
  }

  __device__ void load_per_head(PerHead& values, const Work& work) const {
    if constexpr (kProduct == Product::kIndexGradients) return;
    constexpr int kRows = kIsAttention ? kBlockRows : kItemRows;
#pragma unroll
    for (int i = 0; i < 32; ++i) {
      const int column = i / 2 * 8 + i % 2;
      const int head = problem.head_of(work.item, work.block * kBlockRows + column % kRows + lane_column());
      // Heads that do not exist get no weight.
      values[i] = column >= kRows || kProduct == Product::kIndexScores ? 0.f : INFINITY;
      if (head >= 0) values[i] = __ldg((column < kRows ? problem.per_head : problem.delta) + head);
    }
  }

  static __device__ constexpr int head_of(int element) { return element / 4 * 2 + element % 2; }
  static __device__ constexpr int part_of(int element) { return column_of(element) / kPartRows; }

  __device__ float probability(float product, float log2_sum_exp) const {
    // The forward pass summed in another order, and with logits of 1e8 that difference alone can overflow.
    return fast_exp2(min_keeping_nan(fmaf(product, problem.scale * kLog2E, -log2_sum_exp), 0.f));
  }

  // A key that is not finite spoils all its products, and so does such a resident vector.
  __device__ void note_taint(const Products& products, const Work& work, bool is_first_tile) const {
    float zero = 0 * products[0] + 0 * products[2];
    if (is_first_tile) {
#pragma unroll
      for (int i = 0; i < 64; ++i) zero += half_of(i) == 0 ? 0 * products[i] : 0;
    }
    if (zero != 0) problem.is_tainted[work.item.group] = true;
  }

  // Stores one block's weights for a tile, as squares of each kind. A warp's register is one 8 x 8 matrix.
  template <int kKinds>
  __device__ void store_weights(const uint32_t (&pairs)[kKinds][16], const Work& work, int block, int tile,
                                int own_key) const {
    uint8_t* const squares = problem.weights_of(work.item, work.list, block, tile);
#pragma unroll
    for (int i = 0; i < 32; i += 2) {
      const int offset = (own_key / 8 + half_of(i)) * kMatrixRowBytes + i / 4 * kMatrixBytes;
#pragma unroll
      for (int kind = 0; kind < kKinds; ++kind)
        __stcs(reinterpret_cast<uint32_t*>(squares + kind * kSquareBytes + offset) + lane_index(),
               pairs[kind][i / 2]);
    }
  }

  // Adds a bound on what those weights will give each key's row. A token that does not pick it has no say.
  template <int kKinds>
  __device__ void add_bounds(const uint32_t (&pairs)[kKinds][16], const Picks& picks, const Work& work,
                             int block, int first_key) const {
    const int entry = work.list.entry(first_key + 8 * summed_half());
    float bounds[2] = {};
#pragma unroll
    for (int part = 0; part < kBlockRows / kPartRows; ++part) {
      const int member = problem.member_of(block * kBlockRows + part * kPartRows);
      const int token = min(work.item.first_token + member, problem.tokens - 1);
#pragma unroll
      for (int kind = 0; kind < kKinds; ++kind) {
        const float factor = __ldg(problem.largest_factors + int64_t{token} * kKinds + kind);
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          const float2 a = unpack<Element>(pairs[kind][4 * part + half]),
                       b = unpack<Element>(pairs[kind][4 * part + 2 + half]);
          if (members(picks.entries[half]) >> member & 1)
            bounds[half] += factor * (fabsf(a.x) + fabsf(a.y) + fabsf(b.x) + fabsf(b.y));
        }
      }
    }
    const float bound = select(summed_half(), row_sum(bounds[1]), row_sum(bounds[0]));
    if (lane_index() % 4 < 2 && problem.picks_row(entry)) problem.fixed.bounds[entry].add(bound);
  }

  __device__ void store_attention_weights(const Products& products, const PerHead& per_head,
                                          const Picks& picks, const Work& work, int tile, int own_key) const {
    uint32_t pairs[2][16];
#pragma unroll
    for (int i = 0; i < 32; i += 2) {
      const bool counts = members(picks.entries[half_of(i)]) >>
                              problem.member_of(work.block * kBlockRows + part_of(i) * kPartRows) &
                          1;
      float weights[2], gradients[2];
#pragma unroll
      for (int j = 0; j < 2; ++j) {
        weights[j] = problem.weight_gain * probability(products[i + j], per_head[head_of(i + j)]);
        gradients[j] = weights[j] * problem.scale * (products[32 + i + j] - per_head[16 + head_of(i + j)]);
      }
      pairs[0][i / 2] = counts ? pack<Element>(gradients[0], gradients[1]) : 0;
      pairs[1][i / 2] = counts ? pack<Element>(weights[0], weights[1]) : 0;
    }
    store_weights(pairs, work, work.block, tile, own_key);
    if (problem.is_deterministic) add_bounds(pairs, picks, work, work.block, tile * kTileKeys + own_key);
  }

  template <int kFirstBlock, int kFloats>
  __device__ void store_index_weights(const float (&products)[kFloats], const Picks& picks, const Work& work,
                                      int tile, int own_key) const {
    const float* per_key =
        problem.per_key + int64_t{work.item.first_token} * problem.topk + tile * kTileKeys + own_key;
    const float gradients[2] = {members(picks.entries[0]) ? problem.weight_gain * per_key[0] : 0.f,
                                members(picks.entries[1]) ? problem.weight_gain * per_key[8] : 0.f};
#pragma unroll
    for (int block = 0; block < kFloats / 32; ++block) {
      const auto through_relu = [&](int i) {
        return products[32 * block + i] > 0.f ? gradients[half_of(i)] : 0.f;
      };
      uint32_t pairs[1][16];
#pragma unroll
      for (int i = 0; i < 32; i += 2) pairs[0][i / 2] = pack<Element>(through_relu(i), through_relu(i + 1));
      store_weights(pairs, work, kFirstBlock + block, tile, own_key);
      if (problem.is_deterministic)
        add_bounds(pairs, picks, work, kFirstBlock + block, tile * kTileKeys + own_key);
    }
  }

  template <int kFirstBlock, int kFloats>
  __device__ void store_sums(const float (&products)[kFloats], const PerHead& per_head, const Picks& picks,
                             const Work& work) const {
    float sums[kMaxUnionQueries][2] = {};
#pragma unroll
    for (int i = 0; i < kFloats; ++i) {
      const int element = 32 * kFirstBlock + i;
      const float own = per_head[head_of(element)];
      sums[part_of(element)][half_of(i)] +=
          kProduct == Product::kIndexScores ? own * relu(products[i]) : probability(products[i], own);
    }
    // From parts to tokens.
#pragma unroll
    for (int level = 1; level <= std::countr_zero(unsigned{kMaxUnionQueries}); ++level) {
      if (kMaxUnionQueries >> level < problem.group_tokens) continue;
#pragma unroll
      for (int i = 0; i < kMaxUnionQueries; ++i) {
        if (i < 2 * kMaxUnionQueries >> level)
          sums[i / 2][i % 2] = sums[i / 2 * 2][i % 2] + sums[i / 2 * 2 + 1][i % 2];
      }
    }
    // Two lanes swap, so that each has the total of one value.
    const auto total = [](int distance, float first, float second) {
      const bool has_second = lane_index() & distance;
      return select(has_second, second, first) +
             __shfl_xor_sync(kAllLanes, select(has_second, first, second), distance);
    };
    const uint32_t picked_by = members(summed_half() ? picks.entries[1] : picks.entries[0]);
#pragma unroll
    for (int i = 0; i < kMaxUnionQueries / 2; ++i) {
      if (2 * i >= problem.group_tokens) continue;
      const float sum = total(2, total(1, sums[2 * i][0], sums[2 * i][1]),
                              total(1, sums[2 * i + 1][0], sums[2 * i + 1][1]));
      const int64_t row = int64_t{work.item.first_token + summed_member(i)} * problem.head_groups() +
                          work.item.first_head / kItemRows;
      if (picked_by >> summed_member(i) & 1) problem.sums[row * problem.topk + picks.origins[i]] = sum;
    }
  }
};

}  // namespace jax_mla::sparse
