// Where keys come from. A source follows one lane's key from tile to tile, and gives its slot in the cache.
//
// The next table entry is always on its way. There are no branches, each of which would cost a loader as much
// as ten instructions.
#pragma once

#include "latent/piece.cuh"

namespace jax_mla::latent {

constexpr int kNoSlot = -1;       // Nothing there: the row reads as zeros.
constexpr int kInvalidSlot = -2;  // Likewise, and the request's result becomes NaN.

// The pages of a block table, or with `kSparse`, a list of slots.
template <bool kSparse>
class Source {
 public:
  __device__ Source(const Keys& keys, int request, const Stretch& stretch, int first)
      : keys(keys),
        entries(keys.table + int64_t{request} * keys.table_width),
        length(stretch.length),
        key(stretch.first_key + first) {
    fetch();
  }

  // Returns the current key's slot, and moves on by `step` keys.
  __device__ int next(int step) {
    const PagedCache& cache = keys.cache;
    const int found = kSparse ? (static_cast<unsigned>(entry) < cache.slots ? entry : kNoSlot)
                              : (static_cast<unsigned>(entry) < cache.pages ? entry * cache.page_size + offset
                                                                            : kInvalidSlot);
    const int slot = key < length ? found : kNoSlot;
    key += step;
    fetch();
    return slot;
  }

 private:
  __device__ void fetch() {
    const auto [column, remainder] = kSparse ? Divisor::Result{key, 0} : keys.cache.by_page_size.divide(key);
    offset = remainder;
    // Bounded by the table, not the length, whose own load may still be in flight.
    if (column < keys.table_width) entry = __ldg(entries + column);
  }

  const Keys& keys;
  const int* const entries;
  const int length;
  int key, offset, entry = 0;
};

}  // namespace jax_mla::latent
