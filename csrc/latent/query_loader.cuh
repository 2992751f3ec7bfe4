// The warp that copies the queries, describes the pieces, and tells the core which keys count.
#pragma once

#include "common/copy.cuh"
#include "latent/pipeline.cuh"
#include "latent/sources.cuh"

namespace jax_mla::latent {

template <class Core>
class QueryLoader {
  static constexpr int kTileKeys = Core::kTileKeys;

 public:
  __device__ QueryLoader(const Problem& problem, typename Core::Shared& shared)
      : problem(problem), shared(shared), producer{shared.ring} {}

  __device__ void run(const Share& share) {
    for (int index = 0; index < share.pieces(); ++index) {
      const RowBlock block = problem.row_block(share.begin.unit + index);
      producer.await_all();
      copy_queries(block, index);
      Piece& piece = shared.ring.piece(index);
      piece = make_piece<Core>(problem, share, index, block);
      __syncwarp();
      if (elect_one()) producer.full(0).arrive_expecting(Core::kRows * Core::kKeySlabs * kSlabBytes);
      if constexpr (Core::kParts == 2) producer.publish(1);
      producer.cursor.advance();
#pragma unroll 1
      for (int cache = 0; cache < 1 + Core::kSparse; ++cache) {
        check_keys(problem.keys[cache], block.request,
                   share.stretch<Core>(problem, index, block.request, cache), piece);
      }
    }
  }

 private:
  __device__ void copy_queries(const RowBlock& block, int piece) {
    const auto for_slabs = [&](int begin, int end, auto copy) {
      if (!elect_one()) return;
#pragma unroll
      for (int slab = begin; slab < end; ++slab) {
        const bool in_rope = slab >= problem.nope_slabs;
        copy(slab, problem.query_maps[in_rope],
             int4{(slab - (in_rope ? problem.nope_slabs : 0)) * kSlabColumns, block.first_row, block.kv_head,
                  block.request});
      }
    };
    const auto copy = [&](int slab, const CUtensorMap& map, int4 at) {
      copy_box(shared.query_slab(producer.cursor.stage, slab), map, at, producer.full(0));
    };
    for_slabs(0, Core::kRegisterSlabs, copy);
    if constexpr (Core::kRegisterSlabs < Core::kKeySlabs) {
      if (piece > 0) {
        for_slabs(Core::kRegisterSlabs, Core::kKeySlabs,
                  [](int, const CUtensorMap& map, int4 at) { prefetch_box(map, at); });
        shared.resident_free.wait(~piece & 1);
      }
      for_slabs(Core::kRegisterSlabs, Core::kKeySlabs, copy);
    }
  }

  __device__ void check_keys(const Keys& keys, int request, const Stretch& stretch, Piece& piece) {
    const int lane = lane_index();
    Source<Core::kSparse> low(keys, request, stretch, lane),
        high(keys, request, stretch, min(kWarpThreads + lane, kTileKeys - 1));
    if constexpr (Core::kSparse) {
      // The key warps look only one tile ahead, which does not cover a read from memory.
      const int* entries = keys.table + int64_t{request} * keys.table_width + stretch.first_key;
      const int count = min(stretch.tiles * kTileKeys, stretch.length - stretch.first_key);
#pragma unroll 1
      for (int entry = lane * 32; entry < min(count, 4096); entry += 32 * kWarpThreads)
        prefetch_line(entries + entry);
    }
#pragma unroll 1
    for (int tiles_left = warp_uniform(stretch.tiles); tiles_left > 0; --tiles_left) {
      const int slots[2] = {low.next(kTileKeys), kTileKeys > kWarpThreads ? high.next(kTileKeys) : kNoSlot};
      if constexpr (Core::kSparse) {
        const uint64_t present =
            __ballot_sync(kAllLanes, slots[0] >= 0) | uint64_t{__ballot_sync(kAllLanes, slots[1] >= 0)} << 32;
        producer.await(0);
        shared.ring.present[producer.cursor.stage] = present & Core::Ring::kAllPresent;
      } else if (slots[0] == kInvalidSlot || slots[1] == kInvalidSlot) {
        piece.invalid = true;
      }
      producer.pass_stage();
    }
  }

  const Problem& problem;
  typename Core::Shared& shared;
  Producer<typename Core::Ring> producer;
};

}  // namespace jax_mla::latent
