// The named barriers of the decode kernel. 0 belongs to __syncthreads.
#pragma once

namespace jax_mla::decode {

enum NamedBarrier {
  // Narrow core: a tile's partial scores are in shared memory. Wide core: all score warps have read its keys.
  kScoresBarrier = 1,
  // Narrow core: the buffers are marked as unwritten, so partial results may be stored.
  kMarkedBarrier = 2,
  // Narrow core, one for each stage: its weights are ready.
  kFirstWeightsBarrier = 3,
  // Narrow core: all roles are done, and may return their registers.
  kRegistersBarrier = 15,
};

}  // namespace jax_mla::decode
