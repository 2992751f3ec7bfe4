// The named barriers of the decode kernel. 0 belongs to __syncthreads.
#pragma once

namespace jax_mla::decode {

enum NamedBarrier {
  // Narrow core: a tile's partial scores are in shared memory. Wide core: all score warps have read its keys.
  kScoresBarrier = 1,
  // Two, for the halves of a block that merge different units.
  kFirstMergeBarrier = 3,
  // Narrow core, one for each stage: its weights are ready.
  kFirstWeightsBarrier = 5,
  // Narrow core: all roles are done, and may return their registers.
  kRegistersBarrier = 15,
};

}  // namespace jax_mla::decode
