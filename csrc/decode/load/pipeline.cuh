// The ring of tiles between the loaders and a core.
//
// For each piece the ring carries the queries in a stage or two, then one stage per tile of keys. The loaders
// run ahead across pieces, so memory stays busy while a core finishes one request and starts the next.
#pragma once

#include "common/barrier.cuh"
#include "decode/core/concept.cuh"

namespace jax_mla::decode {

// A stage holds groups of 8 rows, each with all its slabs side by side, so that one copy of 8 consecutive
// slots fills one group. It may be divided by slabs into two parts, each with its own barriers.
template <RingLayout Layout>
struct Pipeline {
  static constexpr int kStages = Layout::kStages, kParts = Layout::kParts;
  static constexpr int kGroupBytes = Layout::kStageSlabs * kAtomBytes;
  static constexpr int kStageBytes = Layout::kTileKeys / kAtomRows * kGroupBytes;
  // A piece is described before its first stage is free, while an old one may still be being stored.
  static constexpr int kPiecesInFlight = std::bit_ceil(kStages / (1 + Layout::kQueryStages) + 3u);
  static constexpr uint64_t kAllPresent = (uint64_t{1} << Layout::kTileKeys) - 1;
  using Cursor = RingCursor<kStages>;

  Barrier full[kStages][kParts];
  Barrier empty[kStages][kParts];
  uint64_t present[kStages];  // For sparse tiles, a bit for each key that counts.
  Barrier described[kPiecesInFlight];
  Piece pieces[kPiecesInFlight];
  float scale_log2;

  __device__ void init(int releases_per_stage) {
    for (int stage = 0; stage < kStages; ++stage) {
      for (Barrier& barrier : full[stage]) barrier.init(Layout::kKeyWarps + 1);
      for (Barrier& barrier : empty[stage]) barrier.init(releases_per_stage);
    }
    for (Barrier& barrier : described) barrier.init(1);
  }

  __device__ Piece& piece(int index) { return pieces[index % unsigned{kPiecesInFlight}]; }
  __device__ void announce_piece(unsigned index) { described[index % kPiecesInFlight].arrive_as_warp(); }

  __device__ const Piece& await_piece(unsigned index) {
    described[index % kPiecesInFlight].wait(index / kPiecesInFlight % 2);
    return piece(index);
  }
};

// A loading warp's place in the ring.
template <class Ring>
struct Producer {
  Ring& ring;
  typename Ring::Cursor cursor;

  __device__ Barrier& full(int part) const { return ring.full[cursor.stage][part]; }
  __device__ void await(int part) const { ring.empty[cursor.stage][part].wait(cursor.previous_phase()); }

  __device__ void await_all() const {
#pragma unroll
    for (int part = 0; part < Ring::kParts; ++part) await(part);
  }

  __device__ void publish(int part) const { full(part).arrive_as_warp(); }

  // A warp takes part even in stages for which it copies nothing. That keeps it within a lap of the others.
  __device__ void pass_stage() {
#pragma unroll
    for (int part = 0; part < Ring::kParts; ++part) {
      await(part);
      publish(part);
    }
    cursor.advance();
  }
};

// What a warp that loads keys works with.
template <class Core>
struct KeyWarp {
  const Problem& problem;
  const Keys& keys;
  typename Core::Shared& shared;
  Producer<typename Core::Ring>& producer;
  const int warp, kv_head;
};

// Room for quantised rows on their way in: for each key warp, a ring of groups of 8.
template <int kWarps, int kGroups>
struct alignas(kVectorBytes) RawRows {
  static constexpr int kDepth = kGroups;
  // An odd number of vectors, so that 8 rows meet in no bank.
  static_assert(kLargestPackedRow / kVectorBytes % 2 == 1, "rows need padding");
  uint8_t bytes[kWarps][kGroups][kAtomRows][kLargestPackedRow];
};

}  // namespace jax_mla::decode
