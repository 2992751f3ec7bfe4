// Writes the indices that the top-k chose, with their slots and scores.
#pragma once

#include "common/copy.cuh"
#include "common/divisor.h"
#include "indexer/params.h"

namespace jax_mla::indexer {

// Where a row's result goes.
struct Output {
  const TopKParams& params;
  const Divisor& by_page_size;
  const int row, source = params.slots == nullptr ? 0 : params.sources[row];

  __device__ const int* table_row() const { return params.table + int64_t{source} * params.table_width; }

  __device__ int slot_of(int index) const {
    if (params.slots == nullptr || index < 0) return -1;
    if (params.table == nullptr) return source + index;
    const auto [column, offset] = by_page_size.divide(index);
    return __ldg(table_row() + column) * params.page_size + offset;
  }

  __device__ void prefetch_page_of(int index) const {
    if (params.slots != nullptr && params.table != nullptr)
      prefetch_to_l1(table_row() + by_page_size.divide(index).quotient);
  }

  __device__ void write(int place, int index) const {
    const int slot = slot_of(index);
    const float score = params.chosen_scores != nullptr && index >= 0
                            ? __ldcg(params.scores + int64_t{row} * params.width + index)
                            : -INFINITY;
    const int64_t at = int64_t{row} * params.k + place;
    params.indices[at] = index;
    if (params.slots != nullptr) params.slots[at] = slot;
    if (params.chosen_scores != nullptr) params.chosen_scores[at] = score;
  }
};

}  // namespace jax_mla::indexer
