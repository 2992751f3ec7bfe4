// Tensor maps, and the layout in which TMA delivers their boxes.
#pragma once

#include <cuda.h>

#include <cstdint>
#include <initializer_list>

namespace jax_mla {

// The 128-byte swizzle, on which TMA and wgmma agree. A *slab* is 64 columns of 16-bit values: 128 bytes, or
// 8 *vectors* of 16 bytes. An *atom* is 8 rows of one slab, in which vector v of row r is stored at position
// v ^ r.
constexpr int kSlabColumns = 64;
constexpr int kSlabBytes = 128;
constexpr int kVectorBytes = 16;
constexpr int kSlabVectors = kSlabBytes / kVectorBytes;
constexpr int kAtomRows = 8;
constexpr int kAtomBytes = kAtomRows * kSlabBytes;

struct TensorAxis {
  int64_t size;
  int64_t stride_bytes;  // The first axis must be contiguous.
  int box;               // Extent of one copy along this axis.
};

// Describes an array of 16-bit values to TMA, innermost axis first. Boxes land in shared
// memory with the 128-byte swizzle, and whatever lies outside the array reads as zero.
CUtensorMap make_tensor_map(const void* data, std::initializer_list<TensorAxis> axes);

}  // namespace jax_mla
