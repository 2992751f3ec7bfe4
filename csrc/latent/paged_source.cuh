// Where keys come from: the pages of a block table. A source maps a key's position to a slot of the cache.
#pragma once

#include "latent/piece.cuh"

namespace jax_mla::latent {

constexpr int kNoSlot = -1;       // Nothing there: the row reads as zeros.
constexpr int kInvalidSlot = -2;  // Likewise, and the request's result becomes NaN.

// Follows one lane's key from tile to tile, with the next table entry always on its way. It has no branches,
// each of which would cost the loader as much as ten instructions.
class PagedSource {
 public:
  __device__ PagedSource(const Problem& problem, const Piece& piece, int key)
      : problem(problem),
        pages(problem.block_table + int64_t{piece.block.request} * problem.max_pages),
        length(piece.length),
        key(key) {
    fetch();
  }

  // Returns the current key's slot, and moves on by `step` keys.
  __device__ int next(int step) {
    const int found =
        static_cast<unsigned>(page) < problem.pages ? page * problem.page_size + offset : kInvalidSlot;
    const int slot = key < length ? found : kNoSlot;
    key += step;
    fetch();
    return slot;
  }

 private:
  __device__ void fetch() {
    const auto [column, remainder] = problem.by_page_size.divide(key);
    offset = remainder;
    // Bounded by the table, not the length, whose own load may still be in flight.
    if (column < problem.max_pages) page = __ldg(pages + column);
  }

  const Problem& problem;
  const int* const pages;
  const int length;
  int key, offset, page = 0;
};

}  // namespace jax_mla::latent
