// A warp's part of a partial result, in the form in which it is stored.
#pragma once

#include "common/store.cuh"
#include "decode/schedule/segments.cuh"

namespace jax_mla::decode {

// The warp holds 16 rows. The values are divided into `kParts` equal parts, and it holds the slabs from
// `first_slab` on of each.
template <class Shape, int kParts, int kOwnSlabs>
constexpr __device__ int slab_of(int own) {
  return own / (kOwnSlabs / kParts) * (Shape::kValueSlabs / kParts) + own % (kOwnSlabs / kParts);
}

template <class Shape, int kParts, int kFloats>
class WarpPartial {
  static constexpr int kOwnSlabs = 2 * kFloats / kSlabColumns;
  static_assert(kOwnSlabs <= 4, "the four lanes of a row write one header each");

 public:
  PartialHeader headers[2];

  // `factors` would turn `output` into this thread's two rows of the result.
  __device__ WarpPartial(const Problem& problem, const RowBlock& block, int first_row, int first_slab,
                         const float (&output)[kFloats], const float (&log2_sum_exps)[2],
                         const float (&factors)[2])
      : problem(problem),
        first_line((first_row + lane_row()) * Shape::kValueSlabs + first_slab),
        exists{problem.queries.has_row(block, first_row + lane_row()),
               problem.queries.has_row(block, first_row + lane_row() + 8)} {
    float largest[4] = {1e-30f, 1e-30f, 1e-30f, 1e-30f};  // Keeps the reciprocal finite.
#pragma unroll
    for (int i = 0; i < kFloats; ++i) largest[i % 4] = fmaxf(largest[i % 4], fabsf(output[i]));
    float per_peak[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float peak = row_max(fmaxf(largest[2 * half], largest[2 * half + 1]));
      per_peak[half] = fast_reciprocal(peak);
      headers[half] = {log2_sum_exps[half], peak * factors[half]};
    }
#pragma unroll
    for (int i = 0; i < kFloats; i += 2)
      word_of(i) = pack<Fp16>(output[i] * per_peak[half_of(i)], output[i + 1] * per_peak[half_of(i)]);
  }

  // In units of the headers' scales.
  __device__ void widen(float (&output)[kFloats]) {
#pragma unroll
    for (int i = 0; i < kFloats; i += 2) {
      const float2 pair = unpack<Fp16>(word_of(i));
      output[i] = pair.x;
      output[i + 1] = pair.y;
    }
  }

  __device__ void store(int buffer) const {
    const int lane_in_row = lane_index() % 4;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const unsigned line = line_in(buffer, half);
      if (exists[half] && lane_in_row < kOwnSlabs)
        problem.partials.headers[line + slab_of<Shape, kParts, kOwnSlabs>(lane_in_row)] = headers[half];
#pragma unroll
      for (int i = 0; i < kVectors; ++i)
        store_if(exists[half], vector_at(line, i), reinterpret_cast<const uint4&>(vectors[half][i]));
    }
  }

  // Joins in what this warp stored in `buffer`, which covers the keys just before.
  __device__ void absorb(int buffer) {
    __syncwarp();
    PartialHeader earlier_headers[2];
    Fragment earlier[2][kVectors];
    // Rows that do not exist read whatever is there, and are never stored.
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      earlier_headers[half] = problem.partials.headers[line_in(buffer, half)];
#pragma unroll
      for (int i = 0; i < kVectors; ++i)
        earlier[half][i] = load_if(exists[half], vector_at(line_in(buffer, half), i));
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const Join<typename Shape::Result> join(earlier_headers[half], headers[half]);
      headers[half] = join.header;
#pragma unroll
      for (int i = 0; i < kVectors; ++i) vectors[half][i] = join(earlier[half][i], vectors[half][i]);
    }
    __syncwarp();
  }

  // Spares the L2 writing back what this warp stored in `buffer`.
  __device__ void discard(int buffer) const {
    const int lane_in_row = lane_index() % 4;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const unsigned line = line_in(buffer, half) + slab_of<Shape, kParts, kOwnSlabs>(lane_in_row);
      if (lane_in_row < kOwnSlabs) discard_line(problem.partials.values + line * kSlabVectors);
    }
    __syncwarp();
  }

 private:
  static constexpr int kVectors = 2 * kOwnSlabs;

  // The inverse of pair_in_line.
  __device__ uint32_t& word_of(int element) {
    const int group = column_of(element) / 8;
    return vectors[half_of(element)][group / 8 * 2 + group % 2].word[group % 8 / 2];
  }

  __device__ unsigned line_in(int buffer, int half) const {
    return (buffer * problem.partials.buffer_rows + 8 * half) * Shape::kValueSlabs + first_line;
  }

  __device__ Fragment* vector_at(unsigned line, int index) const {
    return problem.partials.values + stored_vector<Shape>(line, lane_index() % 4) +
           stored_vector<Shape>(slab_of<Shape, kParts, kOwnSlabs>(index / 2), index % 2 * 4);
  }

  const Problem& problem;
  const int first_line;
  const bool exists[2];
  Fragment vectors[2][kVectors];
};

}  // namespace jax_mla::decode
