// Host-side basics. Failures are exceptions, which the FFI layer turns into Python errors.
#pragma once

#include <cuda_runtime_api.h>

#include <stdexcept>
#include <string>
#include <string_view>

namespace jax_mla {

enum class ElementType { kBf16, kFp16, kE4m3 };

inline void check_cuda(cudaError_t status, const char* action) {
  if (status != cudaSuccess) {
    throw std::runtime_error(std::string("CUDA failed while ") + action + ": " + cudaGetErrorString(status));
  }
}

// Where a call's work goes.
//
// CUDA loads a kernel at its first launch, which waits for the device, and so can deadlock with a collective
// that is running. Each call therefore has a dry run before its program starts, in which launches only load.
struct Stream {
  cudaStream_t handle;
  bool is_dry_run;

  // Prints a line in the dry run, if JAX_MLA_PRINT_CHOICES is 1.
  [[gnu::format(printf, 2, 3)]] void explain(const char* format, ...) const;
  void load(const void* kernel, int blocks, int threads, int shared_bytes) const;
  void fill_bytes(void* target, int value, size_t bytes) const;
};

int current_device();
int multiprocessor_count();

bool is_hopper();
// Throws on any other GPU. Only a program that was lowered elsewhere gets that far.
void require_hopper();

// The index of `name` among an enum's `names`.
template <class Enum>
Enum enum_named(std::string_view name, std::initializer_list<std::string_view> names) {
  for (const std::string_view& candidate : names) {
    if (candidate == name) return static_cast<Enum>(&candidate - names.begin());
  }
  throw std::invalid_argument("the kernels know nothing named " + std::string(name));
}

template <class Integer>
__host__ __device__ constexpr Integer ceil_div(Integer dividend, Integer divisor) {
  return (dividend + divisor - 1) / divisor;
}

}  // namespace jax_mla
