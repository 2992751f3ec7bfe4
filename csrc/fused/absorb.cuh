// Multiplies each head's queries with its part of `k_up`.
//
// A product may sum in any order, so a lane takes eight consecutive columns of both operands for two steps.
// The weights then go from memory straight into the registers that the tensor cores read.
#pragma once

#include "common/copy.cuh"
#include "fused/rows.cuh"

namespace jax_mla {

constexpr int kChunkColumns = 32;  // Two steps.
constexpr int kWarpRanks = 16;
constexpr int kPartRanks = kFusedThreads / kWarpThreads * kWarpRanks;

struct AbsorbScratch {
  // The spare vectors put neighbouring tokens in different banks.
  Fragment queries[kMostBlockTokens][kWidestAbsorbed / kOctetColumns + 4];
};

// sum += left * right over a chunk. `upper` and `lower` are this lane's columns of two rows, 8 apart.
template <class Element>
__device__ inline void multiply_chunk(float* sum, const Fragment& upper, const Fragment& lower,
                                      const Fragment& right) {
#pragma unroll
  for (int i = 0; i < 4; i += 2)
    warp_mma<Element>(sum, {{upper.word[i], lower.word[i], upper.word[i + 1], lower.word[i + 1]}},
                      right.word + i);
}

template <class Element, int kTermsAtOnce>
__device__ inline void absorb(const Job& job, int block, AbsorbScratch& scratch) {
  constexpr int kChunks = kWidestAbsorbed / kChunkColumns;
  const int dim = job.first.dim, quarter = lane_index() % 4;
  const auto [rest, head] = job.by_heads.divide(block);
  const auto [token_group, rank_group] = job.by_rank_groups.divide(rest);
  const int first_token = token_group * job.share.tokens,
            tokens = min(job.share.tokens, job.tokens - first_token);
  const int block_ranks = job.share.parts * kPartRanks,
            end_rank = min((rank_group + 1) * block_ranks, job.rank);
  int first_rank = rank_group * block_ranks + warp_index() * kWarpRanks;

  // Dealing the ranks to two tiles in pairs gives each lane four consecutive results.
  const auto for_each_vector = [&](int first_rank, auto body) {
#pragma unroll
    for (int tile = 0; tile < 2; ++tile) {
      const int rank = first_rank + lane_row() / 2 * 4 + 2 * tile + lane_row() % 2;
      const Element* row = static_cast<const Element*>(job.k_up) + (int64_t{rank} * job.heads + head) * dim;
#pragma unroll
      for (int chunk = 0; chunk < kChunks; ++chunk) {
        if (first_rank < end_rank && chunk * kChunkColumns < dim)
          body(tile, chunk, row + chunk * kChunkColumns + quarter * kOctetColumns);
      }
    }
  };
  Fragment weights[2][kChunks] = {};
  const auto load = [&](int tile, int chunk, const Element* source) {
    weights[tile][chunk] = load_vector(source);
  };
  const auto prefetch = [](int, int, const Element* source) { prefetch_line(source); };
  for_each_vector(first_rank, load);
#pragma unroll 1
  for (int later = first_rank + kPartRanks; later < end_rank; later += kPartRanks)
    for_each_vector(later, prefetch);

  constexpr int kTokenThreads = kFusedThreads / kTileTokens;
#pragma unroll 1
  for (int octet = threadIdx.x % kTokenThreads; octet * kOctetColumns < dim; octet += kTokenThreads) {
#pragma unroll 1
    for (int token = threadIdx.x / kTokenThreads; token < tokens; token += kTileTokens) {
      const int column = octet * kOctetColumns;
      if (job.first.is_f32) {
        scratch.queries[token][octet] = rounded<Element>(
            load_octet<Element, kTermsAtOnce>(job.first, job.tokens, first_token + token, head, column));
      } else {
        const auto* queries = static_cast<const Element*>(job.first.data);
        copy_vector_async(shared_address(&scratch.queries[token][octet]),
                          queries + job.first.index(first_token + token, head, column));
      }
    }
  }
  wait_for_all_copies();
  __syncthreads();

#pragma unroll 1
  for (; first_rank < end_rank; first_rank += kPartRanks, for_each_vector(first_rank, load)) {
#pragma unroll 1
    for (int token = lane_row(); token - lane_row() < tokens; token += kTileTokens) {
      float sums[2][4] = {};
#pragma unroll
      for (int chunk = 0; chunk < kChunks; ++chunk) {
        if (chunk * kChunkColumns >= dim) break;
        const Fragment upper = scratch.queries[token][4 * chunk + quarter];
        const Fragment lower = scratch.queries[token + 8][4 * chunk + quarter];
#pragma unroll
        for (int tile = 0; tile < 2; ++tile)
          multiply_chunk<Element>(sums[tile], upper, lower, weights[tile][chunk]);
      }
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        if (token + 8 * half >= tokens) continue;
        const int64_t row = int64_t{first_token + token + 8 * half} * job.heads + head;
        reinterpret_cast<uint2*>(reinterpret_cast<Element*>(job.cache.data) + row * job.rank +
                                 first_rank)[quarter] = {
            pack<Element>(sums[0][2 * half], sums[0][2 * half + 1]),
            pack<Element>(sums[1][2 * half], sums[1][2 * half + 1])};
      }
    }
  }
}

}  // namespace jax_mla
