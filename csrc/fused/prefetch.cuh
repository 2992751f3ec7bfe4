// A small launch leaves the memory idle, so further blocks bring a later kernel's weights into the L2.
#pragma once

#include "common/copy.cuh"
#include "fused/heuristics.h"
#include "fused/params.h"

namespace jax_mla {

// Takes the start of each of an array's slabs. A product that is split along its rows then gains in all
// parts.
struct Prefetch {
  static constexpr int kSlabs = 16, kSlabBlocks = 8, kSlabPieces = kSlabBlocks * kWarpThreads,
                       kLineBytes = 128;

  const uint8_t* data;
  int64_t slab_bytes;
  int piece_bytes, first_block;

  static Prefetch of(Bytes array, int working_blocks) {
    const int64_t slab_bytes = array.size() / (kSlabs * kLineBytes) * kLineBytes;
    const int taken = std::min<int64_t>(slab_bytes, prefetched_bytes(working_blocks) / kSlabs);
    return {array.data(), slab_bytes, taken / (kSlabPieces * kLineBytes) * kLineBytes, working_blocks};
  }

  int all_blocks() const { return first_block + (piece_bytes > 0 ? kSlabs * kSlabBlocks : 0); }

  __device__ bool owns_block() const { return blockIdx.x >= first_block; }

  __device__ void run() const {
    const int block = blockIdx.x - first_block;
    if (threadIdx.x >= kWarpThreads) return;
    const uint8_t* piece = data + block / kSlabBlocks * slab_bytes +
                           (threadIdx.x * kSlabBlocks + block % kSlabBlocks) * piece_bytes;
    if constexpr (kCompilesForHopper) prefetch_bulk(piece, piece_bytes, CachePolicy::EVICT_NORMAL);
  }
};

}  // namespace jax_mla
