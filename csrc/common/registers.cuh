// Moves registers between the warpgroups of a block.
#pragma once

#include <cutlass/arch/reg_reconfig.h>

#include "common/barrier.cuh"

namespace jax_mla {

// What each thread has at launch, in a block that fills the multiprocessor.
__device__ constexpr int even_registers(int threads) { return 65536 / threads / 8 * 8; }

// Growing blocks until another warpgroup has shrunk.
template <int kFrom, int kTo>
__device__ inline void resize_registers() {
  if constexpr (kTo > kFrom) cutlass::arch::warpgroup_reg_alloc<kTo>();
  if constexpr (kTo < kFrom) cutlass::arch::warpgroup_reg_dealloc<kTo>();
}

// Gives a warpgroup `kRegisters` for the length of a scope. Every warpgroup of the block opens one, and
// they all leave together, through the named barrier `kBarrier`.
template <int kThreads, int kRegisters, int kBarrier>
struct RegisterAllowance {
  static constexpr int kEven = even_registers(kThreads);

  __device__ RegisterAllowance() { resize_registers<kEven, kRegisters>(); }

  __device__ ~RegisterAllowance() {
    // A warpgroup that grew back early could take registers that another is still waiting for.
    __syncwarp();
    sync_threads(kBarrier, kThreads);
    resize_registers<kRegisters, kEven>();
  }
};

}  // namespace jax_mla
