// The warp that copies the queries, describes the pieces, and tells the core which keys count.
#pragma once

#include "common/copy.cuh"
#include "decode/load/pipeline.cuh"
#include "decode/load/sources.cuh"

namespace jax_mla::decode {

template <class Core>
class QueryLoader {
  static constexpr int kTileKeys = Core::kTileKeys;
  // Sparse calls may find their keys in the L2, and queries that are read once should not push those out.
  static constexpr CachePolicy kPolicy = Core::kSparse ? CachePolicy::EVICT_FIRST : CachePolicy::EVICT_NORMAL;

 public:
  __device__ QueryLoader(const Problem& problem, typename Core::Shared& shared)
      : problem(problem), shared(shared), producer{shared.ring} {}

  __device__ void run(const Share& share) {
    Cut at = share.begin;
    for (int index = 0; !(share.end <= at); ++index) {
      Piece& piece = shared.ring.piece(index);
      const Unit<Core> unit(problem, at.unit);
      const bool opens = at.tile == 0;
      at = describe_piece(piece, problem, unit, at, share.end);
      shared.ring.announce_piece(index);
      // The key warps need not wait for the rest.
      const float scale_log2 = find_scale_log2<Core>(problem);
      if (index == 0) shared.ring.scale_log2 = fmaxf(scale_log2, FLT_MIN);
      piece.invalid = unit.length.invalid | isnan(scale_log2);
      if (Core::kTrimsUnits && opens) check_trimmed_pages(unit, piece);
#pragma unroll 1
      for (int stage = 0; stage < Core::kQueryStages; ++stage, producer.cursor.advance()) {
        producer.await_all();
        if constexpr (Core::kHopper) {
          copy_queries(piece.block, index);
          __syncwarp();
          if (elect_one()) producer.full(0).arrive_expecting(Core::kRows * Core::kKeySlabs * kSlabBytes);
        } else {
          gather_queries(piece.block, stage * Core::kStageRows);
        }
        if constexpr (Core::kParts == 2) producer.publish(1);
      }
#pragma unroll 1
      for (int cache = 0; cache < 1 + Core::kSparse; ++cache) check_keys(piece, cache);
    }
  }

 private:
  // Calls copy(slab, map, coordinates) in one lane.
  template <class Copy>
  __device__ void for_slabs(const RowBlock& block, int begin, int end, Copy copy) const {
    const bool ragged = Core::kMayBeRagged && problem.queries.ragged;
    const int row = warp_uniform(block.first_row +
                                 (ragged ? block.first_token * problem.queries.by_group_heads.value : 0));
    const int kv_head = warp_uniform(block.kv_head), request = warp_uniform(ragged ? 0 : block.request);
    if (!elect_one()) return;
#pragma unroll
    for (int slab = begin; slab < end; ++slab) {
      const bool in_rope = slab >= problem.queries.nope_slabs;
      copy(slab, problem.maps.queries[in_rope],
           int4{(slab - (in_rope ? problem.queries.nope_slabs : 0)) * kSlabColumns, row, kv_head, request});
    }
  }

  // A wrong page spoils all of its request, also the units that leave it out.
  __device__ void check_trimmed_pages(const Unit<Core>& unit, Piece& piece) const {
    const Keys& keys = problem.keys[0];
    const int* pages = keys.table + int64_t{unit.block.request} * keys.table_width;
    const Interval all = unit.request_keys, own = unit.keys[0];
#pragma unroll 1
    for (int side = 0; side < 2; ++side) {
      const Interval left_out =
          side ? Interval{max(own.end, all.begin), all.end} : Interval{all.begin, own.begin};
      if (left_out.end <= left_out.begin) continue;
      const int last = keys.cache.by_page_size.divide(left_out.end - 1).quotient;
#pragma unroll 1
      for (int column = keys.cache.by_page_size.divide(left_out.begin).quotient + lane_index();
           column <= last; column += kWarpThreads) {
        if (static_cast<unsigned>(__ldg(pages + column)) >= keys.cache.pages) piece.invalid = true;
      }
    }
    __syncwarp();
  }

  // Without TMA. Rows past the request's, and columns past `dim`, become zeros.
  __device__ void gather_queries(RowBlock block, int skipped_rows) {
    block.first_row += skipped_rows;
    const int group_heads = problem.queries.by_group_heads.value, vector = lane_index() % kSlabVectors;
    const int matrix =
        (problem.queries.ragged ? 0 : block.request * problem.queries.kv_heads) + block.kv_head;
    const int first_row =
        (matrix * problem.queries.q_len + (problem.queries.ragged ? block.first_token : 0)) * group_heads +
        block.first_row;
#pragma unroll 1
    for (int row = lane_index() / kSlabVectors; row < Core::kStageRows; row += kWarpThreads / kSlabVectors) {
      const int64_t index = first_row + row;
      const auto* nope =
          static_cast<const uint16_t*>(problem.queries.nope) + index * problem.queries.nope_dim;
      const auto* rope = static_cast<const uint16_t*>(problem.queries.rope) +
                         index * (problem.queries.dim - problem.queries.nope_dim) - problem.queries.nope_dim;
#pragma unroll
      for (int slab = 0; slab < Core::kKeySlabs; ++slab) {
        const int column = slab * kSlabColumns + 8 * vector;
        copy_vector_async(shared.query_slab(producer.cursor.stage, slab) + swizzled_offset(row, vector),
                          (column < problem.queries.nope_dim ? nope : rope) + column,
                          problem.queries.has_row(block, row) && column < problem.queries.dim);
      }
    }
    producer.full(0).track_async_copies();
    producer.publish(0);
  }

  __device__ void copy_queries(const RowBlock& block, int piece) {
    const auto copy = [&](int slab, const CUtensorMap& map, int4 at) {
      copy_box(shared.query_slab(producer.cursor.stage, slab), map, at, producer.full(0), kPolicy);
    };
    for_slabs(block, 0, Core::kRegisterSlabs, copy);
    if constexpr (Core::kRegisterSlabs < Core::kKeySlabs) {
      if (piece > 0) {
        for_slabs(block, Core::kRegisterSlabs, Core::kKeySlabs,
                  [](int, const CUtensorMap& map, int4 at) { prefetch_box(map, at, kPolicy); });
        shared.resident_free.wait(~piece & 1);
      }
      for_slabs(block, Core::kRegisterSlabs, Core::kKeySlabs, copy);
    }
  }

  // A DirectConverter looks only one tile ahead, which does not cover a read from memory. Two lanes share a
  // row.
  __device__ void prefetch_row(const PagedCache& cache, const Piece& piece, int slot) const {
    if (slot < 0) return;
    const uint8_t* row = cache.format == Format::kV4 ? cache.body<Format::kV4>(slot, 0)
                                                     : cache.body<Format::k16Bit>(slot, piece.block.kv_head);
    const int last = cache.row_bytes - 1;
#pragma unroll 1
    for (int offset = lane_index() % 2 * kSlabBytes; offset < last + kSlabBytes; offset += 2 * kSlabBytes)
      prefetch_line(row + min(offset, last));
  }

  __device__ void check_keys(Piece& piece, int cache) {
    const int lane = lane_index();
    const TileRange& range = piece.ranges[cache];
    Source<Core> low(problem, piece, cache, lane),
        high(problem, piece, cache, min(kWarpThreads + lane, kTileKeys - 1));
    if constexpr (Core::kSparse) {
      // The key warps look only one tile ahead, which does not cover a read from memory.
      const Keys& keys = problem.keys[cache];
      const int* entries = keys.table + int64_t{piece.block.request} * keys.table_width + range.first_key;
      const int count = min(range.tiles * kTileKeys, range.keys.end - range.first_key);
#pragma unroll 1
      for (int entry = lane * 32; entry < min(count, 4096); entry += 32 * kWarpThreads)
        prefetch_line(entries + entry);
    }
    Source<Core> ahead(problem, piece, cache, kPrefetchTiles * kTileKeys + lane / 2);
#pragma unroll 1
    for (int tiles_left = warp_uniform(range.tiles); tiles_left > 0; --tiles_left) {
      if (!Core::kHopper && problem.keys[cache].cache.format != Format::k16Bit && tiles_left > kPrefetchTiles)
        prefetch_row(problem.keys[cache].cache, piece, ahead.next(kTileKeys));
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

}  // namespace jax_mla::decode
