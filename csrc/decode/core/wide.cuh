// The wide core: 64 query rows with warpgroup products.
//
// A 64 x 512 f32 output takes half of a multiprocessor's registers, so two *value* warpgroups hold half of
// its columns each, and do nothing else. A third, the *score* warpgroup, keeps most of the queries in its
// registers. That makes room for a third stage, and spares shared memory its largest stream of reads.
#pragma once

#include "common/registers.cuh"
#include "common/wgmma.cuh"
#include "decode/barriers.cuh"
#include "decode/core/epilogue.cuh"
#include "decode/core/wide_values.cuh"
#include "decode/load/loader.cuh"

namespace jax_mla::decode {

template <class Shape>
struct WideLayout {
  static constexpr int kTileKeys = kWideTileKeys;
  static constexpr int kKeyWarps = 3, kQueryStages = 1;
  // The slab after the values is free once the scores exist, and then carries the weights.
  static constexpr int kWeightSlab = Shape::kFp8 ? Shape::kValueSlabs / 2 : Shape::kValueSlabs;
  static constexpr int kStageSlabs = kWeightSlab + 1;
  static constexpr int kStages = kStageSlabs > 5 ? 3 : 5;
  // Halves of the values are freed and refilled separately, which hides a third of a copy's latency.
  static constexpr int kParts = 2;
  static constexpr __device__ int part_begin(int part) {
    return part == 0   ? 0
           : part == 1 ? wide_first_part(Shape::kKeySlabs, Shape::kValueSlabs, Shape::kFp8)
                       : Shape::kKeySlabs;
  }
};

template <class Shape>
struct WideCore : Shape, WideLayout<Shape> {
  using Element = typename Shape::Element;
  using Layout = WideLayout<Shape>;
  using Ring = Pipeline<Layout>;
  using Layout::kStages, Layout::kTileKeys, Layout::kWeightSlab, Layout::part_begin;
  using Shape::kFp8, Shape::kKeySlabs, Shape::kValueSlabs;

  static constexpr int kRows = kWideRows, kStageRows = kRows;
  static constexpr int kMaxClusterBlocks = 2;
  static constexpr bool kUsesWgmma = true;
  // A grid barrier is quicker than a second launch, but it needs a cooperative launch, and Nsight Compute
  // cannot profile one that has clusters.
  static constexpr bool kMergesInKernel = false;
  static constexpr int kThreads = 4 * kWarpgroupThreads;
  static constexpr int kValueWarps = 8;
  static constexpr int kKeySteps = kTileKeys / 16;

  // The queries' first slabs pass through one stage into registers. The rest stay in shared memory.
  static constexpr int kRegisterSlabs = Ring::kStageBytes / (kRows * kSlabBytes);

  // One for each segment that can be in the ring, and one more if they are read after its last stage is
  // freed.
  static constexpr int kTotalCopies = (kStages + 1) / 2 + kFp8;

  struct Shared {
    alignas(kAtomBytes) uint8_t stages[kStages][Ring::kStageBytes];
    uint8_t resident_queries[kKeySlabs - kRegisterSlabs][kRows * kSlabBytes];
    std::conditional_t<kFp8, TransposeScratch[kValueWarps], RawRows<Layout::kKeyWarps, 2>> raw;
    StagingAtom staging[kValueWarps];
    // Indexed by a thread's pair of rows.
    float2 rescale[kStages][kRows / 2];
    RowTotal totals[kTotalCopies][kRows / 2][2];
    Ring ring;
    Barrier weights_ready[kStages];
    Barrier resident_free;

    __device__ void init(const Problem& problem) {
      ring.init(kValueWarps * problem.schedule.geometry.cluster_blocks);
      for (Barrier& barrier : weights_ready) barrier.init(kWarpgroupThreads / kWarpThreads);
      resident_free.init(kWarpgroupThreads / kWarpThreads);
    }
    __device__ SharedAddress stage(int index) const { return shared_address(stages[index]); }
    __device__ SharedAddress query_slab(int index, int slab) const {
      if (slab < kRegisterSlabs) return stage(index) + slab * kRows * kSlabBytes;
      return shared_address(resident_queries[slab - kRegisterSlabs]);
    }
    __device__ auto& totals_of(unsigned result, int row_pair) {
      return totals[result % kTotalCopies][row_pair];
    }
  };

  static __device__ __forceinline__ void run(const Problem& problem, Shared& shared, const Share& share) {
    constexpr int kEven = even_registers(kThreads), kValue = kFp8 ? 176 : 160, kScore = kFp8 ? 120 : 152,
                  kLoad = 40;
    const int warp = warp_index();
    if (!share.has_work()) return;
    if (warp < kValueWarps) {
      resize_registers<kEven, kValue>();
      if constexpr (kFp8) {
        Fp8Values<WideCore>::run(problem, shared, warp);
      } else {
        accumulate_values<WideCore>(problem, shared, warp);
      }
    } else if (warp < kValueWarps + 4) {
      resize_registers<kEven, kScore>();
      compute_weights(problem, shared, warp % 4);
    } else {
      resize_registers<kEven, kLoad>();
      run_loader<WideCore>(problem, shared, share, warp % 4);
    }
  }

 private:
  using Key = std::conditional_t<kFp8, E4m3, Element>;
  // More of FP8 queries fits the registers than one stage holds.
  static constexpr int kHeldSlabs = kFp8 ? std::min(kKeySlabs, 4) : kRegisterSlabs;
  using QueryRegisters = Fragment[kHeldSlabs][4];
  static constexpr __device__ int steps_in(int slab) {
    return std::min(4, (Shape::kKeyBytes - slab * kSlabBytes) / 32);
  }
  using Scores = float[kTileKeys / 2];
  using Weights = Fragment[kKeySteps];

  static __device__ void compute_weights(const Problem& problem, Shared& shared, int warp) {
    const int lane = lane_index();
    const int row_pair = 8 * warp + lane_row();
    Ring& ring = shared.ring;
    typename Ring::Cursor cursor;
    for (int index = 0, results = 0;; ++index) {
      // Only the first part has data, but no part may be released before every loader has passed it.
      for (const Barrier& barrier : ring.full[cursor.stage]) barrier.wait(cursor.phase);
      QueryRegisters queries;
      take_queries(queries, problem, shared, cursor.stage, warp);
      int previous_stage = cursor.stage;
      cursor.advance();

      const auto& piece = ring.piece(index);
      const Interval seen_by_all = {warp_uniform(piece.seen_by_all.begin),
                                    warp_uniform(piece.seen_by_all.end)};
      const float scale_log2 = __int_as_float(warp_uniform(__float_as_int(ring.scale_log2)));
      for_segments<WideCore>(piece, [&](int, int first_key, int end_key) {
        OnlineSoftmax softmax;
        LargestScores largest;
        // A tile's weights are announced only when most of the next tile's scores have been issued. The value
        // product then fills the tensor cores during that tile's softmax, instead of competing with its
        // scores.
        bool owes_signal = false, landed = false;
        for (int key = first_key; key < end_key; key += kTileKeys) {
          if (!landed) {
            // A converter cannot start on a stage before it is free, so holding one back would only stall it.
            if (problem.loads.converts) {
              shared.weights_ready[previous_stage].arrive_if(owes_signal);
              owes_signal = false;
            }
            ring.full[cursor.stage][0].wait(cursor.phase);
          }

          const uint64_t present = Shape::kSparse ? ring.present[cursor.stage] : 0;
          Scores scores;
          const auto keys = summed_over_columns(shared.stage(cursor.stage), Ring::kGroupBytes);
          const auto resident = summed_over_columns(shared_address(shared.resident_queries));
          // Gathered rows come through the generic proxy, and wgmma reads through the async one.
          fence_async_proxy();
          cute::warpgroup_arrive();
#pragma unroll
          for (int slab = 0; slab < kKeySlabs; ++slab) {
            if (slab == part_begin(1) - 1) landed = ring.full[cursor.stage][1].has_completed(cursor.phase);
            if (slab == part_begin(1)) {
              wgmma_commit();
              if (!landed) ring.full[cursor.stage][1].wait(cursor.phase);
              fence_async_proxy();
              cute::warpgroup_arrive();
            }
            if (slab == (kFp8 ? 0 : kKeySlabs - 2))
              shared.weights_ready[previous_stage].arrive_if(owes_signal);
#pragma unroll
            for (int step = 0; step < steps_in(slab); ++step) {
              const auto right = keys + (slab * kAtomBytes + 32 * step);
              if (slab < kHeldSlabs) {
                wgmma<Key>(scores, queries[slab][step], right, slab + step > 0);
              } else {
                wgmma<Key>(scores, resident + ((slab - kRegisterSlabs) * kRows * kSlabBytes + 32 * step),
                           right);
              }
            }
          }
          wgmma_commit();
          const bool needs_mask =
              Shape::kSparse ? present != Ring::kAllPresent : !seen_by_all.covers(key, kTileKeys);
          TileMask mask;
          if (!Shape::kSparse && needs_mask) [[unlikely]]
            mask.find<WideCore>(problem, piece, 16 * warp, key);
          wgmma_wait(scores);

          if (needs_mask) [[unlikely]] {
            Shape::kSparse ? mask_absent(scores, ring.present[cursor.stage]) : mask.apply(scores);
          }
          if constexpr (Shape::kSparse) largest.update(problem, scores);
          previous_stage = cursor.stage;
          cursor.advance();
          // Asked now, so that the answer arrives during the softmax.
          landed = ring.full[cursor.stage][0].has_completed(cursor.phase);
          Weights weights;
          shared.rescale[previous_stage][row_pair] =
              softmax.attempt_or_update<Element>(scores, weights, scale_log2, key == first_key);
          store_weights(weights, shared.stage(previous_stage), warp);
          owes_signal = lane == 0;
        }

        shared.resident_free.arrive_if(
            lane == 0 &&
            (!Shape::kInvariant || end_key == piece.ranges[0].first_key + piece.tiles * kTileKeys));
        if constexpr (Shape::kSparse) largest.store(problem, piece, scale_log2, 16 * warp);
        if (piece.invalid) softmax.invalidate();
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          shared.totals_of(results, row_pair)[half] = softmax.total(half);
        }
        __syncwarp();
        shared.weights_ready[previous_stage].arrive_if(lane == 0);
        ++results;
      });
      if (warp_uniform(piece.is_last)) return;
    }
  }

  static __device__ void take_queries(QueryRegisters& queries, const Problem& problem, Shared& shared,
                                      int stage, int warp) {
    const int lane = lane_index();
#pragma unroll
    for (int slab = 0; slab < kHeldSlabs; ++slab) {
#pragma unroll
      for (int step = 0; step < steps_in(slab); ++step) {
        queries[slab][step] =
            load_matrices(shared.query_slab(stage, slab) + fragment_offset(16 * warp, step));
      }
    }
    __syncwarp();
    // The value warps skip this stage, so each score warp stands in for two of them, for both parts.
    shared.ring.empty[stage][lane % 2].arrive_in_block_if(
        lane / 4, lane / 4 < problem.schedule.geometry.cluster_blocks);
    shared.weights_ready[stage].arrive_if(lane == 0);
  }

  // Each group of 8 keys gets its weights, for all 64 rows, in its own last atom, without a swizzle.
  static __device__ void store_weights(const Weights& weights, SharedAddress stage, int warp) {
    // They overwrite keys that a slower warp may still be multiplying.
    sync_threads(kScoresBarrier, kWarpgroupThreads);
    const int lane = lane_index();
    const SharedAddress row = stage + kWeightSlab * kAtomBytes + lane / 16 * Ring::kGroupBytes +
                              (16 * warp + lane % 16) * kVectorBytes;
#pragma unroll
    for (int step = 0; step < kKeySteps; ++step) {
      store_matrices(row + 2 * step * Ring::kGroupBytes, weights[step]);
    }
    __syncwarp();
  }
};

}  // namespace jax_mla::decode
