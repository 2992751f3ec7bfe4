// Synchronisation between the warps of a block or a cluster.
#pragma once

#include <cutlass/arch/barrier.h>

#include <cuda/ptx>

#include "common/warp.cuh"

namespace jax_mla {

// An mbarrier in shared memory. Arrivals take a predicate, since a branch between two wgmma
// instructions would serialise them.
struct Barrier {
  uint64_t state;

  __device__ SharedAddress address() const { return shared_address(&state); }

  __device__ void init(uint32_t arrivals) { cuda::ptx::mbarrier_init(&state, arrivals); }

  __device__ void arrive_if(bool condition) {
    asm volatile(
        "{ .reg .pred p; setp.ne.u32 p, %1, 0; @p mbarrier.arrive.shared.b64 _, [%0]; }" ::"r"(address()),
        "r"(int{condition})
        : "memory");
  }

  // One arrival for a whole warp, once all its lanes are here.
  __device__ void arrive_as_warp() {
    __syncwarp();
    arrive_if(lane_index() == 0);
  }

  // Arrives at this barrier's twin in block `rank` of the cluster.
  __device__ void arrive_in_block_if(int rank, bool condition) {
    asm volatile(
        "{ .reg .pred p; .reg .b32 twin; setp.ne.u32 p, %2, 0; @p mapa.shared::cluster.u32 twin, %0, %1;"
        "  @p mbarrier.arrive.shared::cluster.b64 _, [twin]; }" ::"r"(address()),
        "r"(rank), "r"(int{condition})
        : "memory");
  }

  // Arrives, and holds the phase open until TMA has delivered `bytes`.
  __device__ void arrive_expecting(int bytes) {
    cutlass::arch::ClusterTransactionBarrier::arrive_and_expect_tx(&state, bytes);
  }

  // Holds the phase open until this thread's cp.async copies have landed. Not an arrival.
  __device__ void track_async_copies() {
    asm volatile("cp.async.mbarrier.arrive.shared.b64 [%0];" ::"r"(address()) : "memory");
  }

  // Arrives once this thread's cp.async copies have landed.
  __device__ void arrive_after_async_copies() { cutlass::arch::cpasync_barrier_arrive_noinc(&state); }

  __device__ bool has_completed(int phase) const {
    return cuda::ptx::mbarrier_test_wait_parity(const_cast<uint64_t*>(&state), phase);
  }

  __device__ void wait(int phase) const {
    if constexpr (kCompilesForHopper) {
      asm volatile(
          "{ .reg .pred p; AGAIN: mbarrier.try_wait.parity.shared.b64 p, [%0], %1; @!p bra AGAIN; }" ::"r"(
              address()),
          "r"(phase)
          : "memory");
    } else {
      // Spinning freely would take issue slots from the warps that are being waited for.
      while (!has_completed(phase)) __nanosleep(20);
    }
  }
};

// A position in a ring of buffers, each guarded by barriers whose phase flips once per lap.
template <int kStages>
struct RingCursor {
  int stage = 0;
  int phase = 0;

  __device__ void advance() {
    if (++stage == kStages) {
      stage = 0;
      phase ^= 1;
    }
  }

  // What a producer waits for on an `empty` barrier. On the first lap it counts as complete.
  __device__ int previous_phase() const { return phase ^ 1; }
};

// Named barrier `id` among `threads` threads. Id 0 belongs to __syncthreads.
__device__ inline void sync_threads(int id, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

// Counts towards that barrier without waiting at it.
__device__ inline void signal_threads(int id, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

// Makes ordinary accesses to shared memory visible to wgmma and TMA.
__device__ inline void fence_async_proxy() {
  if constexpr (kCompilesForHopper) cuda::ptx::fence_proxy_async(cuda::ptx::space_shared);
}

// Makes initialised barriers visible to TMA and to the rest of the cluster.
__device__ inline void fence_barrier_init() {
  if constexpr (kCompilesForHopper)
    cuda::ptx::fence_mbarrier_init(cuda::ptx::sem_release, cuda::ptx::scope_cluster);
}

}  // namespace jax_mla
