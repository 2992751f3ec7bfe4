// What the decode kernel is compiled for, and what it asks of a core.
//
// A core is the part that multiplies: it takes queries and tiles of keys from the ring, and stores each
// piece's result. The planner, the loaders and the merge are the same for all cores.
#pragma once

#include <concepts>

#include "decode/schedule/piece.cuh"

namespace jax_mla::decode {

// With `kFp8`, queries and keys stay e4m3 and a slab holds 128 of them.
template <class Element_, int kDim_, int kDimV, Kind kKind, bool kHopper_, bool kFp8_ = false>
struct RowShape {
  using Element = Element_;  // Of the weights and values.
  using Result = std::conditional_t<kFp8_, Bf16, Element>;
  static constexpr bool kSparse = kKind == Kind::kSparse || kKind == Kind::kSparseInvariant;
  static constexpr bool kInvariant = kKind == Kind::kInvariant || kKind == Kind::kSparseInvariant;
  // Whether a unit leaves out the keys that its rows do not see, under any mask.
  static constexpr bool kTrimsUnits = kKind == Kind::kGeneral || kKind == Kind::kInvariant;
  // Whether units may come from a list, as those of ragged queries do.
  static constexpr bool kMayBeRagged = kTrimsUnits;
  static constexpr bool kHopper = kHopper_, kFp8 = kFp8_;
  static constexpr int kDim = kDim_;  // A narrower row is padded with zeros.
  static constexpr int kKeyBytes = kDim * (kFp8 ? 1 : 2);
  static constexpr int kKeySlabs = ceil_div(kKeyBytes, kSlabBytes);
  static constexpr int kValueSlabs = kDimV / kSlabColumns;
};

template <class Value>
concept Count = std::convertible_to<Value, int>;
template <class Value>
concept Flag = std::same_as<Value, const bool&>;

// The shape of the ring between the loaders and a core.
template <class Layout>
concept RingLayout = requires(int part) {
  { Layout::kTileKeys } -> Count;
  { Layout::kStages } -> Count;
  { Layout::kStageSlabs } -> Count;   // Those of a key, and any that the core keeps beside them.
  { Layout::kQueryStages } -> Count;  // That a piece's queries pass through.
  { Layout::kKeyWarps } -> Count;     // One more warp loads the queries.
  // A stage is filled and freed in one part or two, each of which starts at some slab.
  { Layout::kParts } -> Count;
  { Layout::part_begin(part) } -> Count;
};

// A core also derives from its RowShape.
template <class Core>
concept DecodeCore = RingLayout<Core> && requires(const Problem& problem, typename Core::Shared& shared,
                                                  const Share& share, int stage, int slab) {
  { Core::kRows } -> Count;       // Query rows of a block.
  { Core::kStageRows } -> Count;  // Of those, in one stage.
  // The queries' slabs that pass through the ring. Any others stay in shared memory, guarded by
  // `resident_free`.
  { Core::kRegisterSlabs } -> Count;
  { Core::kThreads } -> Count;
  { Core::kMaxClusterBlocks } -> Count;
  { Core::kUsesWgmma } -> Flag;  // It then reads the ring through the async proxy.
  // Behind a grid barrier, from the `merge` that Shared then has. Otherwise a second kernel merges.
  { Core::kMergesInKernel } -> Flag;

  { shared.ring } -> std::same_as<typename Core::Ring&>;
  shared.stages;   // First, since the planner and the merge overlay them.
  shared.staging;  // A StagingAtom for each warp that stores results.
  shared.raw;      // Where quantised rows wait for conversion.
  shared.init(problem);
  { shared.stage(stage) } -> std::same_as<SharedAddress>;
  { shared.query_slab(stage, slab) } -> std::same_as<SharedAddress>;

  // Called by all threads. It gives each warp its role, run_loader among them.
  Core::run(problem, shared, share);
};

}  // namespace jax_mla::decode
