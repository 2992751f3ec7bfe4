// Fills stages from a cache whose rows the core takes as they are. A warp copies one or two groups of 8 keys.
#pragma once

#include "common/copy.cuh"
#include "decode/load/pipeline.cuh"
#include "decode/load/sources.cuh"

namespace jax_mla::decode {

template <class Core>
struct KeyCopier : KeyWarp<Core> {
  using Base = KeyWarp<Core>;
  using Base::problem, Base::keys, Base::shared, Base::producer, Base::warp, Base::kv_head;
  using Ring = typename Core::Ring;
  static constexpr int kKeys = Core::kTileKeys / Core::kKeyWarps, kGroups = kKeys / kAtomRows;

  // Runs of 8 slots go through TMA, which takes fewer instructions and can serve both blocks of a
  // cluster with one read. Anything else is gathered.
  __device__ void run(const Piece& piece, int cache) {
    const int lane = lane_index();
    Source<Core> source(problem, piece, cache, warp * kKeys + lane % kKeys);
#pragma unroll 1
    for (int tiles_left = warp_uniform(piece.ranges[cache].tiles); tiles_left > 0;
         --tiles_left, producer.cursor.advance()) {
      const int slot = source.next(Core::kTileKeys);
      const SharedAddress rows = shared.stage(producer.cursor.stage) + warp * kGroups * Ring::kGroupBytes;
      if constexpr (Core::kHopper && !Core::kSparse) {
        const int runs[2] = {__shfl_sync(kAllLanes, slot, 0),
                             __shfl_sync(kAllLanes, slot, kKeys - kAtomRows)};
        const int own_run = lane & kAtomRows ? runs[1] : runs[0];
        if (__all_sync(kAllLanes, problem.loads.has_cache_maps & (own_run >= 0) &
                                      (slot == own_run + lane % kAtomRows))) [[likely]] {
          if (problem.schedule.template is_paired<Core>()) {
            copy_run_to_pair(rows + problem.schedule.rank() * Ring::kGroupBytes,
                             problem.schedule.rank() ? runs[1] : runs[0]);
          } else {
            copy_runs(rows, runs);
          }
          continue;
        }
      }
      gather(rows, slot);
    }
  }

 private:
  static constexpr __device__ int part_bytes(int part) {
    return kKeys * (Core::part_begin(part + 1) - Core::part_begin(part)) * kSlabBytes;
  }

  __device__ void copy_runs(SharedAddress rows, const int (&runs)[2]) {
#pragma unroll
    for (int part = 0; part < Ring::kParts; ++part) {
      producer.await(part);
      if (elect_one()) {
#pragma unroll
        for (int group = 0; group < kGroups; ++group) {
          copy_box(rows + Core::part_begin(part) * kAtomBytes + group * Ring::kGroupBytes,
                   problem.maps.cache[part], {0, runs[group], 0, kv_head}, producer.full(part),
                   problem.loads.cache_policy);
        }
        producer.full(part).arrive_expecting(part_bytes(part));
      }
    }
  }

  // Each block of the pair copies one of the two runs, for both.
  __device__ void copy_run_to_pair(SharedAddress rows, int run) {
    const int4 at = {0, run, 0, kv_head};
    // A pair consumes 16-bit keys as fast as memory delivers them, and three stages do not cover the latency.
    // Single blocks saturate memory as it is, and only lose from deeper queues.
    if (!Core::kFp8 && elect_one()) {
#pragma unroll
      for (int part = 0; part < Ring::kParts; ++part)
        prefetch_box(problem.maps.cache[part], at, problem.loads.cache_policy);
    }
#pragma unroll
    for (int part = 0; part < Ring::kParts; ++part) {
      producer.await(part);
      if (elect_one()) {
        copy_box_to_pair(rows + Core::part_begin(part) * kAtomBytes, problem.maps.cache[part], at,
                         producer.full(part), problem.loads.cache_policy);
        producer.full(part).arrive_expecting(part_bytes(part));
      }
    }
  }

  // Lane r holds the slot of this warp's row r. Rows without a slot, and columns past `dim`, become zeros.
  __device__ void gather(SharedAddress rows, int slot) {
    // With 8 lanes on a slab, one instruction covers 4 rows.
    constexpr int kPassRows = kWarpThreads / kSlabVectors, kPasses = kKeys / kPassRows;
    const int own_row = lane_index() / kSlabVectors, vector = lane_index() % kSlabVectors;
    int slots[kPasses];
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass)
      slots[pass] = __shfl_sync(kAllLanes, slot, pass * kPassRows + own_row);
#pragma unroll
    for (int part = 0; part < Ring::kParts; ++part) {
      producer.await(part);
#pragma unroll
      for (int pass = 0; pass < kPasses; ++pass) {
        const uint8_t* source = keys.cache.body<Format::k16Bit>(slots[pass], kv_head) + vector * kVectorBytes;
        const SharedAddress target =
            rows + swizzled_offset(pass * kPassRows + own_row, vector, Ring::kGroupBytes);
#pragma unroll
        for (int slab = Core::part_begin(part); slab < Core::part_begin(part + 1); ++slab) {
          const bool in_row = slab + 1 < Core::kKeySlabs ||
                              slab * kSlabBytes + vector * kVectorBytes < problem.loads.key_bytes;
          copy_vector_async(target + slab * kAtomBytes, source + slab * kSlabBytes,
                            slots[pass] >= 0 && in_row);
        }
      }
      producer.full(part).track_async_copies();
      producer.publish(part);
    }
  }
};

}  // namespace jax_mla::decode
