// FP8 products sum only along the rows of their operands, so a tile of values is transposed where it lies.
#pragma once

#include "prefill/tile.cuh"

namespace jax_mla::prefill::sm90 {

constexpr int kTransposingWarps = 2;

// A slab of 128 keys by 128 codes is 8 by 8 squares. Those at (i, i ^ d) and (i ^ d, i) trade places, and a
// half of the warp gives the addresses of each.
//
// Within a square, the keys come out in the order in which a thread holds its weights: two neighbours, and
// then the two that lie 8 further on.
__device__ inline void transpose_slab(SharedAddress slab, int warp) {
  constexpr int kDown = 16 * kSlabBytes, kAcross = kVectorBytes, kDiagonal = kDown + kAcross;
  // Read afresh, or the addresses of all pairs would be kept, for which this warpgroup has no registers.
  const unsigned lane = thread_index() % kWarpThreads;
  const int source_row = swizzled_offset(lane % 16, 0), source_step = lane < 16 ? kAcross : kDown;
  // `ldmatrix` transposes pairs of codes, so a lane gets two columns. The upper lanes take the odd one first,
  // which spreads the rows of a stored matrix over all banks.
  const int target_row = swizzled_offset(lane % 8 * 2 + (lane / 4 ^ lane / 8) % 2, 0);
  const uint32_t first = lane < 16 ? 0x6420 : 0x7531, second = first ^ 0x1111;
  const auto separated = [&](const Fragment& f) -> Fragment {
    return {{cuda::ptx::prmt(f.word[0], f.word[1], first), cuda::ptx::prmt(f.word[0], f.word[1], second),
             cuda::ptx::prmt(f.word[2], f.word[3], first), cuda::ptx::prmt(f.word[2], f.word[3], second)}};
  };
#pragma unroll
  for (int d = 0; d < 8; ++d) {
    // A pair's squares differ in the highest bit of d. The warps differ in another bit of i, and a warp's two
    // pairs in the third. On the diagonal, a pair is two neighbours, which stay.
    const int i = warp * (d < 4 ? 4 : 2) * kDiagonal, next = (d < 2 ? 2 : 1) * kDiagonal;
    const int along = lane / 16 * kDiagonal;
    const int source = source_row ^ i ^ (d ? d * source_step : along);
    const int target = target_row ^ i ^ (d ? d * source_step ^ d * kDiagonal : along);
    const Fragment pairs[2] = {load_matrices_transposed(slab + source),
                               load_matrices_transposed(slab + (source ^ next))};
    store_matrices(slab + target, separated(pairs[0]));
    store_matrices(slab + (target ^ next), separated(pairs[1]));
  }
}

}  // namespace jax_mla::prefill::sm90
