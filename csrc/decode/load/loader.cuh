// The warps that fill the ring, for either core.
#pragma once

#include "decode/load/direct_converter.cuh"
#include "decode/load/key_copier.cuh"
#include "decode/load/query_loader.cuh"

namespace jax_mla::decode {

// Overlaps the read of the table with the description of the first piece. Trimmed units start elsewhere.
template <class Core>
__device__ inline void prefetch_first_entries(const Problem& problem, Cut begin) {
  if (Core::kTrimsUnits && problem.schedule.trimmed) return;
  const Keys& keys = problem.keys[0];
  const int key = begin.tile * Core::kTileKeys + 2 * lane_index();
  const int column = Core::kSparse ? key : keys.cache.by_page_size.divide(key).quotient;
  const int request = problem.schedule.by_batch.divide(begin.unit).remainder;
  if (column < keys.table_width) prefetch_to_l1(keys.table + int64_t{request} * keys.table_width + column);
}

template <class Core>
__device__ inline void run_loader(const Problem& problem, typename Core::Shared& shared, const Share& share,
                                  int warp) {
  if (!share.has_work()) return;
  if (warp == Core::kKeyWarps) return QueryLoader<Core>(problem, shared).run(share);

  Producer<typename Core::Ring> producer{shared.ring};
  prefetch_first_entries<Core>(problem, share.begin);
  for (int index = 0;; ++index) {
    for (int stage = 0; stage < Core::kQueryStages; ++stage) producer.pass_stage();
    const Piece& piece = shared.ring.await_piece(index);
    const bool is_last = piece.is_last;
    const int kv_head = Core::kSparse ? 0 : warp_uniform(piece.block.kv_head);
#pragma unroll 1
    for (int cache = 0; cache < 1 + Core::kSparse; ++cache) {
      const Keys& keys = problem.keys[cache];
      const KeyWarp<Core> key_warp = {problem, keys, shared, producer, warp, kv_head};
      if (Core::kFp8 || keys.cache.format == Format::k16Bit) {
        KeyCopier<Core>{key_warp}.run(piece, cache);
      } else if constexpr (!Core::kFp8) {
        with_format<Core::kDim>(keys.cache.format, [&](auto format) {
          std::conditional_t<Core::kHopper, KeyConverter<Core, format.value>,
                             DirectConverter<Core, format.value>>{key_warp}
              .run(piece, cache);
        });
      }
    }
    if (warp_uniform(is_last)) return;
  }
}

}  // namespace jax_mla::decode
