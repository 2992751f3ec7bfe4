// Hands partial results to the workers that merge them, with no barrier between storing and reading.
//
// Each word is its own flag. A block first fills its buffers with a NaN that no arithmetic produces, and a
// merge reads until it finds none. The scratch starts out undefined, so a grid barrier must still follow the
// filling, but a spare warp passes that while the keys are on their way.
#pragma once

#include <cooperative_groups.h>

#include <cuda/atomic>

#include "decode/barriers.cuh"
#include "decode/schedule/piece.cuh"

namespace jax_mla::decode {

constexpr uint32_t kUnwritten = 0xffffffff;

__device__ inline bool is_unwritten(const PartialHeader& header, const Fragment& values) {
  return __vimax3_u32(__vimax3_u32(values.word[0], values.word[1], values.word[2]),
                      __vimax3_u32(values.word[3], __float_as_uint(header.log2_sum_exp),
                                   __float_as_uint(header.scale)),
                      0) == kUnwritten;
}

// These four go to the L2, and may race with each other.
__device__ inline Fragment load_relaxed(const Fragment* source) {
  Fragment f;
  asm volatile("ld.relaxed.gpu.global.v4.b32 {%0, %1, %2, %3}, [%4];"
               : "=r"(f.word[0]), "=r"(f.word[1]), "=r"(f.word[2]), "=r"(f.word[3])
               : "l"(source));
  return f;
}

__device__ inline PartialHeader load_relaxed(const PartialHeader* source) {
  PartialHeader header;
  asm volatile("ld.relaxed.gpu.global.v2.f32 {%0, %1}, [%2];"
               : "=f"(header.log2_sum_exp), "=f"(header.scale)
               : "l"(source));
  return header;
}

__device__ inline void store_relaxed_if(bool condition, Fragment* target, const Fragment& f) {
  asm volatile(
      "{ .reg .pred p; setp.ne.u32 p, %5, 0; @p st.relaxed.gpu.global.v4.b32 [%0], {%1, %2, %3, %4}; }" ::"l"(
          target),
      "r"(f.word[0]), "r"(f.word[1]), "r"(f.word[2]), "r"(f.word[3]), "r"(int{condition}));
}

__device__ inline void store_relaxed_if(bool condition, PartialHeader* target, PartialHeader header) {
  asm volatile(
      "{ .reg .pred p; setp.ne.u32 p, %3, 0; @p st.relaxed.gpu.global.v2.f32 [%0], {%1, %2}; }" ::"l"(target),
      "f"(header.log2_sum_exp), "f"(header.scale), "r"(int{condition}));
}

// Called by a warp.
template <class Core>
__device__ inline void mark_unwritten(const Problem& problem, const Share& share) {
  constexpr int kLines = Core::kRows * Core::kValueSlabs;
#pragma unroll 1
  for (int opened = 0; opened < kPartialsPerBlock; ++opened) {
    if (!share.leaves_partial(opened)) continue;
    const int first_line = partial_buffer(blockIdx.x, opened) * kLines;
    const auto fill = [](void* first, int bytes) {
#pragma unroll 8
      for (int offset = 0; offset < bytes / kVectorBytes; offset += kWarpThreads)
        static_cast<uint4*>(first)[offset + lane_index()] = {kUnwritten, kUnwritten, kUnwritten, kUnwritten};
    };
    static_assert(kLines * sizeof(PartialHeader) % (kWarpThreads * kVectorBytes) == 0);
    fill(problem.partials.headers + first_line, kLines * sizeof(PartialHeader));
    fill(problem.partials.values + first_line * kSlabVectors, kLines * kSlabBytes);
  }
}

// A grid barrier for one warp of each block, on the word that a cooperative launch provides. grid_group's own
// would hold up the whole block. The arrivals add up to the top bit, which leaves the others as they were.
__device__ inline void sync_warp_with_grid(bool waits) {
  __syncwarp();
  if (elect_one()) {
    const cuda::atomic_ref<unsigned, cuda::thread_scope_device> word(
        cooperative_groups::details::get_grid_workspace()->barrier);
    constexpr unsigned kTop = 1u << 31;
    const unsigned before =
        word.fetch_add(blockIdx.x == 0 ? kTop - (gridDim.x - 1) : 1, cuda::memory_order_release);
    while (waits && (word.load(cuda::memory_order_acquire) ^ before) < kTop) {
    }
  }
  __syncwarp();
}

}  // namespace jax_mla::decode
