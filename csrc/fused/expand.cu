// Multiplies each head's attended latents with its part of `v_up`.
//
// A block takes one or two parts of a head, each of 32 columns. Its warps divide the ranks, and add up
// through shared memory.
#include "common/launch.cuh"
#include "fused/absorb.cuh"
#include "fused/prefetch.cuh"

namespace jax_mla {
namespace {

constexpr int kWarps = kFusedThreads / kWarpThreads;
constexpr int kPartColumns = 32, kTiles = kPartColumns / 8;
constexpr int kWarpChunks = kLargestRank / kChunkColumns / kWarps;

template <class Element, int kParts>
__global__ void __launch_bounds__(kFusedThreads, 2)
    expand_values(const Expansion call, const int block_tokens, const Prefetch prefetch) {
  __shared__ Octet partial[kParts][kWarps][kTileTokens][kPartColumns / kOctetColumns];
  if (prefetch.owns_block()) return prefetch.run();
  const int row_columns = call.heads * call.dim, column_groups = row_columns / (kParts * kPartColumns);
  const int first_column = blockIdx.x % column_groups * kParts * kPartColumns, head = first_column / call.dim;
  const int first_token = blockIdx.x / column_groups * block_tokens;
  const int end_token = min(first_token + block_tokens, call.tokens);
  const int warp = warp_index(), quarter = lane_index() % 4;
  const auto first_rank = [&](int chunk) {
    return (warp * kWarpChunks + chunk) * kChunkColumns + quarter * kOctetColumns;
  };

  // Of eight ranks, a lane reads four columns, one for each tile.
  const auto for_each_word = [&](auto body) {
#pragma unroll
    for (int chunk = 0; chunk < kWarpChunks; ++chunk) {
      if (first_rank(chunk) >= call.rank) continue;
      const Element* row =
          static_cast<const Element*>(call.v_up) + first_rank(chunk) * row_columns + first_column;
#pragma unroll
      for (int i = 0; i < kOctetColumns * kParts; ++i) {
        const Element* source = row + i / kParts * row_columns + i % kParts * kPartColumns;
        body(i % kParts, chunk, i / kParts, reinterpret_cast<const uint2*>(source) + lane_row());
      }
    }
  };
  uint2 stored[kParts][kWarpChunks][kOctetColumns] = {};
  for_each_word(
      [&](int part, int chunk, int i, const uint2* source) { stored[part][chunk][i] = __ldca(source); });

  Fragment latents[kWarpChunks][2];
  const auto load_latents = [&](int token) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int own = token + lane_row() + 8 * half;
      const Element* row = static_cast<const Element*>(call.latents) + (own * call.heads + head) * call.rank;
#pragma unroll
      for (int chunk = 0; chunk < kWarpChunks; ++chunk)
        latents[chunk][half] = own < end_token && first_rank(chunk) < call.rank
                                   ? load_vector(row + first_rank(chunk))
                                   : Fragment{};
    }
  };
  load_latents(first_token);

  Fragment weights[kParts][kWarpChunks][kTiles];
#pragma unroll
  for (int part = 0; part < kParts; ++part) {
#pragma unroll
    for (int chunk = 0; chunk < kWarpChunks; ++chunk) {
#pragma unroll
      for (int i = 0; i < 4 * kTiles; ++i) {
        const int tile = i % kTiles, word = i / kTiles;
        const uint2 even = stored[part][chunk][2 * word], odd = stored[part][chunk][2 * word + 1];
        weights[part][chunk][tile].word[word] =
            __byte_perm(tile < 2 ? even.x : even.y, tile < 2 ? odd.x : odd.y, tile % 2 ? 0x7632 : 0x5410);
      }
    }
  }

#pragma unroll 1
  for (int token = first_token; token < end_token; token += kTileTokens) {
#pragma unroll
    for (int part = 0; part < kParts; ++part) {
      float sums[kTiles][4] = {};
#pragma unroll
      for (int chunk = 0; chunk < kWarpChunks; ++chunk) {
#pragma unroll
        for (int tile = 0; tile < kTiles; ++tile)
          multiply_chunk<Element>(sums[tile], latents[chunk][0], latents[chunk][1],
                                  weights[part][chunk][tile]);
      }
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        Octet octet;
#pragma unroll
        for (int i = 0; i < kOctetColumns; ++i) octet.value[i] = sums[i % kTiles][2 * half + i / kTiles];
        partial[part][warp][lane_row() + 8 * half][quarter] = octet;
      }
    }
    load_latents(token + kTileTokens);
    __syncthreads();
    constexpr int kTokenThreads = kPartColumns / 2;
    if (const int own = token + threadIdx.x / kTokenThreads; own < end_token) {
#pragma unroll
      for (int part = 0; part < kParts; ++part) {
        float2 total = {};
#pragma unroll
        for (const auto& of_warp : partial[part]) {
          const float2 pair = reinterpret_cast<const float2*>(of_warp)[threadIdx.x];
          total.x += pair.x, total.y += pair.y;
        }
        Element* row = static_cast<Element*>(call.values) + int64_t{own} * row_columns + first_column;
        reinterpret_cast<uint32_t*>(row + part * kPartColumns)[threadIdx.x % kTokenThreads] =
            pack<Element>(total.x, total.y);
      }
    }
    __syncthreads();
  }
}

}  // namespace

void launch_expand_values(const Expansion& call, Bytes to_prefetch, ElementType element, Stream stream) {
  const int parts = call.dim / kPartColumns;
  const Share share = Share::of(call.tokens, call.heads, parts, parts % 2 == 0);
  const auto kernel = element == ElementType::kBf16
                          ? (share.parts == 1 ? expand_values<Bf16, 1> : expand_values<Bf16, 2>)
                          : (share.parts == 1 ? expand_values<Fp16, 1> : expand_values<Fp16, 2>);
  const Prefetch prefetch = Prefetch::of(to_prefetch, share.blocks(call.tokens, call.heads, parts));
  launch(kernel, {prefetch.all_blocks(), kFusedThreads, stream}, ordinary(), call, share.tokens, prefetch);
}

}  // namespace jax_mla
