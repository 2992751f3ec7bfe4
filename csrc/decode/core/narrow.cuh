// The narrow core: 16 or 32 query rows with warp-level products, for calls bound by memory or latency.
//
// A tile passes through three roles. Four *score* warps each multiply a quarter of every slab, so that they
// hold the queries once between them and read each key once. A *weight* warp adds up the quarters and does
// the softmax. Four *value* warps accumulate a quarter of the columns each.
#pragma once

#include "common/registers.cuh"
#include "decode/barriers.cuh"
#include "decode/core/epilogue.cuh"
#include "decode/load/loader.cuh"

namespace jax_mla::decode {

template <class Shape>
struct NarrowLayout {
  static constexpr int kTileKeys = narrow_tile_keys(Shape::kHopper);
  static constexpr int kStageSlabs = Shape::kKeySlabs;
  // Enough to saturate memory. With more in flight, multiprocessors get unequal shares and finish apart.
  // Some other GPUs give a block only 99 KB.
  static constexpr int kStages = Shape::kHopper ? (kStageSlabs > 5 ? 3 : 5) : (kStageSlabs > 5 ? 4 : 6);
  static constexpr int kQueryStages = 32 / kTileKeys;
  static constexpr int kParts = 1;
  static constexpr int kKeyWarps = kTileKeys / kAtomRows;
  static constexpr __device__ int part_begin(int part) { return part * Shape::kKeySlabs; }
};

// A row tile is 16 rows.
template <class Shape, int kRowTiles>
struct NarrowCore : Shape, NarrowLayout<Shape> {
  using Element = typename Shape::Element;
  using Layout = NarrowLayout<Shape>;
  using Ring = Pipeline<Layout>;
  using Layout::kQueryStages, Layout::kStages, Layout::kTileKeys;
  using Shape::kHopper, Shape::kKeySlabs, Shape::kValueSlabs;

  static constexpr int kRows = 16 * kRowTiles;
  static constexpr int kMaxClusterBlocks = 1;
  static constexpr bool kUsesWgmma = false, kMergesInKernel = true;
  static constexpr int kRoleWarps = 4;
  static constexpr int kWeightWarps =
      kHopper ? kRowTiles : 1;  // They follow the loaders, where there is room.
  static constexpr int kThreads = (3 + kHopper) * kWarpgroupThreads;
  static constexpr int kRegisterSlabs = kKeySlabs;
  static constexpr int kStageRows = std::min(kRows, kTileKeys);
  static constexpr int kKeyGroups = kTileKeys / kAtomRows, kKeySteps = kTileKeys / 16;
  static constexpr int kOwnSlabs = kValueSlabs / kRoleWarps;

  // What the value warps need of a tile, for 16 rows.
  struct Handoff {
    Fragment weights[kKeySteps][kWarpThreads];
    float2 rescale[8];
    RowTotal totals[8][2];  // After a segment's last tile.
  };

  struct Shared {
    alignas(kAtomBytes) uint8_t stages[kStages][Ring::kStageBytes];
    // Two copies: the next tile's are written while these are read.
    float4 score_parts[2][kRowTiles][kRoleWarps][kKeyGroups][kWarpThreads];
    StagingAtom staging[kRoleWarps];
    Handoff handoffs[kStages][kRowTiles];
    std::conditional_t<kHopper, RawRows<Layout::kKeyWarps, 3>, char> raw;
    Ring ring;
    PendingMerge merge;

    __device__ void init(const Problem&) { ring.init(kRoleWarps); }
    __device__ SharedAddress stage(int index) const { return shared_address(stages[index]); }
    __device__ SharedAddress query_slab(int index, int slab) const {
      return stage(index) + slab * kStageRows * kSlabBytes;
    }
  };

  static __device__ __forceinline__ void run(const Problem& problem, Shared& shared, const Share& share) {
    static_assert(kHopper || sizeof(Shared) <= 99 * 1024, "too much shared memory for Ada");
    // Only Hopper can move registers between warps.
    constexpr bool kMoves = kHopper && kRowTiles == 2;
    constexpr int kEven = even_registers(kThreads);
    const int warp = warp_index();
    if (warp < kRoleWarps) {
      const RegisterAllowance<kThreads, kMoves ? 184 : kEven, kRegistersBarrier> registers;
      if (share.has_work()) accumulate_values(problem, shared, warp);
    } else if (warp < 2 * kRoleWarps) {
      const RegisterAllowance<kThreads, kMoves ? 136 : kEven, kRegistersBarrier> registers;
      if (share.has_work()) compute_scores(problem, shared, warp - kRoleWarps);
    } else {
      const RegisterAllowance<kThreads, kMoves ? 96 : kEven, kRegistersBarrier> registers;
      if (const int spare = warp - 2 * kRoleWarps - Layout::kKeyWarps - 1; spare < 0) {
        run_loader<NarrowCore>(problem, shared, share, warp - 2 * kRoleWarps);
      } else if (spare < kWeightWarps && share.has_work()) {
        compute_weights(problem, shared, kWeightWarps == 1 ? 0 : spare);
      }
    }
  }

 private:
  static constexpr bool kFindsLargest = Shape::kSparse && !Shape::kInvariant;
  static_assert(kFirstWeightsBarrier + kStages <= kRegistersBarrier, "too few named barriers");
  static constexpr int kHandoffThreads = (kWeightWarps + kRoleWarps) * kWarpThreads;

  using QueryRegisters = Fragment[kRowTiles][kKeySlabs];
  using Scores = float[kTileKeys / 2];
  using Output = float[kOwnSlabs * kSlabColumns / 2];

  // Calls body<row tiles>(), leaving out a second row tile that has no rows. Ragged calls have many such
  // units.
  template <class Body>
  static __device__ void with_row_tiles(bool has_all, Body body) {
    if constexpr (kRowTiles == 2 && Shape::kMayBeRagged && kHopper) {
      if (!has_all) return body.template operator()<1>();
    }
    body.template operator()<kRowTiles>();
  }

  static __device__ bool has_all_row_tiles(const Problem& problem, const Piece& piece) {
    return warp_uniform(problem.queries.has_row(piece.block, kRows - 16));
  }

  static __device__ void compute_scores(const Problem& problem, Shared& shared, int warp) {
    const int lane = lane_index();
    const int own_offset = right_fragment_offset(warp, Ring::kGroupBytes);
    Ring& ring = shared.ring;
    typename Ring::Cursor cursor;
    for (int index = 0, copy = 0, is_last = false; !is_last; ++index) {
      QueryRegisters queries;
      take_queries(queries, shared, cursor, warp);
      is_last = warp_uniform(ring.piece(index).is_last);
      const bool has_all = has_all_row_tiles(problem, ring.piece(index));
      for (int tiles = warp_uniform(ring.piece(index).tiles); tiles > 0;
           --tiles, copy ^= 1, cursor.advance()) {
        const SharedAddress keys = shared.stage(cursor.stage) + own_offset;
        ring.full[cursor.stage][0].wait(cursor.phase);
        Scores sums[kRowTiles] = {};
        with_row_tiles(has_all, [&]<int kLive>() { multiply_keys<kLive>(sums, queries, keys); });
#pragma unroll
        for (int row_tile = 0; row_tile < kRowTiles; ++row_tile) {
#pragma unroll
          for (int group = 0; group < kKeyGroups; ++group)
            shared.score_parts[copy][row_tile][warp][group][lane] =
                reinterpret_cast<float4&>(sums[row_tile][4 * group]);
        }
        sync_threads(kScoresBarrier, kHandoffThreads);
      }
    }
  }

  template <int kLive>
  static __device__ void multiply_keys(Scores (&sums)[kRowTiles], const QueryRegisters& queries,
                                       SharedAddress keys) {
#pragma unroll
    for (int slab = 0; slab < kKeySlabs; ++slab) {
#pragma unroll
      for (int step = 0; step < kKeySteps; ++step) {
        const Fragment key = load_matrices(keys + 2 * step * Ring::kGroupBytes + slab * kAtomBytes);
#pragma unroll
        for (int row_tile = 0; row_tile < kLive; ++row_tile) {
          warp_mma<Element>(sums[row_tile] + 8 * step, queries[row_tile][slab], key.word);
          warp_mma<Element>(sums[row_tile] + 8 * step + 4, queries[row_tile][slab], key.word + 2);
        }
      }
    }
  }

  static __device__ void take_queries(QueryRegisters& queries, Shared& shared, typename Ring::Cursor& cursor,
                                      int warp) {
#pragma unroll
    for (int row_tile = 0; row_tile < kRowTiles; ++row_tile) {
      if (16 * row_tile % kStageRows == 0) shared.ring.full[cursor.stage][0].wait(cursor.phase);
#pragma unroll
      for (int slab = 0; slab < kKeySlabs; ++slab) {
        queries[row_tile][slab] = load_matrices(shared.query_slab(cursor.stage, slab) +
                                                fragment_offset(16 * row_tile % kStageRows, warp));
      }
      if (16 * (row_tile + 1) % kStageRows == 0) {
        shared.ring.empty[cursor.stage][0].arrive_as_warp();
        cursor.advance();
      }
    }
  }

  static __device__ void compute_weights(const Problem& problem, Shared& shared, int first_row_tile) {
    constexpr int kOwnRowTiles = kRowTiles / kWeightWarps;
    Ring& ring = shared.ring;
    typename Ring::Cursor cursor;
    for (int index = 0, copy = 0, is_last = false; !is_last; ++index) {
      for (int i = 0; i < kQueryStages; ++i) cursor.advance();
      const Piece& piece = ring.await_piece(index);
      const Interval seen_by_all = piece.seen_by_all;
      is_last = warp_uniform(piece.is_last);
      for_segments<NarrowCore>(piece, [&](int, int first_key, int end_key) {
        OnlineSoftmax softmaxes[kOwnRowTiles];
        LargestScores largest[kOwnRowTiles];
        for (int key = first_key; key < end_key; key += kTileKeys, copy ^= 1, cursor.advance()) {
          const bool needs_mask = !Shape::kSparse && !seen_by_all.covers(key, kTileKeys);
          TileMask masks[kOwnRowTiles];
          if (needs_mask) [[unlikely]] {
#pragma unroll
            for (int i = 0; i < kOwnRowTiles; ++i)
              masks[i].template find<NarrowCore>(problem, piece, 16 * (first_row_tile + i), key);
          }
          sync_threads(kScoresBarrier, kHandoffThreads);
          const float scale_log2 = ring.scale_log2;
          const uint64_t present = Shape::kSparse ? ring.present[cursor.stage] : Ring::kAllPresent;
          Scores scores[kOwnRowTiles];
#pragma unroll
          for (int i = 0; i < kOwnRowTiles; ++i)
            add_parts(scores[i], shared.score_parts[copy][first_row_tile + i]);
          if (needs_mask || present != Ring::kAllPresent) [[unlikely]] {
#pragma unroll
            for (int i = 0; i < kOwnRowTiles; ++i)
              Shape::kSparse ? mask_absent(scores[i], present) : masks[i].apply(scores[i]);
          }

          Handoff* const handoffs = shared.handoffs[cursor.stage] + first_row_tile;
#pragma unroll
          for (int i = 0; i < kOwnRowTiles; ++i) {
            if (kFindsLargest) largest[i].update(problem, scores[i]);
            Fragment weights[kKeySteps];
            handoffs[i].rescale[lane_row()] = softmaxes[i].template attempt_or_update<Element>(
                scores[i], weights, scale_log2, key == first_key);
#pragma unroll
            for (int step = 0; step < kKeySteps; ++step)
              handoffs[i].weights[step][lane_index()] = weights[step];
          }
          if (key + kTileKeys == end_key) [[unlikely]] {
#pragma unroll
            for (int i = 0; i < kOwnRowTiles; ++i) {
              if (kFindsLargest) largest[i].store(problem, piece, scale_log2, 16 * (first_row_tile + i));
              if (piece.invalid) softmaxes[i].invalidate();
#pragma unroll
              for (int half = 0; half < 2; ++half)
                handoffs[i].totals[lane_row()][half] = softmaxes[i].total(half);
            }
          }
          signal_threads(kFirstWeightsBarrier + cursor.stage, kHandoffThreads);
        }
      });
    }
  }

  static __device__ void add_parts(Scores& scores,
                                   const float4 (&parts)[kRoleWarps][kKeyGroups][kWarpThreads]) {
    const auto add = [](float4 a, float4 b) { return float4{a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w}; };
#pragma unroll
    for (int group = 0; group < kKeyGroups; ++group) {
      const auto part = [&](int warp) { return parts[warp][group][lane_index()]; };
      reinterpret_cast<float4&>(scores[4 * group]) = add(add(part(0), part(1)), add(part(2), part(3)));
    }
  }

  static __device__ void accumulate_values(const Problem& problem, Shared& shared, int warp) {
    const int first_slab = warp * kOwnSlabs;
    typename Ring::Cursor cursor;
    for (int index = 0;; ++index) {
      for (int i = 0; i < kQueryStages; ++i) cursor.advance();
      const Piece& piece = shared.ring.await_piece(index);
      const bool has_all = has_all_row_tiles(problem, piece);
      for_segments<NarrowCore>(piece, [&](int segment, int first_key, int end_key) {
        Output outputs[kRowTiles] = {};
        RowTotal totals[kRowTiles][2];
        for (int key = first_key; key < end_key; key += kTileKeys, cursor.advance()) {
          sync_threads(kFirstWeightsBarrier + cursor.stage, kHandoffThreads);
          const auto& handoffs = shared.handoffs[cursor.stage];
          const SharedAddress values = shared.stage(cursor.stage) + first_slab * kAtomBytes;
          with_row_tiles(
              has_all, [&]<int kLive>() { add_values<kLive>(outputs, handoffs, values, key == first_key); });
          if (key + kTileKeys == end_key) [[unlikely]] {
#pragma unroll
            for (int i = 0; i < 2 * kRowTiles; ++i)
              totals[i / 2][i % 2] = handoffs[i / 2].totals[lane_row()][i % 2];
          }
          shared.ring.empty[cursor.stage][0].arrive_as_warp();
        }
#pragma unroll
        for (int row_tile = 0; row_tile < kRowTiles; ++row_tile) {
          store_piece<Shape, 1>(problem, piece, segment, outputs[row_tile], totals[row_tile], 16 * row_tile,
                                first_slab, shared.staging[warp]);
        }
      });
      if (warp_uniform(piece.is_last)) return;
    }
  }

  template <int kLive>
  static __device__ void add_values(Output (&outputs)[kRowTiles], const Handoff (&handoffs)[kRowTiles],
                                    SharedAddress values, bool first) {
    constexpr int kParts = 4 * kOwnSlabs, kLoads = kKeySteps * kParts, kAhead = 2;
    const auto load = [&](int index) {
      const int step = index / kParts, part = index % kParts;
      return load_matrices_transposed(
          values + part / 4 * kAtomBytes + 2 * step * Ring::kGroupBytes +
          (fragment_offset(0, 0, Ring::kGroupBytes) ^ part % 4 * 2 * kVectorBytes));
    };
    float2 factors[kRowTiles];
    Fragment weights[kRowTiles], loaded[kLoads];
    bool unmoved = true;
#pragma unroll
    for (int row_tile = 0; row_tile < kLive; ++row_tile) {
      factors[row_tile] = handoffs[row_tile].rescale[lane_row()];
      weights[row_tile] = handoffs[row_tile].weights[0][lane_index()];
      unmoved &= (factors[row_tile].x == 1.f) & (factors[row_tile].y == 1.f);
    }
    // These are on their way during the vote.
#pragma unroll
    for (int index = 0; index < kAhead; ++index) loaded[index] = load(index);
    if (!__all_sync(kAllLanes, unmoved | first)) [[unlikely]] {
#pragma unroll
      for (int row_tile = 0; row_tile < kLive; ++row_tile) rescale_rows(outputs[row_tile], factors[row_tile]);
    }
#pragma unroll
    for (int index = 0; index < kLoads; ++index) {
      if (index + kAhead < kLoads) loaded[index + kAhead] = load(index + kAhead);
#pragma unroll
      for (int row_tile = 0; row_tile < kLive; ++row_tile) {
        if (index > 0 && index % kParts == 0)
          weights[row_tile] = handoffs[row_tile].weights[index / kParts][lane_index()];
        warp_mma<Element>(outputs[row_tile] + index % kParts * 8, weights[row_tile], loaded[index].word);
        warp_mma<Element>(outputs[row_tile] + index % kParts * 8 + 4, weights[row_tile],
                          loaded[index].word + 2);
      }
    }
  }
};

}  // namespace jax_mla::decode
