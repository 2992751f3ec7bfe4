// The warps that fill the ring, for either core. Key warps copy 16 keys of every tile each, and one more
// warp copies the queries and describes the pieces.
#pragma once

#include "common/copy.cuh"
#include "latent/paged_source.cuh"
#include "latent/pipeline.cuh"

namespace jax_mla::latent {

template <class Core, class Source = PagedSource>
class Loader {
  using Element = typename Core::Element;
  using Ring = typename Core::Ring;
  static constexpr int kKeysPerWarp = Ring::kKeysPerWarp;
  static constexpr int kChunkColumns = kChunkBytes / sizeof(Element);

 public:
  __device__ Loader(const Problem& problem, typename Core::Shared& shared, int warp)
      : problem(problem), shared(shared), warp(warp) {}

  __device__ void run(const Share& share) {
    if (warp > Ring::kKeyWarps) return;
    if (warp == Ring::kKeyWarps) return load_queries(share);
    for (int index = 0; index < share.pieces(); ++index) {
      bool invalid;
      const Piece piece = make_piece<Core::kTileKeys>(problem, share, index, invalid);
      Source source(problem, piece, piece.first_key + warp * kKeysPerWarp + lane_index() % kKeysPerWarp);
      pass_stage();
      bool& flag = shared.ring.piece(index).invalid[warp];
      flag = invalid;
      const int kv_head = warp_uniform(piece.block.kv_head);
#pragma unroll 1
      for (int tiles_left = warp_uniform(piece.tiles); tiles_left > 0; --tiles_left) {
        load_keys(source.next(Core::kTileKeys), kv_head, flag);
      }
    }
  }

 private:
  __device__ void load_queries(const Share& share) {
    for (int index = 0; index < share.pieces(); ++index) {
      const RowBlock block = problem.row_block(share.begin.unit + index);
#pragma unroll
      for (int part = 0; part < Ring::kParts; ++part) await(part);
      if (elect_one()) {
#pragma unroll
        for (int slab = 0; slab < Core::kKeySlabs; ++slab) {
          const int column = slab * kSlabColumns;
          const bool in_rope = column >= problem.nope_dim;
          copy_box(
              shared.query_slab(cursor.stage, index, slab), problem.query_maps[in_rope],
              {in_rope ? column - problem.nope_dim : column, block.first_row, block.kv_head, block.request},
              full(0));
        }
      }
      bool invalid;
      const Piece piece = make_piece<Core::kTileKeys>(problem, share, index, invalid);
      if (elect_one()) {
        static_cast<Piece&>(shared.ring.piece(index)) = piece;
        full(0).arrive_expecting(Core::kRows * Core::kKeySlabs * kSlabBytes);
        if (Ring::kParts == 2) full(1).arrive_if(true);
      }
      cursor.advance();
#pragma unroll 1
      for (int tile = 0; tile < piece.tiles; ++tile) pass_stage();
    }
  }

  __device__ Barrier& full(int part) const { return shared.ring.full[cursor.stage][part]; }
  __device__ void await(int part) const {
    shared.ring.empty[cursor.stage][part].wait(cursor.previous_phase());
  }

  // A warp takes part even in stages for which it copies nothing. That keeps it within a lap of the others.
  __device__ void pass_stage() {
#pragma unroll
    for (int part = 0; part < Ring::kParts; ++part) {
      await(part);
      __syncwarp();
      full(part).arrive_if(lane_index() == 0);
    }
    cursor.advance();
  }

  // Lane r holds the slot of this warp's row r. Runs of 8 slots go through the copy engine, which takes
  // fewer instructions and can serve both blocks of a cluster with one read. Anything else is gathered.
  __device__ void load_keys(int slot, int kv_head, bool& invalid) {
    const int lane = lane_index();
    const SharedAddress rows =
        shared.stage(cursor.stage) + warp * (kKeysPerWarp / kAtomRows) * Ring::kGroupBytes;
    const int2 runs = {__shfl_sync(kAllLanes, slot, 0), __shfl_sync(kAllLanes, slot, kAtomRows)};
    const int own_run = lane & kAtomRows ? runs.y : runs.x;
    if (__all_sync(kAllLanes, problem.has_cache_maps & (own_run >= 0) & (slot == own_run + lane % kAtomRows)))
        [[likely]] {
      if (Core::kMayPair && problem.geometry.cluster_blocks == 2) {
        copy_run_to_pair(rows + problem.rank() * Ring::kGroupBytes, problem.rank() ? runs.y : runs.x,
                         kv_head);
      } else {
        copy_runs(rows, runs, kv_head);
      }
    } else {
      if (slot == kInvalidSlot) invalid = true;
      gather(rows, slot, kv_head);
    }
    cursor.advance();
  }

  static constexpr __device__ int part_bytes(int part) {
    return kKeysPerWarp * (Core::part_begin(part + 1) - Core::part_begin(part)) * kSlabBytes;
  }

  __device__ void copy_runs(SharedAddress rows, int2 runs, int kv_head) {
#pragma unroll
    for (int part = 0; part < Ring::kParts; ++part) {
      const int slab = Core::part_begin(part);
      await(part);
      if (elect_one()) {
        copy_box(rows + slab * kAtomBytes, problem.cache_maps[part], {0, runs.x, slab, kv_head}, full(part),
                 problem.cache_policy);
        copy_box(rows + slab * kAtomBytes + Ring::kGroupBytes, problem.cache_maps[part],
                 {0, runs.y, slab, kv_head}, full(part), problem.cache_policy);
        full(part).arrive_expecting(part_bytes(part));
      }
    }
  }

  // Each block of the pair copies one of the two runs, for both.
  __device__ void copy_run_to_pair(SharedAddress rows, int run, int kv_head) {
    // A pair consumes keys as fast as memory delivers them, and three stages do not cover the latency. Single
    // blocks saturate memory as it is, and only lose from deeper queues.
    if (elect_one()) {
#pragma unroll
      for (int part = 0; part < Ring::kParts; ++part) {
        prefetch_box(problem.cache_maps[part], {0, run, Core::part_begin(part), kv_head},
                     problem.cache_policy);
      }
    }
#pragma unroll
    for (int part = 0; part < Ring::kParts; ++part) {
      const int slab = Core::part_begin(part);
      await(part);
      if (elect_one()) {
        copy_box_to_pair(rows + slab * kAtomBytes, problem.cache_maps[part], {0, run, slab, kv_head},
                         full(part), problem.cache_policy);
        full(part).arrive_expecting(part_bytes(part));
      }
    }
  }

  // Rows without a slot, and columns past `dim`, become zeros.
  __device__ void gather(SharedAddress rows, int slot, int kv_head) {
    // With 8 lanes on a slab, one instruction covers 4 rows.
    constexpr int kPassRows = kWarpThreads / kSlabChunks, kPasses = kKeysPerWarp / kPassRows;
    const int own_row = lane_index() / kSlabChunks, chunk = lane_index() % kSlabChunks;
    const Element* cache =
        static_cast<const Element*>(problem.cache) + kv_head * problem.row_width + chunk * kChunkColumns;
    int slots[kPasses];
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass)
      slots[pass] = __shfl_sync(kAllLanes, slot, pass * kPassRows + own_row);
#pragma unroll
    for (int part = 0; part < Ring::kParts; ++part) {
      await(part);
#pragma unroll
      for (int pass = 0; pass < kPasses; ++pass) {
        const Element* source = cache + int64_t{slots[pass]} * problem.slot_stride;
        const SharedAddress target =
            rows + swizzled_offset(pass * kPassRows + own_row, chunk, Ring::kGroupBytes);
#pragma unroll
        for (int slab = Core::part_begin(part); slab < Core::part_begin(part + 1); ++slab) {
          const bool in_row =
              slab + 1 < Core::kKeySlabs || slab * kSlabColumns + chunk * kChunkColumns < problem.dim;
          copy_chunk_async(target + slab * kAtomBytes, source + slab * kSlabColumns,
                           slots[pass] >= 0 && in_row);
        }
      }
      full(part).track_async_copies();
      __syncwarp();  // Every lane's copies are tracked before the arrival.
      full(part).arrive_if(lane_index() == 0);
    }
  }

  const Problem& problem;
  typename Core::Shared& shared;
  const int warp;
  typename Ring::Cursor cursor;
};

}  // namespace jax_mla::latent
