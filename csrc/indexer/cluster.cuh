// The blocks that share a row of scores. Other GPUs have no clusters, and there a block takes a whole row.
#pragma once

#include <cooperative_groups.h>

#include "common/warp.cuh"

namespace jax_mla::indexer {

struct Cluster {
#if __CUDA_ARCH__ >= 900
  using Group = cooperative_groups::cluster_group;
  static __device__ int blocks() { return Group::num_blocks(); }
  static __device__ int rank() { return Group::block_rank(); }

  // Orders only shared memory. The usual barrier also waits for global memory, which takes much longer.
  static __device__ void sync() {
    if (blocks() == 1) return __syncthreads();
    asm volatile("fence.release.sync_restrict::shared::cta.cluster;" ::: "memory");
    cute::cluster_arrive_relaxed();
    cute::cluster_wait();
  }

  template <class Value>
  static __device__ const Value& in_block(int rank, const Value& own) {
    return *Group::map_shared_rank(&own, rank);
  }
#else
  static __device__ int blocks() { return 1; }
  static __device__ int rank() { return 0; }
  static __device__ void sync() { __syncthreads(); }

  template <class Value>
  static __device__ const Value& in_block(int, const Value& own) {
    return own;
  }
#endif
};

}  // namespace jax_mla::indexer
