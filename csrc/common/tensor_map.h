#pragma once

#include <cuda.h>

#include <cstdint>
#include <initializer_list>

namespace jax_mla {

struct TensorAxis {
  int64_t size;
  int64_t stride_bytes;  // The first axis must be contiguous.
  int box;               // Extent of one copy along this axis.
};

// Describes an array of 16-bit values to the copy engine, innermost axis first. Boxes land in shared
// memory with the 128-byte swizzle, and whatever lies outside the array reads as zero.
CUtensorMap make_tensor_map(const void* data, std::initializer_list<TensorAxis> axes);

}  // namespace jax_mla
