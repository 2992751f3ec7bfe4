// The queries of a few tokens in shared memory, with their weights. Each head of each token is a *column*.
#pragma once

#include "common/copy.cuh"
#include "common/fragment.cuh"
#include "indexer/params.h"

namespace jax_mla::indexer {

// A warp takes four columns at a time, and eight lanes share each.
template <class Query, int kHeads, int kTokens>
struct QueryLoader {
  static constexpr int kColumns = kHeads * kTokens, kColumnsAtOnce = kWarpgroupThreads / kSlabVectors;

  const ScoreParams& params;
  uint8_t (&queries)[sizeof(Query)][kColumns * kSlabBytes];
  float (&weights)[kColumns];
  const int part = threadIdx.x % kSlabVectors;

  // Starts one group of copies. Missing tokens and heads are zeros.
  __device__ void load(int first_token) const {
#pragma unroll 2
    for (unsigned column = threadIdx.x / kSlabVectors; column < kColumns; column += kColumnsAtOnce) {
      const int token = first_token + column / kHeads, head = column % kHeads;
      const bool valid = token < params.tokens && head < params.heads;
      const int64_t row = int64_t{token} * params.heads + head;
      const auto* source =
          static_cast<const uint8_t*>(params.q) + row * kDim * sizeof(Query) + part * kVectorBytes;
#pragma unroll
      for (int slab = 0; slab < sizeof(Query); ++slab)
        copy_vector_async(shared_address(queries[slab]) + swizzled_offset(column, part),
                          source + slab * kSlabBytes, valid);
      if (part == 0) copy_value_async(weights[column], params.weights + row, valid);
    }
    commit_copy_group();
  }

  // Once a warp's copies have landed, gives its columns the type of widened keys, and their order: `ldmatrix`
  // hands a lane four neighbouring codes, which the product takes as two pairs that lie eight dims apart.
  //
  // A power of two brings a bf16 head into fp16's range, and its weight undoes that. No value is rounded,
  // unless it is two billion times smaller than the head's largest.
  __device__ void match_widened_keys() const {
    __syncwarp();
#pragma unroll 1
    for (int column = threadIdx.x / kSlabVectors; column < kColumns; column += kColumnsAtOnce) {
      const auto vector = [&](int half) -> Fragment& {
        return *reinterpret_cast<Fragment*>(queries[part / 4] + swizzled_offset(column, part % 4 * 2 + half));
      };
      const Fragment low = vector(0), high = vector(1);
      uint32_t words[8] = {low.word[0], low.word[2], high.word[0], high.word[2],
                           low.word[1], low.word[3], high.word[1], high.word[3]};
      if (params.element == ElementType::kBf16) {
        uint32_t largest = 0;
#pragma unroll
        for (const uint32_t word : words) largest = __vmaxu2(largest, word & 0x7fff7fff);
        int exponent = max(largest >> 16, largest & 0xffff) >> 7;
#pragma unroll
        for (int bit = 1; bit < kSlabVectors; bit *= 2)
          exponent = max(exponent, __shfl_xor_sync(kAllLanes, exponent, bit));
        exponent = max(exponent - 14, 1);
        if (part == 0) weights[column] *= __int_as_float(exponent << 23);
        const float factor = __int_as_float(254 - exponent << 23);
#pragma unroll
        for (uint32_t& word : words)
          word = pack<Fp16>(unpack<Bf16>(word).x * factor, unpack<Bf16>(word).y * factor);
      }
      vector(0) = {{words[0], words[1], words[2], words[3]}};
      vector(1) = {{words[4], words[5], words[6], words[7]}};
    }
  }
};

}  // namespace jax_mla::indexer
