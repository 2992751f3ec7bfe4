// The ring of tiles between the loader and a core.
//
// For each piece the ring carries one stage of queries, then one stage per tile of keys. The loader runs
// ahead across pieces, so memory stays busy while a core finishes one request and starts the next.
#pragma once

#include "common/barrier.cuh"
#include "latent/piece.cuh"

namespace jax_mla::latent {

template <class Element_, int kKeySlabs_, int kValueSlabs_>
struct RowShape {
  using Element = Element_;
  static constexpr int kKeySlabs = kKeySlabs_;  // The last may be half filled, with zeros after it.
  static constexpr int kValueSlabs = kValueSlabs_;
};

// A stage holds groups of 8 rows, each with all its slabs side by side, so that one copy of 8 consecutive
// slots fills one group. It may be divided by slabs into two parts, each with its own barriers.
template <class Layout>
struct Pipeline {
  static constexpr int kStages = Layout::kStages;
  static constexpr int kGroupBytes = Layout::kStageSlabs * kAtomBytes;
  static constexpr int kStageBytes = Layout::kTileKeys / kAtomRows * kGroupBytes;
  // The loader can be this many pieces ahead of the one whose result is being written.
  static constexpr int kPiecesAhead = kStages / 2 + 1;
  static constexpr int kPieceSlots = kPiecesAhead < 4 ? 4 : 8;
  static constexpr int kParts = Layout::kParts;
  static constexpr int kKeysPerWarp = 16;
  static constexpr int kKeyWarps = Layout::kTileKeys / kKeysPerWarp;
  using Cursor = RingCursor<kStages>;

  struct PieceSlot : Piece {
    alignas(4) bool invalid[4];  // One flag per key warp; final once the last tile has landed.

    __device__ bool is_invalid() const {
      return *reinterpret_cast<const uint32_t*>(invalid) << 8 * (4 - kKeyWarps);
    }
  };

  Barrier full[kStages][kParts];
  Barrier empty[kStages][kParts];
  PieceSlot pieces[kPieceSlots];

  __device__ void init(int releases_per_stage) {
    for (int stage = 0; stage < kStages; ++stage) {
      for (Barrier& barrier : full[stage]) barrier.init(kKeyWarps + 1);
      for (Barrier& barrier : empty[stage]) barrier.init(releases_per_stage);
    }
  }

  __device__ PieceSlot& piece(int index) { return pieces[index % unsigned{kPieceSlots}]; }
};

}  // namespace jax_mla::latent
