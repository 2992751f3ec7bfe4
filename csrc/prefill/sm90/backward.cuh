// The backward passes on Hopper.
//
// With 128 own rows, each warpgroup takes 64 of them, and P and dS stay in its registers. With dims of 256
// that would not fit, so both *share* 64 rows: each weighs half of the streamed tile, they swap P and dS
// through shared memory, and each accumulates half of the columns.
#pragma once

#include "prefill/backward.cuh"
#include "prefill/sm90/kernel.cuh"
#include "prefill/sm90/query_part.cuh"

namespace jax_mla::prefill::sm90 {

template <class Shape_, bool kAddsToQueries>
struct Backward {
  using Shape = Shape_;
  using Element = typename Shape::Element;
  using Pipe = Pipeline<Shape>;
  static constexpr bool kOwnsKeys = !Shape::kOwnsQueries;
  static constexpr int kOwnRows = Shape::kOwnRows, kOtherRows = Shape::kOtherRows;
  static constexpr bool kSharesRows = kOwnRows == 64;
  static constexpr int kShare = kSharesRows ? 2 : 1;
  static constexpr int kScoreColumns = kOtherRows / kShare, kScoreSteps = kScoreColumns / 16;
  static constexpr int kKeyWideColumns = Shape::kDim / kShare, kValueWideColumns = Shape::kDimV / kShare;
  static constexpr bool kSwaps = kSharesRows || kAddsToQueries;
  // Whether there are registers for the scores and dP at the same time.
  static constexpr bool kHoldsBoth = kKeyWideColumns + (kOwnsKeys ? kValueWideColumns : 0) <= 256;

  // dV is accumulated as soon as P exists, or with shared rows, once it has been swapped.
  static constexpr bool kValuesGoEarly = kOwnsKeys && !kSharesRows, kValuesGoLate = kOwnsKeys && kSharesRows;

  // Left alone, the warpgroups fall into step, and leave the tensor cores idle while both exponentiate. So
  // each starts a tile only when the other has got this far. The best point was measured for each variant.
  enum class Handover { kNever, kAfterScores, kAfterValues, kAfterKeys };
  static constexpr Handover kHandover = kSharesRows                                  ? Handover::kNever
                                        : kAddsToQueries && !kHoldsBoth              ? Handover::kAfterKeys
                                        : !kAddsToQueries && kOwnsKeys && kHoldsBoth ? Handover::kAfterValues
                                                                                     : Handover::kAfterScores;

  enum NamedBarrier {
    kStagingBarrier = 1,    // With shared rows: the swap tiles are no longer used for storing results.
    kFirstTurnBarrier = 2,  // One for each warpgroup: it may start a tile.
  };

  using Scores = float[kScoreColumns / 2];
  using Packed = Fragment[kScoreSteps];
  using SwapTile = Tile<kOwnRows, kOtherRows>;
  using Part = QueryPart<Element, Shape::kDim>;

  using Problem = BackwardProblem<MatrixReader>;

  struct SharedTiles {
    // dS, then P if rows are shared. Two copies, so that a warpgroup may run ahead.
    SwapTile swaps[2][kShare];
    Pipe pipe;
  };
  struct SharedWithStaging : SharedTiles {
    SumStaging staging[kMathWarps];
  };
  using Shared = std::conditional_t<kSharesRows, SharedTiles, SharedWithStaging>;

  struct Gradients {
    float keywide[kKeyWideColumns / 2];
    float valuewide[kOwnsKeys ? kValueWideColumns / 2 : 1];
  };

  // Where a warp works, and how far it has come.
  struct Place {
    int warpgroup;
    int first_row;     // Of the warp, in the own tile.
    int first_column;  // Of the warpgroup, in the streamed tile.
    Statistics<Shape> statistics;
    typename Pipe::Cursor cursor;
  };

  // A warpgroup's columns of the streamed tile, as right operands of the gradients.
  struct Streamed {
    Operand<Major::MN> keywide, valuewide;
  };

  // A tile whose dS is in a swap tile, and not yet added to the queries' gradient.
  struct Swapped {
    int stage, phase, first_query, head;
  };

  static __device__ void run(const Problem& problem, Shared& shared, int warp) {
    Pipe& pipe = shared.pipe;
    Place place = {warp / 4, 16 * (kSharesRows ? warp % 4 : warp),
                   kSharesRows ? warp / 4 * kScoreColumns : 0};
    if (kHandover != Handover::kNever && place.warpgroup == 1)
      signal_threads(kFirstTurnBarrier, kMathThreads);
    for (int item = 0;; ++item) {
      pipe.own_full.wait(item & 1);
      const Work& work = pipe.work(item);
      const int tiles = warp_uniform(work.tiles) * (kOwnsKeys ? problem.loads.group : 1);
      if (tiles == 0) return;
      const auto own_row = [&](int half) {
        return work.row_index(place.first_row + 8 * half + lane_row(), problem.loads.own_heads);
      };
      place.statistics.load(problem, work, place.first_row);

      Gradients gradients = {};
      add_tiles(gradients, problem, shared, work, place, tiles);
      pipe.own_empty.arrive_as_warp();

      if constexpr (!kAddsToQueries) {
        report_non_finite(problem.loads, gradients.keywide);
        report_non_finite(problem.loads, gradients.valuewide);
      }

      StagingAtom* staging;
      if constexpr (kSharesRows) {
        // There is no room for staging, but the swap tiles that come next are idle.
        staging = reinterpret_cast<StagingAtom*>(shared.swaps[place.cursor.stage]) + warp;
      } else {
        staging = &shared.staging[warp].atom;
        if constexpr (kAddsToQueries) wait_for_shared_adds();
      }
      const int rows[2] = {own_row(0), own_row(1)}, part = kSharesRows ? place.warpgroup : 0;
      store_tile<Element>(problem.keywide_gradient, gradients.keywide, {problem.scale, problem.scale}, rows,
                          part * kKeyWideColumns, *staging);
      if constexpr (kOwnsKeys) {
        store_tile<Element>(problem.valuewide_gradient, gradients.valuewide, {1.f, 1.f}, rows,
                            part * kValueWideColumns, *staging);
      }
      if constexpr (kSharesRows) sync_threads(kStagingBarrier, kMathThreads);
    }
  }

 private:
  static __device__ void add_tiles(Gradients& gradients, const Problem& problem, Shared& shared,
                                   const Work& work, Place& place, int tiles) {
    // dQ needs both warpgroups' dS. The first runs half a tile ahead, so it adds its part one tile late. With
    // shared rows, each has two parts, and adds the second one tile late to spread the atomics.
    const bool lags = kAddsToQueries && !kSharesRows && place.warpgroup == 0;
    const auto add_part = [&](int slab, const Swapped& tile) {
      Part part{slab};
      part.start(shared.swaps[tile.stage][0], shared.pipe.own_keywide());
      finish_part<0>(part, problem, shared, work, place, tile);
    };
    Swapped previous = {};
#pragma unroll 1
    for (int tile = 0; tile < tiles + lags; ++tile) {
      Swapped current = previous;
      if (tile < tiles) [[likely]] {
        const bool owes = kAddsToQueries && (lags || kSharesRows) && tile > 0;
        current = add_tile(gradients, problem, shared, work, place, owes, previous);
        place.cursor.advance();
      }
      if constexpr (kAddsToQueries && !kSharesRows) {
        const Swapped due = lags ? previous : current;
        if (!lags || tile == tiles) shared.pipe.swapped[due.stage].wait(due.phase);
        if (!lags || tile > 0) add_part(place.warpgroup, due);
      }
      previous = current;
    }
    if constexpr (kAddsToQueries && kSharesRows) add_part(2 + place.warpgroup, previous);
  }

  // `owes` says that a part of dQ is outstanding for the `previous` tile.
  static __device__ Swapped add_tile(Gradients& gradients, const Problem& problem, Shared& shared,
                                     const Work& work, const Place& place, bool owes,
                                     const Swapped& previous) {
    Pipe& pipe = shared.pipe;
    const int stage = place.cursor.stage, phase = place.cursor.phase;
    const auto& info = pipe.infos[stage];
    const int first_slab = kSharesRows ? 2 * place.warpgroup : 0;
    const Streamed streamed = {
        summed_over_rows(pipe.keywide[stage].at(0, first_slab), kOtherRows * kSlabBytes),
        summed_over_rows(pipe.valuewide[stage].at(0, first_slab), kOtherRows * kSlabBytes)};
    Part part{2 + place.warpgroup};
    Scores scores, d_scores;
    const bool needs_mask = start_scores(scores, d_scores, part, shared, place, previous);
    if constexpr (kAddsToQueries && kSharesRows) {
      wgmma_wait<2>(part.sums);
      if (owes) finish_part<2>(part, problem, shared, work, place, previous);
    }

    wgmma_wait<kHoldsBoth>(scores);
    if (needs_mask) [[unlikely]] {
      if constexpr (kHoldsBoth) wgmma_wait(d_scores);
      mask_scores(scores, problem.loads.schedule, work, place.first_row, info.first_row + place.first_column,
                  info.tags + place.first_column);
    }
    Packed packed;
    place.statistics.find_weights(scores, packed, problem.scale_log2, info, place.first_column);

    if constexpr (!kHoldsBoth) multiply_rows(d_scores, pipe.own_valuewide(), pipe.valuewide[stage], place);
    if constexpr (kValuesGoEarly) accumulate(gradients.valuewide, packed, streamed.valuewide);
    if constexpr (kValuesGoLate) swap_out(shared.swaps[stage][1], packed, place);
    hand_over_if(Handover::kAfterValues, place);
    // After this, the other warpgroup has also finished with the swap tile that this one is about to write.
    if (!kSharesRows && owes) pipe.swapped[previous.stage].wait(previous.phase);

    wgmma_wait<kValuesGoEarly>(d_scores);
    const auto weights = [&](int i) {
      return kHoldsBoth ? float2{scores[i], scores[i + 1]} : rounded_pair<Element>(packed, i);
    };
    place.statistics.find_score_gradients(d_scores, weights, info, place.first_column);
    if constexpr (kValuesGoEarly) wgmma_wait(gradients.valuewide);
    if constexpr (!kValuesGoLate) pipe.empty[1][stage].arrive_as_warp();
    to_fragments<Element>(packed, d_scores);

    if constexpr (kSwaps) swap_out(shared.swaps[stage][0], packed, place);
    if constexpr (!kSharesRows) accumulate(gradients.keywide, packed, streamed.keywide);
    hand_over_if(Handover::kAfterKeys, place);
    const Swapped swapped = {stage, phase, warp_uniform(info.first_row), warp_uniform(info.head)};
    if constexpr (kSwaps) {
      fence_async_proxy();
      pipe.swapped[stage].arrive_as_warp();
    }
    if constexpr (kSharesRows)
      accumulate_swapped(gradients, part, streamed, problem, shared, work, place, swapped);
    wgmma_wait(gradients.keywide);
    pipe.empty[0][stage].arrive_as_warp();
    return swapped;
  }

  static __device__ void hand_over_if(Handover point, const Place& place) {
    if (point == kHandover) signal_threads(kFirstTurnBarrier + 1 - place.warpgroup, kMathThreads);
  }

  // Waits for the tile and for this warpgroup's turn. Starts the scores, dP if there is room, and with shared
  // rows the previous tile's second part of dQ. Returns whether the tile needs a mask.
  static __device__ bool start_scores(Scores& scores, Scores& d_scores, Part& part, Shared& shared,
                                      const Place& place, const Swapped& previous) {
    Pipe& pipe = shared.pipe;
    const auto [stage, phase] = place.cursor;
    pipe.full[0][stage].wait(phase);
    if constexpr (kHandover != Handover::kNever)
      sync_threads(kFirstTurnBarrier + place.warpgroup, kMathThreads);
    if constexpr (kAddsToQueries && kSharesRows)
      part.start(shared.swaps[previous.stage][0], pipe.own_keywide());
    multiply_rows(scores, pipe.own_keywide(), pipe.keywide[stage], place);
    const bool needs_mask = pipe.infos[stage].needs_mask;
    pipe.full[1][stage].wait(phase);
    if constexpr (kHoldsBoth) multiply_rows(d_scores, pipe.own_valuewide(), pipe.valuewide[stage], place);
    hand_over_if(Handover::kAfterScores, place);
    return needs_mask;
  }

  // With shared rows: multiplies out both warpgroups' dS and P, and starts on dQ.
  static __device__ void accumulate_swapped(Gradients& gradients, Part& part, const Streamed& streamed,
                                            const Problem& problem, Shared& shared, const Work& work,
                                            const Place& place, const Swapped& tile) {
    Pipe& pipe = shared.pipe;
    const auto& swaps = shared.swaps[tile.stage];
    pipe.swapped[tile.stage].wait(tile.phase);
    part.slab = place.warpgroup;
    if constexpr (kAddsToQueries) part.start(swaps[0], pipe.own_keywide());
    accumulate(gradients.keywide, summed_over_columns(swaps[0].at()), streamed.keywide);
    if constexpr (kValuesGoLate) {
      accumulate(gradients.valuewide, summed_over_columns(swaps[1].at()), streamed.valuewide);
      if constexpr (kAddsToQueries) finish_part<2>(part, problem, shared, work, place, tile);
      wgmma_wait(gradients.valuewide);
      pipe.empty[1][tile.stage].arrive_as_warp();
    }
  }

  // Starts product = own rows . streamed rows.
  template <class Own, class Other>
  static __device__ void multiply_rows(Scores& product, const Own& own, const Other& other,
                                       const Place& place) {
    const auto left = summed_over_columns(own.at(kSharesRows ? 0 : 64 * place.warpgroup));
    const auto right = summed_over_columns(other.at(place.first_column));
    cute::warpgroup_arrive();
#pragma unroll
    for (int step = 0; step < 4 * Own::kSlabs; ++step) {
      wgmma<Element>(product, left + step_offset(step, kOwnRows), right + step_offset(step, kOtherRows),
                     step > 0);
    }
    wgmma_commit();
  }

  // Starts gradient += weights * streamed rows, with the weights in registers or in a swap tile.
  template <int kFloats, class Weights>
  static __device__ void accumulate(float (&gradient)[kFloats], const Weights& weights,
                                    Operand<Major::MN> rows) {
    wgmma_begin(gradient);
#pragma unroll
    for (int step = 0; step < kOtherRows / 16; ++step) {
      if constexpr (kSharesRows) {
        wgmma<Element>(gradient, weights + step_offset(step, kOwnRows), rows + 16 * step * kSlabBytes);
      } else {
        wgmma<Element>(gradient, weights[step], rows + 16 * step * kSlabBytes);
      }
    }
    wgmma_commit();
  }

  static __device__ void swap_out(SwapTile& tile, const Packed& packed, const Place& place) {
#pragma unroll
    for (int step = 0; step < kScoreSteps; ++step) {
      store_matrices(tile.at(place.first_row) + fragment_offset(0, place.first_column / 16 + step),
                     packed[step]);
    }
  }

  // Waits for a part of dQ, leaving `kYounger` products in flight, and adds it to the sums.
  template <int kYounger>
  static __device__ void finish_part(Part& part, const Problem& problem, Shared& shared, const Work& work,
                                     const Place& place, const Swapped& tile) {
    const int sum_tile = QuerySums::first_tile(work.sequence, work.other.start) + tile.first_query / kSumRows;
    float4* const target =
        problem.dq_sums.of_warp(tile.head, warp_uniform(sum_tile), place.first_row / 16 % 4, Shape::kDim);
    SumStaging* staging = nullptr;
    if constexpr (!kSharesRows) {
      staging = &shared.staging[place.first_row / 16];
      wait_for_shared_adds();
    }
    wgmma_wait<kYounger>(part.sums);
    part.template add_to<!kSharesRows>(target, staging);
  }
};

template <Pass kPass>
void launch_backward_pass(const BackwardParams& params, Stream stream) {
  with_pass_shape<true, kPass == Pass::kQueries, true>(
      params, [&]<class Shape>(Shape) { launch_math<Backward<Shape, kPass == Pass::kAll>>(params, stream); });
}

}  // namespace jax_mla::prefill::sm90
