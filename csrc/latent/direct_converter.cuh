// Fills stages from a quantised cache where shared memory has no room for raw rows: they wait in registers.
#pragma once

#include "latent/key_converter.cuh"

namespace jax_mla::latent {

template <class Core, Format kFormat>
struct DirectConverter : KeyWarp<Core> {
  using Base = KeyWarp<Core>;
  using Base::problem, Base::keys, Base::shared, Base::producer, Base::warp, Base::kv_head;
  using Run = CodedRun<kFormat>;
  static constexpr int kCodedSlabs = KeyConverter<Core, kFormat>::kCodedSlabs;
  static_assert(Core::kTileKeys / Core::kKeyWarps == 2 * kAtomRows,
                "one group loads while the other is decoded");

  // A lane takes 16 columns of each slab of one row.
  struct Group {
    Run runs[kCodedSlabs];
    Fragment tail[2];
  };

  __device__ void run(const Piece& piece, int cache) {
    Source<Core> source(problem, piece, cache, 2 * kAtomRows * warp + lane_index() % kAtomRows);
    Group upper = load(source.next(kAtomRows));
#pragma unroll 1
    for (int tiles_left = warp_uniform(piece.stretches[cache].tiles); tiles_left > 0; --tiles_left) {
      const Group lower = load(source.next(Core::kTileKeys - kAtomRows));
      producer.await(0);
      store(upper, 2 * warp);
      const int slot = source.next(kAtomRows);
      upper = load(tiles_left > 1 ? slot : kNoSlot);
      store(lower, 2 * warp + 1);
      producer.publish(0);
      producer.cursor.advance();
    }
  }

 private:
  __device__ Group load(int slot) const {
    Group group = {};
    if (slot < 0) return group;
    const uint8_t* body = keys.cache.template body<kFormat>(slot, kv_head);
    const uint8_t* scales = keys.cache.template scales<kFormat>(slot);
    const int first_column = lane_index() / kAtomRows * kRunColumns;
    const float single_scale = keys.cache.single_scale();
#pragma unroll
    for (int slab = 0; slab < kCodedSlabs; ++slab) {
      if (const int column = slab * kSlabColumns + first_column;
          slab + 1 < Core::kKeySlabs || column < problem.dim)
        group.runs[slab] = Run::template load<Vector<kFormat>>(body, scales, column, single_scale);
    }
    if constexpr (kCodedSlabs < Core::kKeySlabs) load_tail<kFormat>(group.tail, body, first_column);
    return group;
  }

  __device__ void store(const Group& group, int index) const {
    const SharedAddress rows = shared.stage(producer.cursor.stage) + index * Core::Ring::kGroupBytes;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const SharedAddress own =
          rows + swizzled_offset(lane_index() % kAtomRows, lane_index() / kAtomRows * 2 + half);
#pragma unroll
      for (int slab = 0; slab < Core::kKeySlabs; ++slab) {
        const Fragment values = slab < kCodedSlabs ? group.runs[slab].decode(half) : group.tail[half];
        store_shared(own + slab * kAtomBytes, from_bf16<typename Core::Element>(values).word);
      }
    }
  }
};

}  // namespace jax_mla::latent
