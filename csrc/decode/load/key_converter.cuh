// Fills stages from a quantised cache.
//
// A warp works on groups of 8 keys. It fetches their bytes a few groups ahead into a ring of its own, and
// decodes them from there. The blocks of a pair each take half of the groups, and write them to both.
#pragma once

#include "common/copy.cuh"
#include "decode/load/pipeline.cuh"
#include "decode/load/sources.cuh"

namespace jax_mla::decode {

template <class Core, Format kFormat>
struct KeyConverter : KeyWarp<Core> {
  using Base = KeyWarp<Core>;
  using Base::problem, Base::keys, Base::shared, Base::producer, Base::warp, Base::kv_head;
  using Ring = typename Core::Ring;
  using Run = CodedRun<kFormat>;
  static constexpr RowLayout kLayout = layout_of(kFormat);
  static constexpr bool kIsPlain = kFormat == Format::kFp8;
  static constexpr int kBodyBytes = kIsPlain ? Core::kDim : kLayout.body_bytes;
  static constexpr int kCodedSlabs = (kIsPlain ? Core::kDim : kLayout.coded_columns) / kSlabColumns;

  __device__ void run(const Piece& piece, int cache) {
    if (problem.schedule.template is_paired<Core>()) return run<(Core::kMaxClusterBlocks > 1)>(piece, cache);
    run<false>(piece, cache);
  }

 private:
  template <bool kPaired>
  __device__ void run(const Piece& piece, int cache) {
    constexpr int kDepth = decltype(shared.raw)::kDepth;
    constexpr int kGroupStep = Core::kKeyWarps * (kPaired ? 2 : 1);
    constexpr int kTileGroups = Core::kTileKeys / kAtomRows / kGroupStep;
    const int first_group = kPaired ? 2 * warp + problem.schedule.rank() : warp;
    const float single_scale = kIsPlain ? keys.cache.single_scale() : 0.f;
    // One lookup covers four groups. Loads return in order, so each one waits for the rows asked for before
    // it.
    constexpr int kAtOnce = kWarpThreads / kAtomRows;
    Source<Core> source(
        problem, piece, cache,
        (first_group + lane_index() / kAtomRows * kGroupStep) * kAtomRows + lane_index() % kAtomRows);
    int slots = 0;
    const int groups = warp_uniform(piece.ranges[cache].tiles) * kTileGroups;

#pragma unroll 1
    for (int step = -kDepth; step < groups; ++step) {
      auto& raw = shared.raw.bytes[warp][static_cast<unsigned>(step + kDepth) % kDepth];
      if (step >= 0) {
        const int in_tile = static_cast<unsigned>(step) % kTileGroups;
        if (in_tile == 0) producer.await(0);
        wait_for_copy_groups<kDepth - 1>();
        __syncwarp();
        const int group = first_group + in_tile * kGroupStep;
        const SharedAddress rows = shared.stage(producer.cursor.stage) + group * Ring::kGroupBytes;
        convert<kPaired>(raw[lane_index() % kAtomRows], rows, single_scale);
        if (!kPaired && in_tile == kTileGroups - 1) publish();
        __syncwarp();
      }
      if (const unsigned ahead = step + kDepth; ahead < groups) {
        if (ahead % kAtOnce == 0) slots = source.next(kAtOnce * kGroupStep * kAtomRows);
        fetch(shared_address(raw), slots, ahead % kAtOnce * kAtomRows);
      }
      commit_copy_group();
    }
  }

  // Lane `first_lane + r` holds the slot of row r. A row without one becomes zeros, scales included.
  __device__ void fetch(SharedAddress raw, int slots, int first_lane) const {
#pragma unroll
    for (int pass = 0; pass < 2; ++pass) {
      const int row = 4 * pass + lane_index() / kSlabVectors;
      const int row_slot = __shfl_sync(kAllLanes, slots, first_lane + row);
      // Every other row starts halfway through a sector. Unless lanes pair up on sectors, each is read twice.
      constexpr bool kStraddles = kBodyBytes % 32 != 0;
      const int vector = lane_index() % kSlabVectors - (kStraddles ? row_slot & 1 : 0);
      const uint8_t* source = keys.cache.body<kFormat>(max(row_slot, 0), kv_head) + vector * kVectorBytes;
      const SharedAddress target = raw + row * kLargestPackedRow + vector * kVectorBytes;
      const auto for_vectors = [&](auto copy) {
#pragma unroll
        for (int offset = 0; offset < kBodyBytes; offset += kSlabBytes) {
          const bool is_last = offset + kSlabBytes >= kBodyBytes;
          const bool in_row = !is_last || !kIsPlain || offset + vector * kVectorBytes < problem.queries.dim;
          if ((offset > 0 || vector >= 0) && (!is_last || offset + vector * kVectorBytes < kBodyBytes))
            copy(offset, row_slot >= 0 && in_row);
        }
      };
      if (kLayout.trailer_bytes > 0 && keys.cache.page_size % 2 == 1) [[unlikely]] {
        // Such pages are only 8-byte aligned.
        for_vectors([&](int offset, bool valid) {
          copy_bytes_async<8>(target + offset, source + offset, valid);
          copy_bytes_async<8>(target + offset + 8, source + offset + 8, valid);
        });
      } else {
        for_vectors(
            [&](int offset, bool valid) { copy_vector_async(target + offset, source + offset, valid); });
      }
    }
    if constexpr (kLayout.trailer_bytes > 0) {
      if (const unsigned row = lane_index() - first_lane; row < kAtomRows) {
        copy_bytes_async<kLayout.trailer_bytes>(raw + row * kLargestPackedRow + kBodyBytes,
                                                keys.cache.scales<kFormat>(max(slots, 0)), slots >= 0);
      }
    }
  }

  // A lane takes 16 columns of each slab of one row.
  template <bool kPaired>
  __device__ void convert(const uint8_t* row, SharedAddress group, float single_scale) {
    const int quarter = lane_index() / kAtomRows;
    const SharedAddress own[2] = {group + swizzled_offset(lane_index() % kAtomRows, 2 * quarter),
                                  group + swizzled_offset(lane_index() % kAtomRows, 2 * quarter + 1)};
    // Addresses in the two blocks differ by a constant.
    const SharedAddress to_twin =
        kPaired ? cute::set_block_rank(group, problem.schedule.rank() ^ 1) - group : 0;
    const auto store = [&](int slab, int half, Fragment values) {
      using Element = typename Core::Element;
      values = slab < kCodedSlabs ? from_bf16<Element>(values) : from_tail<Element>(values);
      store_shared(own[half] + slab * kAtomBytes, values.word);
      // The core overwrites this slab with weights, maybe before a copy from it would have finished.
      if (kPaired && slab >= Core::kValueSlabs) {
        store_to_twin(own[half] + to_twin + slab * kAtomBytes, values.word,
                      producer.full(1).address() + to_twin);
      }
    };
    const auto load = [&](int slab) {
      return Run::template load<uint4>(row, row + kLayout.scale_offset,
                                       slab * kSlabColumns + quarter * kRunColumns, single_scale);
    };

    Run next = load(0);
#pragma unroll
    for (int slab = 0; slab < kCodedSlabs; ++slab) {
      const Run run = next;
      if (Ring::kParts == 2 && slab == Core::part_begin(1)) producer.await(1);
      if (slab + 1 < kCodedSlabs) next = load(slab + 1);
      store(slab, 0, run.decode(0));
      store(slab, 1, run.decode(1));
      if (kPaired && slab + 1 == Core::part_begin(1)) send(group, to_twin, 0);
    }
    if constexpr (kCodedSlabs < Core::kKeySlabs) {
      const Fragment* tail = reinterpret_cast<const Fragment*>(row + kLayout.tail_offset) + 2 * quarter;
      const Fragment halves[2] = {tail[0], tail[1]};
      store(kCodedSlabs, 0, halves[0]);
      store(kCodedSlabs, 1, halves[1]);
    }
    if constexpr (kPaired) {
      send(group, to_twin, 1);
      producer.cursor.advance();
    }
  }

  __device__ void send(SharedAddress group, SharedAddress to_twin, int part) const {
    const int first = Core::part_begin(part), end = Core::part_begin(part + 1);
    const SharedAddress source = group + first * kAtomBytes;
    fence_async_proxy();
    __syncwarp();
    if (elect_one()) {
      copy_to_twin(source + to_twin, source, (min(end, Core::kValueSlabs) - first) * kAtomBytes,
                   producer.full(part).address() + to_twin);
      producer.full(part).arrive_expecting((end - first) * kAtomBytes);
    }
  }

  __device__ void publish() {
    if constexpr (Core::kUsesWgmma) fence_async_proxy();
#pragma unroll
    for (int part = 0; part < Ring::kParts; ++part) producer.publish(part);
    producer.cursor.advance();
  }
};

}  // namespace jax_mla::decode
