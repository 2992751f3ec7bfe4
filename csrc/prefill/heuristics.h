// Every tuning choice of the prefill kernels. jax_mla/_prefill/cuda.py chooses the backward passes, since
// their results differ.
#pragma once

#include "prefill/params.h"

namespace jax_mla::prefill {

struct Dims {
  int dim, dim_v;
};

// Narrower rows are padded with zeros.
constexpr Dims kernel_dims(int dim, int dim_v, bool backward) {
  if (dim > 192 || dim_v > 128) return {256, 256};
  if (dim <= 128 && dim_v <= 64 && !backward) return {128, 64};
  return {dim > 128 ? 192 : 128, 128};
}

struct Tiling {
  int own_rows, other_rows;
};

constexpr Tiling tiling_for(int dim, int dim_v, bool backward, bool owns_queries, bool hopper) {
  const bool widest = kernel_dims(dim, dim_v, backward).dim == 256;
  if (hopper) return {widest && !owns_queries ? 64 : 128, widest || backward ? 64 : 128};
  // These fit in the 99 KB that some GPUs give a block.
  if (backward) return widest ? Tiling{32, 32} : Tiling{64, 64};
  return {widest ? 64 : 128, 64};
}

// What the streamed rows of a section of heads may take of the L2, each half of which keeps its own copy.
constexpr int kL2Budget = 20 << 20;

// With sharp or rising logits, one move of a softmax reference predicts more. For this many tiles after it,
// Hopper's forward pass finds the maxima first.
constexpr int kWaryTiles = 32;

// On Hopper, claiming an item and fetching its own rows takes about this many tiles. Claiming earlier would
// unbalance the blocks.
constexpr int kClaimAhead = 3;

}  // namespace jax_mla::prefill
