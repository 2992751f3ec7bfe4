// The warps that fill the ring, for either core.
#pragma once

#include "latent/key_converter.cuh"
#include "latent/key_copier.cuh"
#include "latent/query_loader.cuh"

namespace jax_mla::latent {

template <class Core>
__device__ inline void run_loader(const Problem& problem, typename Core::Shared& shared, const Share& share,
                                  int warp) {
  if (warp > Core::kKeyWarps) return;
  if (warp == Core::kKeyWarps) return QueryLoader<Core>(problem, shared).run(share);

  Producer<typename Core::Ring> producer{shared.ring};
  for (int index = 0; index < share.pieces(); ++index) {
    const RowBlock block = problem.row_block(share.begin.unit + index);
    producer.pass_stage();
#pragma unroll 1
    for (int cache = 0; cache < 1 + Core::kSparse; ++cache) {
      const Keys& keys = problem.keys[cache];
      const Stretch stretch = share.stretch<Core>(problem, index, block.request, cache);
      if (Core::kFp8 || keys.cache.format == Format::k16Bit) {
        KeyCopier<Core>{problem, keys, shared, producer, warp, block.kv_head}.run(block.request, stretch);
      } else if constexpr (!Core::kFp8) {
        with_format<Core::kDim>(keys.cache.format, [&](auto format) {
          KeyConverter<Core, format.value>{problem, keys, shared, producer, warp, block.kv_head}.run(
              block.request, stretch);
        });
      }
    }
  }
}

}  // namespace jax_mla::latent
