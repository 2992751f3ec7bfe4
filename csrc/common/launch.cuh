// Launching kernels, and the shared memory that they ask for.
#pragma once

#include <cstdint>
#include <type_traits>

#include "common/host.h"

namespace jax_mla {

template <class Shared>
__device__ inline Shared& dynamic_shared() {
  extern __shared__ __align__(1024) uint8_t bytes[];
  return *reinterpret_cast<Shared*>(bytes);
}

// The same, with the address found once. Recomputed in branches, it can stop counting as uniform for ptxas,
// and so can every loop that depends on what is read through it.
template <class Shared>
__device__ inline Shared& pinned_dynamic_shared() {
  uint32_t address = __cvta_generic_to_shared(&dynamic_shared<Shared>());
  asm volatile("" : "+r"(address));
  return *static_cast<Shared*>(__cvta_shared_to_generic(address));
}

struct NoShared {};

struct Grid {
  int blocks, threads;
  Stream stream;
};

inline cudaLaunchAttribute ordinary() { return {.id = cudaLaunchAttributeIgnore}; }

inline cudaLaunchAttribute cooperative() {
  return {.id = cudaLaunchAttributeCooperative, .val = {.cooperative = 1}};
}

inline cudaLaunchAttribute in_clusters_of(unsigned blocks) {
  if (blocks == 1) return ordinary();
  return {.id = cudaLaunchAttributeClusterDimension, .val = {.clusterDim = {blocks, 1, 1}}};
}

// Programmatic dependent launch: this *secondary* kernel may start while the *primary* one before it runs,
// and calls cudaGridDependencySynchronize before it reads what that wrote.
inline cudaLaunchAttribute with_pdl() {
  return {.id = cudaLaunchAttributeProgrammaticStreamSerialization,
          .val = {.programmaticStreamSerializationAllowed = 1}};
}

template <class... Arguments>
void allow_shared_bytes(void (*kernel)(Arguments...), int bytes) {
  check_cuda(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, bytes),
             "reserving shared memory");
}

// How many blocks of a kernel the device can run at once.
template <class Shared, class... Arguments>
int resident_blocks(void (*kernel)(Arguments...), int threads) {
  allow_shared_bytes(kernel, sizeof(Shared));
  int blocks;
  check_cuda(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&blocks, kernel, threads, sizeof(Shared)),
             "sizing a grid");
  return blocks * multiprocessor_count();
}

struct SharedBytes {
  int now;
  int ever;  // The limit belongs to the kernel, which other threads may be launching too.
};

template <class... Arguments>
void launch_with_shared(void (*kernel)(Arguments...), const Grid& grid, cudaLaunchAttribute manner,
                        SharedBytes shared, const Arguments&... arguments) {
  if (grid.stream.is_dry_run)
    return grid.stream.load(reinterpret_cast<const void*>(kernel), grid.blocks, grid.threads, shared.now);
  if (shared.ever > 0) allow_shared_bytes(kernel, shared.ever);
  const cudaLaunchConfig_t config{.gridDim = grid.blocks,
                                  .blockDim = grid.threads,
                                  .dynamicSmemBytes = size_t(shared.now),
                                  .stream = grid.stream.handle,
                                  .attrs = &manner,
                                  .numAttrs = manner.id != cudaLaunchAttributeIgnore};
  check_cuda(cudaLaunchKernelEx(&config, kernel, arguments...), "launching a kernel");
}

template <class Shared = NoShared, class... Arguments>
void launch(void (*kernel)(Arguments...), const Grid& grid, cudaLaunchAttribute manner,
            const Arguments&... arguments) {
  constexpr int kSharedBytes = std::is_empty_v<Shared> ? 0 : sizeof(Shared);
  static_assert(kSharedBytes <= 227 * 1024, "more shared memory than a Hopper block can have");
  launch_with_shared(kernel, grid, manner, {kSharedBytes, kSharedBytes}, arguments...);
}

}  // namespace jax_mla
