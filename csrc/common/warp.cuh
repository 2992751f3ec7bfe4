// Thread positions, and addresses in shared memory.
#pragma once

#include <cstdint>
#include <cuda/ptx>
#include <cute/arch/cluster_sm90.hpp>

namespace jax_mla {

// Whether this file is being compiled for Hopper. If not, it is for Ampere and every GPU since.
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 900
constexpr bool kCompilesForHopper = false;
#else
constexpr bool kCompilesForHopper = true;
#endif

constexpr int kWarpThreads = 32;
constexpr int kWarpgroupThreads = 128;
constexpr unsigned kAllLanes = 0xffffffffu;

// Shared memory is addressed with 32 bits, which halves the registers that a pointer takes.
using SharedAddress = uint32_t;

__device__ inline SharedAddress shared_address(const void* pointer) {
  return __cvta_generic_to_shared(pointer);
}

// Tells the compiler that all lanes hold the same value, so that it can use uniform registers.
__device__ inline int warp_uniform(int value) { return __shfl_sync(kAllLanes, value, 0); }

// These two read the registers afresh. Given threadIdx.x, ptxas keeps one copy alive across all the roles of
// a kernel, and spills it.
__device__ inline unsigned thread_index() {
  unsigned thread;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(thread));
  return thread;
}

__device__ inline int lane_index() {
  const unsigned lane = cuda::ptx::get_sreg_laneid();
  __builtin_assume(lane < kWarpThreads);
  return lane;
}

__device__ inline int warp_index() { return warp_uniform(threadIdx.x / kWarpThreads); }

// True in one lane, always the same. Unlike a test of the lane's index, it leaves the warp's values uniform.
__device__ inline bool elect_one() {
  if constexpr (kCompilesForHopper) return cute::elect_one_sync();
  return lane_index() == 0;
}

// Given a run of conditional expressions around shuffles, the compiler branches, and shuffles while diverged.
__device__ inline float select(bool condition, float yes, float no) {
  float chosen;
  asm("{ .reg .pred p; setp.ne.u32 p, %3, 0; selp.f32 %0, %1, %2, p; }"
      : "=f"(chosen)
      : "f"(yes), "f"(no), "r"(int{condition}));
  return chosen;
}

template <class Integer>
__device__ inline Integer warp_inclusive_sum(Integer value) {
#pragma unroll
  for (int distance = 1; distance < kWarpThreads; distance *= 2) {
    const Integer earlier = __shfl_up_sync(kAllLanes, value, distance);
    if (lane_index() >= distance) value += earlier;
  }
  return value;
}

// One instruction, on floats recoded so that they order as integers.
__device__ inline float warp_max(float value) {
  const auto recode = [](int bits) { return bits ^ (bits >> 31 & 0x7fffffff); };
  return __int_as_float(recode(__reduce_max_sync(kAllLanes, recode(__float_as_int(value)))));
}

}  // namespace jax_mla
