// Fills stages from a quantised cache where shared memory has no room for raw rows: they wait in registers.
#pragma once

#include "decode/load/key_converter.cuh"

namespace jax_mla::decode {

template <class Core, Format kFormat>
struct DirectConverter : KeyWarp<Core> {
  using Base = KeyWarp<Core>;
  using Base::problem, Base::keys, Base::shared, Base::producer, Base::warp, Base::kv_head;
  using Run = CodedRun<kFormat>;
  static constexpr int kCodedSlabs = KeyConverter<Core, kFormat>::kCodedSlabs;
  static_assert(Core::kTileKeys / Core::kKeyWarps == kAtomRows, "a warp takes one group of each tile");

  // A lane takes 16 columns of each slab of one row.
  struct Group {
    Run runs[kCodedSlabs];
    Fragment tail[2];
  };

  __device__ void run(const Piece& piece, int cache) {
    Source<Core> source(problem, piece, cache, kAtomRows * warp + lane_row());
    const int tiles = warp_uniform(piece.ranges[cache].tiles);
    Group group = load(source.next(Core::kTileKeys));
#pragma unroll 1
    for (int tiles_left = tiles; tiles_left > 0; --tiles_left) {
      const int slot = source.next(Core::kTileKeys);
      const Group next = load(tiles_left > 1 ? slot : kNoSlot);
      store(group);
      group = next;
    }
  }

 private:
  __device__ Group load(int slot) const {
    Group group = {};
    if (slot < 0) return group;
    const uint8_t* body = keys.cache.template body<kFormat>(slot, kv_head);
    const uint8_t* scales = keys.cache.template scales<kFormat>(slot);
    const int first_column = lane_index() % 4 * kRunColumns;
    const float single_scale = keys.cache.single_scale();
#pragma unroll
    for (int slab = 0; slab < kCodedSlabs; ++slab) {
      if (const int column = slab * kSlabColumns + first_column;
          slab + 1 < Core::kKeySlabs || column < problem.queries.dim)
        group.runs[slab] = Run::template load<AlignedWord<kFormat>>(body, scales, column, single_scale);
    }
    if constexpr (kCodedSlabs < Core::kKeySlabs) load_tail<kFormat>(group.tail, body, first_column);
    return group;
  }

  __device__ void store(const Group& group) {
    bool simple = true;
#pragma unroll
    for (const Run& run : group.runs) simple &= run.is_simple();
    producer.await(0);
    if (__all_sync(kAllLanes, simple)) [[likely]] {
      store_decoded(group, [](const Run& run, int half) { return run.decode_simple(half); });
    } else {
      store_decoded(group, [](const Run& run, int half) { return run.decode(half); });
    }
    producer.publish(0);
    producer.cursor.advance();
  }

  template <class Decode>
  __device__ void store_decoded(const Group& group, Decode decode) const {
    const SharedAddress rows = shared.stage(producer.cursor.stage) + warp * Core::Ring::kGroupBytes;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const SharedAddress own = rows + swizzled_offset(lane_row(), lane_column() + half);
#pragma unroll
      for (int slab = 0; slab < Core::kKeySlabs; ++slab) {
        using Element = typename Core::Element;
        const Fragment values = slab < kCodedSlabs ? from_bf16<Element>(decode(group.runs[slab], half))
                                                   : from_tail<Element>(group.tail[half]);
        store_shared(own + slab * kAtomBytes, values.word);
      }
    }
  }
};

}  // namespace jax_mla::decode
