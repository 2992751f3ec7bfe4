// Where keys come from. A source follows one lane's key from tile to tile, and gives its slot in the cache.
//
// The next table entry is always on its way. Branches are avoided, since each costs a loader as much as ten
// instructions.
#pragma once

#include "decode/schedule/piece.cuh"

namespace jax_mla::decode {

constexpr int kNoSlot = -1;       // Nothing there: the row reads as zeros.
constexpr int kInvalidSlot = -2;  // Likewise, and the request's result becomes NaN.

// The pages of a block table, or if sparse, a list of slots.
template <class Core>
class Source {
  static constexpr bool kSparse = Core::kSparse, kTrimsUnits = Core::kTrimsUnits;

 public:
  __device__ Source(const Problem& problem, const Piece& piece, int cache, int first)
      : problem(problem),
        piece(piece),
        keys(problem.keys[cache]),
        entries(keys.table + int64_t{warp_uniform(piece.block.request)} * keys.table_width),
        counted{!kTrimsUnits ? 0 : warp_uniform(piece.ranges[cache].keys.begin),
                warp_uniform(piece.ranges[cache].keys.end)},
        key(piece.ranges[cache].first_key + first) {
    fetch();
  }

  // Returns the current key's slot, and moves on by `step` keys.
  __device__ int next(int step) {
    const PagedCache& cache = keys.cache;
    const int found = kSparse ? (static_cast<unsigned>(entry) < cache.slots ? entry : kNoSlot)
                              : (static_cast<unsigned>(entry) < cache.pages ? entry * cache.page_size + offset
                                                                            : kInvalidSlot);
    int slot = (!kTrimsUnits || key >= counted.begin) & (key < counted.end) ? found : kNoSlot;
    if (kTrimsUnits && problem.mask.tree != nullptr) [[unlikely]] {
      const unsigned token = key - (piece.length - piece.block.q_len);
      if (token < piece.block.q_len && problem.mask.unseen[piece.block.first_token + token]) slot = kNoSlot;
    }
    key += step;
    fetch();
    return slot;
  }

 private:
  __device__ void fetch() {
    const auto [column, remainder] = kSparse ? Divisor::Result{key, 0} : keys.cache.by_page_size.divide(key);
    offset = remainder;
    if (key < counted.end) entry = __ldg(entries + column);
  }

  const Problem& problem;
  const Piece& piece;
  const Keys& keys;
  const int* const entries;
  const Interval counted;
  int key, offset, entry = 0;
};

}  // namespace jax_mla::decode
