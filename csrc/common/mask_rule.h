// Masks by position. Causal, window and chunk masks together leave each position one interval of others.
#pragma once

#include <cuda_runtime_api.h>

namespace jax_mla {

struct Interval {
  int begin, end;

  __device__ bool covers(int first, int count) const { return begin <= first && first + count <= end; }
};

struct MaskRule {
  static constexpr int kUnbounded = (1 << 30) - 1;

  int before, after;  // How far a position sees in each direction.
  int chunk;          // Zero for none.
};

}  // namespace jax_mla
