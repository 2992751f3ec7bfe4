// Writes accumulators to global memory in whole cache lines.
#pragma once

#include <cute/arch/copy_sm90_tma.hpp>

#include "common/barrier.cuh"
#include "common/fragment.cuh"

namespace jax_mla {

// A predicated store. The compiler would branch, and so keep apart the work on either side.
__device__ inline void store_if(bool condition, void* target, uint4 bytes) {
  asm volatile(
      "{ .reg .pred p; setp.ne.u32 p, %5, 0; @p st.global.v4.b32 [%0], {%1, %2, %3, %4}; }" ::"l"(target),
      "r"(bytes.x), "r"(bytes.y), "r"(bytes.z), "r"(bytes.w), "r"(int{condition}));
}

// Zeros unless `condition`.
__device__ inline Fragment load_if(bool condition, const Fragment* source) {
  Fragment f = {};
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %5, 0; @p ld.global.cg.v4.b32 {%0, %1, %2, %3}, [%4]; }"
               : "+r"(f.word[0]), "+r"(f.word[1]), "+r"(f.word[2]), "+r"(f.word[3])
               : "l"(source), "r"(int{condition}));
  return f;
}

// The 128 bytes at `line` become undefined.
__device__ inline void discard_line(void* line) {
  asm volatile("discard.global.L2 [%0], 128;" ::"l"(line) : "memory");
}

// Adds atomically, without waiting for the old value.
__device__ inline void add_atomically(float4* target, float4 four) {
  asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(target), "f"(four.x), "f"(four.y),
               "f"(four.z), "f"(four.w));
}

__device__ inline void add_atomically(float* target, float value) {
  asm volatile("red.global.add.f32 [%0], %1;" ::"l"(target), "f"(value));
}

// One warp's scratch for turning fragments into rows.
struct alignas(kSlabBytes) StagingAtom {
  uint4 vectors[kAtomBytes / kVectorBytes];
};

// Rounds a warp's accumulator and calls store(row, slab, vector, bytes), with 8 neighbouring lanes on each
// line. For each half, `factors` scales this thread's row, and `rows` is the label that `store` gets for it.
template <class Element, int kFloats, class Store>
__device__ inline void store_rows(const float (&values)[kFloats], const float (&factors)[2],
                                  const int (&rows)[2], StagingAtom& staging, Store store) {
  constexpr int kSlabFloats = kSlabColumns / 2;
  const int lane = lane_index();
  const int vector = lane % kSlabVectors;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    // Read back, a line takes 8 lanes, so two passes cover the half.
    int line_rows[2];
#pragma unroll
    for (int pass = 0; pass < 2; ++pass) {
      line_rows[pass] = __shfl_sync(kAllLanes, rows[half], 4 * (4 * pass + lane / kSlabVectors));
    }
#pragma unroll
    for (int slab = 0; slab < kFloats / kSlabFloats; ++slab) {
#pragma unroll
      for (int part = 0; part < 2; ++part) {
        Fragment vectors;
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const float* pair = &values[slab * kSlabFloats + 4 * (4 * part + i) + 2 * half];
          vectors.word[i] = pack<Element>(pair[0] * factors[half], pair[1] * factors[half]);
        }
        store_matrices(
            shared_address(&staging) + swizzled_offset(lane % kAtomRows, 4 * part + lane / kAtomRows),
            vectors);
      }
      __syncwarp();
      uint4 bytes[2];
#pragma unroll
      for (int pass = 0; pass < 2; ++pass) {
        bytes[pass] = staging.vectors[swizzled_offset(4 * pass + lane / kSlabVectors, vector) / kVectorBytes];
      }
      __syncwarp();
#pragma unroll
      for (int pass = 0; pass < 2; ++pass) store(line_rows[pass], slab, vector, bytes[pass]);
    }
  }
}

}  // namespace jax_mla
