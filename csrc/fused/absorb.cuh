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
constexpr int kStageTokens = 2 * kTileTokens;

// What a thread's registers have room for.
constexpr int widest_absorbed(int parts) { return parts == 1 ? kWidestAbsorbed : 128; }

struct AbsorbScratch {
  // The spare vectors put neighbouring tokens in different banks.
  Fragment queries[2][kStageTokens][kWidestAbsorbed / kOctetColumns + 4];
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

// A block keeps `kParts` of a head's ranks, and streams its tokens past them.
template <class Element, int kParts>
__device__ inline void absorb(const Job& job, int block, AbsorbScratch& scratch) {
  constexpr int kTiles = 2 * kParts, kChunks = widest_absorbed(kParts) / kChunkColumns;
  const int dim = job.first.dim, quarter = lane_index() % 4;
  const auto [rest, head] = job.by_heads.divide(block);
  const auto [token_group, rank_group] = job.by_rank_groups.divide(rest);
  const int first_token = token_group * job.share.tokens;
  const int end_token = min(first_token + job.share.tokens, job.tokens);
  const int first_rank = (rank_group * kPartRanks + warp_index() * kWarpRanks) * kParts;

  // Dealing the ranks to the tiles in pairs gives each lane consecutive results.
  Fragment weights[kTiles][kChunks] = {};
#pragma unroll
  for (int tile = 0; tile < kTiles; ++tile) {
    const int rank = first_rank + (lane_row() / 2 * kTiles + tile) * 2 + lane_row() % 2;
    const Element* row = static_cast<const Element*>(job.k_up) + (int64_t{rank} * job.heads + head) * dim;
#pragma unroll
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      if (first_rank < job.rank && chunk * kChunkColumns < dim)
        weights[tile][chunk] = load_vector(row + chunk * kChunkColumns + quarter * kOctetColumns);
    }
  }

  const auto load_queries = [&](int first, int stage) {
    constexpr int kTokenThreads = kFusedThreads / kTileTokens;
    const int tokens = min(kStageTokens, end_token - first);
#pragma unroll 1
    for (int token = threadIdx.x / kTokenThreads; token < tokens; token += kTileTokens) {
#pragma unroll 1
      for (int octet = threadIdx.x % kTokenThreads; octet * kOctetColumns < dim; octet += kTokenThreads) {
        Fragment& target = scratch.queries[stage][token][octet];
        const int column = octet * kOctetColumns;
        if (job.first.is_f32) {
          target = rounded<Element>(
              load_octet<Element, 4 / kParts>(job.first, job.tokens, first + token, head, column));
        } else {
          const auto* queries = static_cast<const Element*>(job.first.data);
          copy_vector_async(shared_address(&target), queries + job.first.index(first + token, head, column));
        }
      }
    }
  };

  // The first round only loads.
#pragma unroll 1
  for (int first = first_token - kStageTokens, stage = 1; first < end_token;
       first += kStageTokens, stage ^= 1) {
    wait_for_all_copies();
    __syncthreads();
    load_queries(first + kStageTokens, stage ^ 1);
    if (first < first_token || first_rank >= job.rank) continue;
#pragma unroll 1
    for (int token = lane_row(); token - lane_row() < min(kStageTokens, end_token - first);
         token += kTileTokens) {
      float sums[kTiles][4] = {};
#pragma unroll
      for (int chunk = 0; chunk < kChunks; ++chunk) {
        if (chunk * kChunkColumns >= dim) break;
        const Fragment upper = scratch.queries[stage][token][4 * chunk + quarter];
        const Fragment lower = scratch.queries[stage][token + 8][4 * chunk + quarter];
#pragma unroll
        for (int tile = 0; tile < kTiles; ++tile)
          multiply_chunk<Element>(sums[tile], upper, lower, weights[tile][chunk]);
      }
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int own = first + token + 8 * half;
        struct alignas(4 * kTiles) Pairs {
          uint32_t word[kTiles];
        } pairs;
#pragma unroll
        for (int tile = 0; tile < kTiles; ++tile)
          pairs.word[tile] = pack<Element>(sums[tile][2 * half], sums[tile][2 * half + 1]);
        Element* row =
            reinterpret_cast<Element*>(job.cache.data) + (int64_t{own} * job.heads + head) * job.rank;
        if (own < end_token) reinterpret_cast<Pairs*>(row + first_rank)[quarter] = pairs;
      }
    }
  }
}

}  // namespace jax_mla
