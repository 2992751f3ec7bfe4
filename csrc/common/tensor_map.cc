#include "common/tensor_map.h"

#include <cudaTypedefs.h>

#include "common/host.h"

namespace jax_mla {
namespace {

// TMA makes dummy accesses for boxes that are out of bounds. With this bit of a map set, it may spread
// them over 128 KiB, so the bit must be clear for a smaller array, whatever the driver chose.
constexpr uint64_t kSpreadsOutOfBounds = 1 << 21, kSpreadBytes = 128 << 10;

// Linking the driver directly would stop the module from importing on machines without one.
PFN_cuTensorMapEncodeTiled_v12000 find_encoder() {
  void* function;
  check_cuda(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000, cudaEnableDefault),
             "looking up cuTensorMapEncodeTiled");
  return reinterpret_cast<PFN_cuTensorMapEncodeTiled_v12000>(function);
}

}  // namespace

CUtensorMap make_tensor_map(const void* data, std::initializer_list<TensorAxis> axes) {
  static const auto encode = find_encoder();
  constexpr int kMaxRank = 5;
  cuuint64_t sizes[kMaxRank], strides[kMaxRank];
  cuuint32_t box[kMaxRank], steps[kMaxRank];
  int rank = 0;
  uint64_t last_offset = 0;
  for (const TensorAxis& axis : axes) {
    last_offset += static_cast<uint64_t>(axis.size - 1) * axis.stride_bytes;
    sizes[rank] = axis.size;
    strides[rank] = axis.stride_bytes;
    box[rank] = axis.box;
    steps[rank++] = 1;
  }
  // A swizzle is as wide as the box, which may be half a slab.
  const auto swizzle = box[0] == kSlabColumns / 2 ? CU_TENSOR_MAP_SWIZZLE_64B : CU_TENSOR_MAP_SWIZZLE_128B;
  CUtensorMap map;
  const CUresult status = encode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT16, rank, const_cast<void*>(data), sizes,
                                 strides + 1, box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle,
                                 CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status != CUDA_SUCCESS) {
    throw std::runtime_error("cuTensorMapEncodeTiled failed with CUresult " + std::to_string(status));
  }
  if (last_offset < kSpreadBytes) map.opaque[1] &= ~kSpreadsOutOfBounds;
  return map;
}

}  // namespace jax_mla
