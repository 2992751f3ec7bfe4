// The narrow core: 16 or 32 query rows with warp-level products, for calls bound by memory or latency.
//
// A team of warps serves each 16 rows. For the scores it splits a tile by keys and by halves of each slab,
// and swaps the parts through shared memory. Every warp then repeats the small softmax and accumulates its
// own columns of the output, so a tile costs one barrier and a piece ends without a reduction.
#pragma once

#include "common/registers.cuh"
#include "latent/epilogue.cuh"
#include "latent/loader.cuh"

namespace jax_mla::latent {

template <class Shape>
struct NarrowLayout {
  static constexpr int kTileKeys = kNarrowTileKeys;
  static constexpr int kStageSlabs = Shape::kKeySlabs;
  // Enough to saturate memory. With more in flight, multiprocessors get unequal shares and finish apart.
  // Some other GPUs give a block only 99 KB.
  static constexpr int kStages = (Shape::kKeySlabs > 5 ? 3 : 5) - (Shape::kHopper         ? 0
                                                                   : Shape::kKeySlabs > 5 ? 1
                                                                                          : 2);
  static constexpr int kParts = 1;
  // Only Hopper can move registers from these warps to the others.
  static constexpr int kKeyWarps = Shape::kHopper ? 4 : 2;
  static constexpr __device__ int part_begin(int part) { return part * Shape::kKeySlabs; }
};

template <class Shape, int kTeams>
struct NarrowCore : Shape, NarrowLayout<Shape> {
  using Element = typename Shape::Element;
  using Ring = Pipeline<NarrowLayout<Shape>>;
  using NarrowLayout<Shape>::kTileKeys;
  using Shape::kKeySlabs;
  using Shape::kValueSlabs;

  static constexpr int kRows = 16 * kTeams;
  static constexpr bool kMayPair = false;
  static constexpr int kMathWarps = 8;
  static constexpr int kThreads = kMathWarps * kWarpThreads + (1 + Shape::kHopper) * kWarpgroupThreads;
  static constexpr int kRegisterSlabs = kKeySlabs;
  static constexpr int kTeamWarps = kMathWarps / kTeams;
  static constexpr int kKeyGroups = kTileKeys / kAtomRows;
  static constexpr int kOwnKeyGroups = kKeyGroups / (kTeamWarps / 2);
  static constexpr int kOwnSlabs = ceil_div(kValueSlabs, kTeamWarps);

  struct Shared {
    alignas(kAtomBytes) uint8_t stages[Ring::kStages][Ring::kStageBytes];
    // Two copies, because a fast warp writes the next tile's scores while a slow one still reads.
    float4 score_parts[2][kTeams][2][kKeyGroups][kWarpThreads];
    StagingAtom staging[kMathWarps];
    std::conditional_t<Shape::kHopper, RawRows<NarrowLayout<Shape>::kKeyWarps, 3>, char> raw;
    Ring ring;
    // For the merge that follows. Kept here, since there is no register to spare.
    Portion portions[kPartialsPerBlock];
    bool any_split;

    __device__ void init(const Problem&) { ring.init(kMathWarps); }
    __device__ SharedAddress stage(int index) const { return shared_address(stages[index]); }
    __device__ SharedAddress query_slab(int index, int slab) const {
      return stage(index) + slab * kRows * kSlabBytes;
    }
  };

  static __device__ __forceinline__ void run(const Problem& problem, Shared& shared, const Share& share) {
    constexpr int kMath = Shape::kHopper ? 208 : even_registers(kThreads),
                  kLoad = Shape::kHopper ? 48 : kMath;
    static_assert(Shape::kHopper || sizeof(Shared) <= 99 * 1024, "too much shared memory for Ada");
    const int warp = warp_index();
    if (warp < kMathWarps) {
      const RegisterAllowance<kThreads, kMath> registers;
      if (share.has_work()) attend(problem, shared, warp);
    } else {
      const RegisterAllowance<kThreads, kLoad> registers;
      run_loader<NarrowCore>(problem, shared, share, warp - kMathWarps);
    }
  }

 private:
  // On Hopper, calls that want max_logits go to the wide core.
  static constexpr bool kFindsLargest = Shape::kSparse && !Shape::kHopper;

  using Queries = Fragment[kKeySlabs][2];
  using Scores = float[kTileKeys / 2];
  using Weights = Fragment[kTileKeys / 16];
  using Output = float[kOwnSlabs * kSlabColumns / 2];

  static __device__ void attend(const Problem& problem, Shared& shared, int warp) {
    const int team = warp / kTeamWarps, member = warp % kTeamWarps;
    const int first_row = 16 * team, first_slab = member * kOwnSlabs;
    const bool has_columns = first_slab < kValueSlabs;
    Ring& ring = shared.ring;
    typename Ring::Cursor cursor;
    const auto release = [&] {
      ring.empty[cursor.stage][0].arrive_as_warp();
      cursor.advance();
    };

    int copy = 0;
    for (int index = 0, is_last = false; !is_last; ++index) {
      ring.full[cursor.stage][0].wait(cursor.phase);
      const Piece& piece = ring.piece(index);
      const int first_key = piece.stretches[0].first_key, tiles = piece.tiles;
      const Interval seen_by_all = piece.seen_by_all;
      const float scale_log2 = piece.scale_log2;
      is_last = piece.is_last;
      Queries queries;
#pragma unroll
      for (int slab = 0; slab < kKeySlabs; ++slab) {
#pragma unroll
        for (int step = 0; step < 2; ++step) {
          queries[slab][step] = load_matrices(shared.query_slab(cursor.stage, slab) +
                                              fragment_offset(first_row, member % 2 * 2 + step));
        }
      }
      release();

      OnlineSoftmax softmax;
      LargestScores largest;
      Output output = {};
      for (int tile = 0; tile < tiles; ++tile, copy ^= 1) {
        const int key = first_key + tile * kTileKeys;
        const bool needs_mask = !Shape::kSparse && !seen_by_all.covers(key, kTileKeys);
        TileMask mask;
        if (needs_mask) [[unlikely]]
          mask.find<NarrowCore>(problem, piece, first_row, key);
        ring.full[cursor.stage][0].wait(cursor.phase);
        const uint64_t present = Shape::kSparse ? ring.present[cursor.stage] : 0;
        auto& parts = shared.score_parts[copy][team];
        write_score_parts(parts[member % 2], queries, shared.stage(cursor.stage), member);
        sync_threads(1 + team, kTeamWarps * kWarpThreads);
        if (has_columns) {
          Scores scores;
#pragma unroll
          for (int group = 0; group < kKeyGroups; ++group) {
            const float4 a = parts[0][group][lane_index()], b = parts[1][group][lane_index()];
            reinterpret_cast<float4&>(scores[4 * group]) = {a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w};
          }
          if constexpr (Shape::kSparse) {
            if (present != Ring::kAllPresent) [[unlikely]]
              mask_absent(scores, present);
          } else if (needs_mask) [[unlikely]] {
            mask.apply(scores);
          }
          if (kFindsLargest && member == 0) largest.update(problem, scores);
          Weights weights;
          const float2 rescale = softmax.update<Element>(scores, weights, scale_log2, tile == 0);
          if (tile > 0) rescale_rows(output, rescale);
          add_values(output, weights, shared.stage(cursor.stage) + first_slab * kAtomBytes);
        }
        release();
      }

      if (!has_columns) continue;
      if (kFindsLargest && member == 0) largest.store(problem, piece, first_row);
      if (piece.invalid) softmax.invalidate();
      const RowTotal totals[2] = {softmax.total(0), softmax.total(1)};
      store_piece<Shape, 1>(problem, piece, output, totals, first_row, first_slab, shared.staging[warp]);
    }
  }

  static __device__ void write_score_parts(float4 (&parts)[kKeyGroups][kWarpThreads], const Queries& queries,
                                           SharedAddress keys, int member) {
    const int lane = lane_index();
    const int first_group = member / 2 * kOwnKeyGroups;
    keys += swizzled_offset(first_group * kAtomRows + lane % kAtomRows, member % 2 * 4 + lane / kAtomRows,
                            Ring::kGroupBytes);
    // Separate sums for the two steps halve the chain of dependent products.
    float sums[kOwnKeyGroups][2][4] = {};
#pragma unroll
    for (int slab = 0; slab < kKeySlabs; ++slab) {
#pragma unroll
      for (int group = 0; group < kOwnKeyGroups; ++group) {
        const Fragment key = load_matrices(keys + group * Ring::kGroupBytes + slab * kAtomBytes);
        warp_mma<Element>(sums[group][0], queries[slab][0], key.word);
        warp_mma<Element>(sums[group][1], queries[slab][1], key.word + 2);
      }
    }
#pragma unroll
    for (int group = 0; group < kOwnKeyGroups; ++group) {
      const auto& [a, b] = sums[group];
      parts[first_group + group][lane] = {a[0] + b[0], a[1] + b[1], a[2] + b[2], a[3] + b[3]};
    }
  }

  static __device__ void add_values(Output& output, const Weights& weights, SharedAddress values) {
#pragma unroll
    for (int key = 0; key < kTileKeys; key += 16) {
      const Fragment& left = weights[key / 16];
#pragma unroll
      for (int step = 0; step < 4 * kOwnSlabs; ++step) {
        const Fragment value =
            load_matrices_transposed(values + step / 4 * kAtomBytes + key / kAtomRows * Ring::kGroupBytes +
                                     (fragment_offset(0, 0, Ring::kGroupBytes) ^ step % 4 * 2 * kChunkBytes));
        warp_mma<Element>(output + 8 * step, left, value.word);
        warp_mma<Element>(output + 8 * step + 4, left, value.word + 2);
      }
    }
  }
};

}  // namespace jax_mla::latent
