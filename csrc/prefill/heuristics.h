// Every tuning choice of the prefill kernels. jax_mla/_prefill/cuda.py chooses the backward passes, since
// their results differ.
#pragma once

#include "prefill/params.h"

namespace jax_mla::prefill {

// The kernel's dims, and the rows of its tiles.
struct Tiling {
  int dim, dim_v;
  int own_rows, other_rows;
};

constexpr Tiling tiling_for(int dim, int dim_v, bool backward) {
  if (dim > 192 || dim_v > 128) return {256, 256, backward ? 64 : 128, 64};
  if (dim <= 128 && dim_v <= 64 && !backward) return {128, 64, 128, 128};
  return {dim > 128 ? 192 : 128, 128, 128, backward ? 64 : 128};
}

// What the streamed rows of a section of heads may take of the L2, each half of which keeps its own copy.
constexpr int kL2Budget = 20 << 20;

// Claiming an item and fetching its own rows takes about this many tiles. Claiming earlier would unbalance
// the blocks.
constexpr int kClaimAhead = 3;

}  // namespace jax_mla::prefill
