// Writes a piece's result: to the output if it covers its whole unit, else to a buffer for the merge.
#pragma once

#include "decode/merge/partial.cuh"
#include "decode/schedule/piece.cuh"

namespace jax_mla::decode {

// Completes a row whose keys are all accounted for. Returns the factor that its sink puts on the output.
template <class Core>
__device__ inline float finish_row(const Problem& problem, int request, const QueryRow& row,
                                   float log2_sum_exp, bool write_lse) {
  if (write_lse) {
    const auto [caller_request, token] = problem.queries.by_tokens.divide(request);
    const int heads_first =
        (caller_request * problem.queries.heads + row.head) * problem.queries.q_len * problem.queries.tokens +
        token + row.token;
    problem.results.lse[Core::kMayBeRagged && problem.queries.ragged ? row.index : heads_first] =
        log2_sum_exp == -INFINITY ? INFINITY : log2_sum_exp * kLn2;
  }
  return problem.softmax.sink == nullptr ? 1.f
                                         : sink_factor(__ldg(problem.softmax.sink + row.head), log2_sum_exp);
}

// The largest scores of a thread's two rows, for a sparse call that asks for them.
struct LargestScores {
  float largest[2] = {-INFINITY, -INFINITY};

  template <int kFloats>
  __device__ void update(const Problem& problem, const float (&scores)[kFloats]) {
    if (problem.results.max_logits == nullptr) return;
#pragma unroll
    for (int half = 0; half < 2; ++half) largest[half] = fmaxf(largest[half], largest_of(scores, half));
  }

  // The result starts with all bits set, which loses to anything in both of these orders.
  __device__ void store(const Problem& problem, const Piece& piece, float scale_log2, int first_row) const {
    if (problem.results.max_logits == nullptr) return;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = first_row + 8 * half + lane_row();
      const int bits = __float_as_int(piece.invalid ? NAN : row_max(largest[half]) * scale_log2 * kLn2);
      if (lane_column() != 0 || !problem.queries.has_row(piece.block, row)) continue;
      float* target = problem.results.max_logits + problem.queries.row(piece.block, row).index;
      if (bits >= 0) {
        atomicMax(reinterpret_cast<int*>(target), bits);
      } else {
        atomicMin(reinterpret_cast<unsigned*>(target), bits);
      }
    }
  }
};

// Called by a warp that holds the 16 rows from `first_row`, after each segment. See slab_of for its columns.
template <class Shape, int kParts, int kFloats>
__device__ inline void store_piece(const Problem& problem, const Piece& piece, int segment,
                                   float (&output)[kFloats], const RowTotal (&totals)[2], int first_row,
                                   int first_slab, StagingAtom& staging) {
  const RowBlock& block = piece.block;
  if (!warp_uniform(problem.queries.has_row(block, first_row))) return;
  const float value_scale = Shape::kFp8 ? problem.keys[0].cache.single_scale() : 1.f;
  float log2_sum_exps[2] = {totals[0].log2_sum_exp(), totals[1].log2_sum_exp()};
  float factors[2] = {value_scale * totals[0].normaliser(), value_scale * totals[1].normaliser()};

  const auto round_to_partial = [&] {
    return WarpPartial<Shape, kParts, kFloats>(problem, block, first_row, first_slab, output, log2_sum_exps,
                                               factors);
  };
  if constexpr (Shape::kInvariant) {
    auto partial = round_to_partial();
    const int first_segment = warp_uniform(piece.first_segment);
    int subtree = first_segment + segment;
    const SegmentRun run = {first_segment, subtree + 1, warp_uniform(piece.segments)};
    const auto is_root = [&] { return subtree == 0 && run.end == run.count; };
#pragma unroll 1
    while (run.joins_sibling(subtree)) {
      subtree -= sibling_distance(subtree);
      const int buffer = run.buffer(problem, blockIdx.x, subtree);
      partial.absorb(buffer);
      if (run.joins_sibling(subtree) || is_root()) partial.discard(buffer);
    }
    if (!is_root()) return partial.store(run.buffer(problem, blockIdx.x, subtree));
    partial.widen(output);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      log2_sum_exps[half] = partial.headers[half].log2_sum_exp;
      factors[half] = partial.headers[half].scale;
    }
  } else if (const int buffer = piece.partial; buffer != kWholeUnit) {
    return round_to_partial().store(buffer);
  }

  int rows[2];
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int row = first_row + 8 * half + lane_row();
    const QueryRow query = problem.queries.row(block, row);
    rows[half] = problem.queries.has_row(block, row) ? query.index : -1;
    factors[half] *= finish_row<Shape>(problem, block.request, query, log2_sum_exps[half],
                                       rows[half] >= 0 && first_slab == 0 && lane_index() % 4 == 0);
  }
  uint4* const lines = static_cast<uint4*>(problem.results.out) + first_slab * kSlabVectors;
  store_rows<typename Shape::Result>(
      output, factors, rows, staging, [&](int row, int own, int vector, uint4 bytes) {
        const int slab = slab_of<Shape, kParts, 2 * kFloats / kSlabColumns>(own);
        store_if(row >= 0, lines + vector + (int64_t{row} * Shape::kValueSlabs + slab) * kSlabVectors, bytes);
      });
}

}  // namespace jax_mla::decode
