// Writes a piece's result: to the output if it covers its whole unit, else to a slot for the merge.
#pragma once

#include "common/softmax.cuh"
#include "common/store.cuh"
#include "latent/piece.cuh"

namespace jax_mla::latent {

// Completes a row whose keys are all accounted for. Returns the factor that its sink puts on the output.
template <class Core>
__device__ inline float finish_row(const Problem& problem, int request, const QueryRow& row,
                                   float log2_sum_exp, bool write_lse) {
  if (write_lse) {
    const auto [caller_request, token] = problem.by_tokens.divide(request);
    const int heads_first =
        (caller_request * problem.heads + row.head) * problem.q_len * problem.tokens + token + row.token;
    problem.lse[Core::kMasked && problem.ragged ? row.index : heads_first] =
        log2_sum_exp == -INFINITY ? INFINITY : log2_sum_exp * kLn2;
  }
  return problem.sink == nullptr ? 1.f : sink_factor(__ldg(problem.sink + row.head), log2_sum_exp);
}

// The largest scores of a thread's two rows, for a sparse call that asks for them.
struct LargestScores {
  float largest[2] = {-INFINITY, -INFINITY};

  template <int kFloats>
  __device__ void update(const Problem& problem, const float (&scores)[kFloats]) {
    if (problem.max_logits == nullptr) return;
#pragma unroll
    for (int half = 0; half < 2; ++half) largest[half] = fmaxf(largest[half], largest_of(scores, half));
  }

  // The result starts with all bits set, which loses to anything in both of these orders.
  __device__ void store(const Problem& problem, const Piece& piece, int first_row) const {
    if (problem.max_logits == nullptr) return;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = first_row + 8 * half + lane_row();
      const int bits = __float_as_int(piece.invalid ? NAN : row_max(largest[half]) * piece.scale_log2 * kLn2);
      if (lane_column() != 0 || !problem.has_row(piece.block, row)) continue;
      float* target = problem.max_logits + problem.query_row(piece.block, row).index;
      if (bits >= 0) {
        atomicMax(reinterpret_cast<int*>(target), bits);
      } else {
        atomicMin(reinterpret_cast<unsigned*>(target), bits);
      }
    }
  }
};

// Called by a warp that holds the 16 rows from `first_row`. The values are divided into `kParts` equal parts,
// and it holds the slabs from `first_slab` on of each.
template <class Shape, int kParts, int kFloats>
__device__ inline void store_piece(const Problem& problem, const Piece& piece, const float (&output)[kFloats],
                                   const RowTotal (&totals)[2], int first_row, int first_slab,
                                   StagingAtom& staging) {
  constexpr int kOwnSlabs = 2 * kFloats / kSlabColumns, kPartSlabs = kOwnSlabs / kParts;
  static_assert(kOwnSlabs <= 4, "the four lanes of a row write one header each");
  const auto slab_of = [](int own) {
    return own / kPartSlabs * (Shape::kValueSlabs / kParts) + own % kPartSlabs;
  };
  const auto into = [&](void* matrix) {
    return [&, lines = static_cast<uint4*>(matrix) + first_slab * kSlabChunks](int row, int slab, int chunk,
                                                                               uint4 bytes) {
      store_if(row >= 0, lines + chunk + (int64_t{row} * Shape::kValueSlabs + slab_of(slab)) * kSlabChunks,
               bytes);
    };
  };
  const int lane_in_row = lane_index() % 4;
  const RowBlock& block = piece.block;
  if (!problem.has_row(block, first_row)) return;

  const float value_scale = Shape::kFp8 ? problem.keys[0].cache.single_scale() : 1.f;
  float factors[2];
  int rows[2];
  if (const int partial = piece.partial; partial == kWholeUnit) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = first_row + 8 * half + lane_row();
      const QueryRow query = problem.query_row(block, row);
      rows[half] = problem.has_row(block, row) ? query.index : -1;
      factors[half] = value_scale * totals[half].normaliser() *
                      finish_row<Shape>(problem, block.request, query, totals[half].log2_sum_exp(),
                                        rows[half] >= 0 && first_slab == 0 && lane_in_row == 0);
    }
    store_rows<typename Shape::Result>(output, factors, rows, staging, into(problem.out));
  } else {
    float largest[4] = {1e-30f, 1e-30f, 1e-30f, 1e-30f};  // Keeps the reciprocal finite.
#pragma unroll
    for (int i = 0; i < kFloats; ++i) largest[i % 4] = fmaxf(largest[i % 4], fabsf(output[i]));
    PartialHeader headers[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = first_row + 8 * half + lane_row();
      const float peak = row_max(fmaxf(largest[2 * half], largest[2 * half + 1]));
      rows[half] = problem.has_row(block, row) ? partial * problem.geometry.block_rows + row : -1;
      factors[half] = fast_reciprocal(peak);
      headers[half] = {totals[half].log2_sum_exp(), peak * value_scale * totals[half].normaliser()};
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (rows[half] >= 0 && lane_in_row < kOwnSlabs) {
        problem.partial_headers[rows[half] * Shape::kValueSlabs + first_slab + slab_of(lane_in_row)] =
            headers[half];
      }
    }
    store_rows<Fp16>(output, factors, rows, staging, into(problem.partial_values));
  }
}

}  // namespace jax_mla::latent
