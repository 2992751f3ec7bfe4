// Host-side basics. Failures are exceptions, which the FFI layer turns into Python errors.
#pragma once

#include <cuda_runtime_api.h>

#include <stdexcept>
#include <string>

namespace jax_mla {

enum class ElementType { kBf16, kFp16, kE4m3 };

inline void check_cuda(cudaError_t status, const char* action) {
  if (status != cudaSuccess) {
    throw std::runtime_error(std::string("CUDA failed while ") + action + ": " + cudaGetErrorString(status));
  }
}

inline int multiprocessor_count() {
  int device, count;
  check_cuda(cudaGetDevice(&device), "finding the current device");
  check_cuda(cudaDeviceGetAttribute(&count, cudaDevAttrMultiProcessorCount, device),
             "counting multiprocessors");
  return count;
}

template <class Integer>
__host__ __device__ constexpr Integer ceil_div(Integer dividend, Integer divisor) {
  return (dividend + divisor - 1) / divisor;
}

}  // namespace jax_mla
