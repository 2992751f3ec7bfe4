// Asynchronous copies from global to shared memory.
#pragma once

#include <cuda.h>

#include <cute/arch/copy_sm90_desc.hpp>

#include "common/barrier.cuh"

namespace jax_mla {

using CachePolicy = cute::TMA::CacheHintSm90;

// Copies 16 bytes, or writes zeros without touching `source` if not `valid`. It takes no cache policy:
// with one, ptxas 13.0 emits an illegal instruction when part of `target` is warp-uniform.
__device__ inline void copy_vector_async(SharedAddress target, const void* source, bool valid = true) {
  asm volatile(
      "{ .reg .pred skip; setp.eq.u32 skip, %2, 0; cp.async.cg.shared.global [%0], [%1], 16, skip; "
      "}" ::"r"(target),
      "l"(source), "r"(int{valid})
      : "memory");
}

// The same for 4 or 8 bytes.
template <int kBytes>
__device__ inline void copy_bytes_async(SharedAddress target, const void* source, bool valid) {
  asm volatile(
      "{ .reg .pred skip; setp.eq.u32 skip, %2, 0; cp.async.ca.shared.global [%0], [%1], %3, skip; }" ::"r"(
          target),
      "l"(source), "r"(int{valid}), "n"(kBytes)
      : "memory");
}

template <class Value>
__device__ inline void copy_value_async(Value& target, const Value* source, bool valid) {
  copy_bytes_async<sizeof(Value)>(shared_address(&target), source, valid);
}

__device__ inline void commit_copy_group() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits for all but this thread's `kYounger` latest groups of copies.
template <int kYounger>
__device__ inline void wait_for_copy_groups() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kYounger) : "memory");
}

__device__ inline void wait_for_all_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// Copies consecutive bytes to each of a cluster's `blocks`, and counts them on all their barriers.
__device__ inline void copy_bulk_to_cluster(SharedAddress target, const void* source, int bytes,
                                            Barrier& landed, int blocks, CachePolicy policy) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster.L2::cache_hint"
      " [%0], [%1], %2, [%3], %4, %5;" ::"r"(target),
      "l"(source), "r"(bytes), "r"(landed.address()), "h"(static_cast<uint16_t>((1 << blocks) - 1)),
      "l"(static_cast<uint64_t>(policy))
      : "memory");
}

__device__ inline void prefetch_bulk(const void* source, int bytes, CachePolicy policy) {
  asm volatile("cp.async.bulk.prefetch.L2.global.L2::cache_hint [%0], %1, %2;" ::"l"(source), "r"(bytes),
               "l"(static_cast<uint64_t>(policy)));
}

__device__ inline void prefetch_line(const void* source) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(source));
}

__device__ inline void prefetch_to_l1(const void* source) {
  asm volatile("prefetch.global.L1 [%0];" ::"l"(source));
}

__device__ inline void store_shared(SharedAddress target, const uint32_t (&words)[4]) {
  asm volatile("st.shared.v4.b32 [%0], {%1, %2, %3, %4};" ::"r"(target), "r"(words[0]), "r"(words[1]),
               "r"(words[2]), "r"(words[3])
               : "memory");
}

// Stores to another block of the cluster, and counts the bytes on its barrier `landed`.
__device__ inline void store_to_twin(SharedAddress target, const uint32_t (&words)[4], SharedAddress landed) {
  asm volatile(
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 [%0], {%1, %2, %3, %4}, [%5];" ::"r"(
          target),
      "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3]), "r"(landed)
      : "memory");
}

// Copies from this block's shared memory to another's, after a fence_async_proxy.
__device__ inline void copy_to_twin(SharedAddress target, SharedAddress source, int bytes,
                                    SharedAddress landed) {
  asm volatile(
      "cp.async.bulk.shared::cluster.shared::cta.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(
          target),
      "r"(source), "r"(bytes), "r"(landed)
      : "memory");
}

// Copies the box of a rank-4 tensor map that starts at `at`.
__device__ inline void copy_box(SharedAddress target, const CUtensorMap& map, int4 at, Barrier& landed,
                                CachePolicy policy = CachePolicy::EVICT_NORMAL) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1, {%3, %4, %5, %6}], [%2], %7;" ::"r"(target),
      "l"(&map), "r"(landed.address()), "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w),
      "l"(static_cast<uint64_t>(policy))
      : "memory");
}

// The same, delivered to both blocks of a cluster of two, and counted on both their barriers.
__device__ inline void copy_box_to_pair(SharedAddress target, const CUtensorMap& map, int4 at,
                                        Barrier& landed, CachePolicy policy = CachePolicy::EVICT_NORMAL) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
      ".L2::cache_hint [%0], [%1, {%3, %4, %5, %6}], [%2], %8, %7;" ::"r"(target),
      "l"(&map), "r"(landed.address()), "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w),
      "l"(static_cast<uint64_t>(policy)), "h"(uint16_t{0b11})
      : "memory");
}

__device__ inline void prefetch_box(const CUtensorMap& map, int4 at,
                                    CachePolicy policy = CachePolicy::EVICT_NORMAL) {
  asm volatile(
      "cp.async.bulk.prefetch.tensor.4d.L2.global.L2::cache_hint [%0, {%1, %2, %3, %4}], %5;" ::"l"(&map),
      "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w), "l"(static_cast<uint64_t>(policy)));
}

}  // namespace jax_mla
