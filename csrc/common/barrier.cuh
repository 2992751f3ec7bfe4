// Synchronisation between the warps of a block or a cluster.
#pragma once

#include "common/warp.cuh"

namespace jax_mla {

// An mbarrier in shared memory. Arrivals take a predicate, since a branch between two wgmma
// instructions would serialise them.
struct Barrier {
  uint64_t state;

  __device__ SharedAddress address() const { return shared_address(&state); }

  __device__ void init(int arrivals) {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(address()), "r"(arrivals) : "memory");
  }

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
    asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(address()), "r"(bytes) : "memory");
  }

  // Holds the phase open until this thread's cp.async copies have landed. Not an arrival.
  __device__ void track_async_copies() {
    asm volatile("cp.async.mbarrier.arrive.shared.b64 [%0];" ::"r"(address()) : "memory");
  }

  // Arrives once this thread's cp.async copies have landed.
  __device__ void arrive_after_async_copies() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(address()) : "memory");
  }

  __device__ bool has_completed(int phase) const {
    int done;
    asm volatile("{ .reg .pred p; mbarrier.test_wait.parity.shared.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
                 : "=r"(done)
                 : "r"(address()), "r"(phase)
                 : "memory");
    return done;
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
__device__ inline void fence_async_proxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// Makes initialised barriers visible to TMA and to the rest of the cluster.
__device__ inline void fence_barrier_init() {
  if constexpr (kCompilesForHopper) asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

}  // namespace jax_mla
