// Where keys come from: the pages of a block table. A source maps a key's position to a slot of the cache.
#pragma once

#include "latent/piece.cuh"

namespace jax_mla::latent {

constexpr int kNoSlot = -1;       // Nothing there: the row reads as zeros.
constexpr int kInvalidSlot = -2;  // Likewise, and the request's result becomes NaN.

// The lookup has two steps, so that a loader can issue copies while the next entry is on its way.
struct PagedSource {
  static __device__ int fetch_entry(const Problem& problem, const Piece& piece, int key) {
    // Bounded by the table, not the length, whose own load may still be in flight.
    const int column = problem.by_page_size.div(key);
    if (column >= problem.max_pages) return 0;
    return __ldg(problem.block_table + int64_t{piece.block.request} * problem.max_pages + column);
  }

  static __device__ int slot(const Problem& problem, const Piece& piece, int key, int page) {
    if (key >= piece.length) return kNoSlot;
    if (page < 0 || page >= problem.pages) return kInvalidSlot;
    return page * problem.page_size + problem.by_page_size.rem(key);
  }
};

}  // namespace jax_mla::latent
