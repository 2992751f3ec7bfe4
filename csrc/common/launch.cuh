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

struct NoShared {};

struct Grid {
  int blocks, threads;
  cudaStream_t stream;
};

inline cudaLaunchAttribute ordinary() { return {.id = cudaLaunchAttributeIgnore}; }

inline cudaLaunchAttribute cooperative() {
  return {.id = cudaLaunchAttributeCooperative, .val = {.cooperative = 1}};
}

inline cudaLaunchAttribute in_clusters_of(unsigned blocks) {
  if (blocks == 1) return ordinary();
  return {.id = cudaLaunchAttributeClusterDimension, .val = {.clusterDim = {blocks, 1, 1}}};
}

// The kernel may start early, and calls cudaGridDependencySynchronize before it reads what came before.
inline cudaLaunchAttribute overlapping_previous() {
  return {.id = cudaLaunchAttributeProgrammaticStreamSerialization,
          .val = {.programmaticStreamSerializationAllowed = 1}};
}

template <class Shared = NoShared, class... Arguments>
void launch(void (*kernel)(Arguments...), const Grid& grid, cudaLaunchAttribute manner,
            const Arguments&... arguments) {
  constexpr int kSharedBytes = std::is_empty_v<Shared> ? 0 : sizeof(Shared);
  static_assert(kSharedBytes <= 227 * 1024, "more shared memory than a Hopper block can have");
  if constexpr (kSharedBytes > 0) {
    check_cuda(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, kSharedBytes),
               "reserving shared memory");
  }
  const cudaLaunchConfig_t config{.gridDim = grid.blocks,
                                  .blockDim = grid.threads,
                                  .dynamicSmemBytes = kSharedBytes,
                                  .stream = grid.stream,
                                  .attrs = &manner,
                                  .numAttrs = manner.id != cudaLaunchAttributeIgnore};
  check_cuda(cudaLaunchKernelEx(&config, kernel, arguments...), "launching a kernel");
}

}  // namespace jax_mla
