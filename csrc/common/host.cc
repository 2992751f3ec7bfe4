#include "common/host.h"

#include <cxxabi.h>

#include <cstdarg>
#include <cstdio>
#include <cstdlib>

namespace jax_mla {
namespace {

bool prints_choices() {
  const char* value = std::getenv("JAX_MLA_PRINT_CHOICES");
  return value != nullptr && std::string_view(value) == "1";
}

int device_attribute(cudaDeviceAttr attribute) {
  int value;
  check_cuda(cudaDeviceGetAttribute(&value, attribute, current_device()), "querying the device");
  return value;
}

}  // namespace

void Stream::explain(const char* format, ...) const {
  if (!is_dry_run || !prints_choices()) return;
  char line[1024];
  va_list values;
  va_start(values, format);
  std::vsnprintf(line, sizeof(line), format, values);
  va_end(values);
  std::fprintf(stderr, "jax_mla: %s\n", line);
}

void Stream::load(const void* kernel, int blocks, int threads, int shared_bytes) const {
  cudaFuncAttributes attributes;
  check_cuda(cudaFuncGetAttributes(&attributes, kernel), "loading a kernel");
  if (!prints_choices()) return;
  const char* symbol;
  check_cuda(cudaFuncGetName(&symbol, kernel), "naming a kernel");
  char* name = abi::__cxa_demangle(symbol, nullptr, nullptr, nullptr);
  explain("  %d blocks of %d threads, %d registers, %d bytes of shared memory: %s", blocks, threads,
          attributes.numRegs, shared_bytes, name != nullptr ? name : symbol);
  std::free(name);
}

void Stream::fill_bytes(void* target, int value, size_t bytes) const {
  if (!is_dry_run) check_cuda(cudaMemsetAsync(target, value, bytes, handle), "filling an array");
}

int current_device() {
  int device;
  check_cuda(cudaGetDevice(&device), "finding the current device");
  return device;
}

int multiprocessor_count() { return device_attribute(cudaDevAttrMultiProcessorCount); }

bool is_hopper() { return device_attribute(cudaDevAttrComputeCapabilityMajor) == 9; }

void require_hopper() {
  if (is_hopper()) return;
  throw std::runtime_error("this program was lowered for a Hopper GPU, and this one has compute capability " +
                           std::to_string(device_attribute(cudaDevAttrComputeCapabilityMajor)) + "." +
                           std::to_string(device_attribute(cudaDevAttrComputeCapabilityMinor)) +
                           ". Export it on this GPU, or with JAX_MLA_KERNELS=sm80.");
}

}  // namespace jax_mla
