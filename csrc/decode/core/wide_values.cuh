// The value warpgroups of the wide core: they multiply weights by values, and store the result.
#pragma once

#include "common/wgmma.cuh"
#include "decode/core/epilogue.cuh"

namespace jax_mla::decode {

// The weights in a stage, for 16 keys from step 0 on; a step is two groups.
template <class Core>
__device__ inline Operand<Major::K> weights_in(SharedAddress stage) {
  return {stage + Core::kWeightSlab * kAtomBytes, Core::Ring::kGroupBytes, kAtomRows * kVectorBytes, false};
}

template <class Core>
__device__ inline void release_part(const Problem& problem, typename Core::Shared& shared, int stage,
                                    int part, int lane) {
  shared.ring.empty[stage][part].arrive_in_block_if(lane, lane < problem.schedule.geometry.cluster_blocks);
}

// Passed through a shuffle, or ptxas reads the special register again in every tile.
__device__ inline int pinned_lane_index() { return __shfl_sync(kAllLanes, lane_index(), lane_index()); }

// Each warpgroup takes half of the columns of each part of a stage.
template <class Core>
__device__ inline void accumulate_values(const Problem& problem, typename Core::Shared& shared, int warp) {
  constexpr int kGroupBytes = Core::Ring::kGroupBytes;
  constexpr int kOwnSlabs = Core::kValueSlabs / 4, kOwnColumns = kOwnSlabs * kSlabColumns;
  const int lane = pinned_lane_index();
  const int row_pair = warp % 4 * 8 + lane_row();
  const int first_slab = warp / 4 * kOwnSlabs;
  typename Core::Ring::Cursor cursor;
  for (int index = 0, results = 0;; ++index) {
    cursor.advance();  // Past the queries.
    const Piece& piece = shared.ring.await_piece(index);
    for_segments<Core>(piece, [&](int segment, int first_key, int end_key) {
      float output[kOwnColumns] = {};
      RowTotal totals[2];
      for (int key = first_key; key < end_key; key += Core::kTileKeys, cursor.advance()) {
        shared.weights_ready[cursor.stage].wait(cursor.phase);
        const float2 rescale = shared.rescale[cursor.stage][row_pair];
        fence_async_proxy();  // For the weights, and for gathered rows.
        if (key > first_key) rescale_rows(output, rescale);
        const auto weights = weights_in<Core>(shared.stage(cursor.stage));
        const auto values =
            summed_over_rows(shared.stage(cursor.stage) + first_slab * kAtomBytes, kAtomBytes, kGroupBytes);
        wgmma_begin(output);
        // Two slabs at a time is also the most that ptxas accepts in a block of 512 threads.
#pragma unroll
        for (int part = 0; part < 2; ++part) {
#pragma unroll
          for (int step = 0; step < Core::kKeySteps; ++step) {
            wgmma<typename Core::Element>(
                columns<kOwnColumns>(output, part * kOwnColumns), weights + 2 * step * kGroupBytes,
                values + (2 * step * kGroupBytes + Core::part_begin(part) * kAtomBytes));
          }
          wgmma_commit();
        }
        // Read while the last stage is still held: once it is free, later pieces can overwrite them.
        if (key + Core::kTileKeys == end_key) [[unlikely]] {
          for (int half = 0; half < 2; ++half) totals[half] = shared.totals_of(results, row_pair)[half];
        }
        cute::warpgroup_wait<1>();
        release_part<Core>(problem, shared, cursor.stage, 0, lane);
        wgmma_wait(output);
        release_part<Core>(problem, shared, cursor.stage, 1, lane);
      }
      store_piece<Core, 2>(problem, piece, segment, output, totals, warp % 4 * 16, first_slab,
                           shared.staging[warp]);
      ++results;
    });
    if (warp_uniform(piece.is_last)) return;
  }
}

// One warp's room for turning 16 rows by 64 columns of a transposed output round.
struct TransposeScratch {
  float rows[16][kSlabColumns + 8];
};

// Hopper's FP8 products keep only about 14 bits of a running sum, too few for thousands of keys, so FP8
// values are widened to fp16. To do that in registers, which only a left operand can come from, the product
// is transposed: a warp has 64 columns of the values down, as four tiles of 16, and all 64 query rows across.
template <class Core>
struct Fp8Values {
  static constexpr int kGroupBytes = Core::Ring::kGroupBytes;
  // In tile t, a thread's two rows are the columns 16 t + 2 * lane_row() and the one after.
  using Output = float[4][Core::kRows / 2];

  static __device__ void run(const Problem& problem, typename Core::Shared& shared, int warp) {
    const int lane = pinned_lane_index();
    const bool has_columns = warp < Core::kValueSlabs;
    const int own_offset =
        warp / 2 * kAtomBytes + swizzled_offset(lane % 16, warp % 2 * 4 + lane / 16, kGroupBytes);
    typename Core::Ring::Cursor cursor;
    for (int index = 0, results = 0;; ++index) {
      cursor.advance();  // Past the queries.
      const Piece& piece = shared.ring.await_piece(index);
      for_segments<Core>(piece, [&](int segment, int first_key, int end_key) {
        Output output = {};
        for (int key = first_key; key < end_key; key += Core::kTileKeys, cursor.advance()) {
          shared.weights_ready[cursor.stage].wait(cursor.phase);
          if (has_columns) add_tile(output, shared, cursor.stage, own_offset, lane, key == first_key);
#pragma unroll
          for (int part = 0; part < 2; ++part) release_part<Core>(problem, shared, cursor.stage, part, lane);
        }
        if (has_columns) store(problem, shared, piece, segment, results, output, warp);
        ++results;
      });
      if (warp_uniform(piece.is_last)) return;
    }
  }

 private:
  static __device__ void add_tile(Output& output, typename Core::Shared& shared, int stage, int own_offset,
                                  int lane, bool first) {
    // Each holds 16 keys by two tiles, as pairs of columns.
    Fragment codes[2];
    const auto load = [&](int step) {
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        codes[i] = load_matrices_transposed(shared.stage(stage) + 2 * step * kGroupBytes +
                                            (own_offset ^ 2 * i * kVectorBytes));
      }
    };
    const float2 some_factors = shared.rescale[stage][lane];
    load(0);
    fence_async_proxy();  // For the weights.
    if (!first && __any_sync(kAllLanes, some_factors.x != 1.f || some_factors.y != 1.f)) [[unlikely]] {
#pragma unroll
      for (int i = 0; i < Core::kRows / 2; ++i) {
        const int row = column_of(i) + lane_column();
        const float2& factors = shared.rescale[stage][row / 16 * 8 + row % 8];
#pragma unroll
        for (auto& tile : output) tile[i] *= column_of(i) / 8 % 2 ? factors.y : factors.x;
      }
    }

    const auto weights = weights_in<Core>(shared.stage(stage));
#pragma unroll
    for (int step = 0; step < Core::kKeySteps; ++step) {
      Fragment values[4];
#pragma unroll
      for (int word = 0; word < 8; ++word) {
        const uint32_t by_column = __byte_perm(codes[word / 4].word[word % 4], 0, 0x3120);
        values[word / 2].word[word % 2 * 2] = e4m3_to_fp16(by_column);
        values[word / 2].word[word % 2 * 2 + 1] = e4m3_to_fp16(by_column, true);
      }
      for (auto& tile : output) pin_registers(tile);
      cute::warpgroup_arrive();
#pragma unroll
      for (int tile = 0; tile < 4; ++tile)
        wgmma<Fp16>(output[tile], values[tile], weights + 2 * step * kGroupBytes);
      wgmma_commit();
      if (step + 1 < Core::kKeySteps) load(step + 1);
      for (auto& tile : output) wgmma_wait(tile);
    }
  }

  static __device__ void store(const Problem& problem, typename Core::Shared& shared, const Piece& piece,
                               int segment, int result, const Output& output, int warp) {
    auto& scratch = shared.raw[warp].rows;
#pragma unroll
    for (int first_row = 0; first_row < Core::kRows; first_row += 16) {
      if (!problem.queries.has_row(piece.block, first_row)) break;
#pragma unroll
      for (int i = first_row / 2; i < first_row / 2 + 8; i += 4) {
#pragma unroll
        for (int tile = 0; tile < 4; ++tile) {
#pragma unroll
          for (int next = 0; next < 2; ++next) {
            reinterpret_cast<float2&>(
                scratch[column_of(i) % 16 + lane_column() + next][16 * tile + 2 * lane_row()]) = {
                output[tile][i + next], output[tile][i + next + 2]};
          }
        }
      }
      __syncwarp();
      float rows[kSlabColumns / 2];
#pragma unroll
      for (int i = 0; i < kSlabColumns / 2; i += 2) {
        reinterpret_cast<float2&>(rows[i]) =
            reinterpret_cast<float2&>(scratch[8 * half_of(i) + lane_row()][column_of(i) + lane_column()]);
      }
      store_piece<Core, 1>(problem, piece, segment, rows,
                           shared.totals_of(result, first_row / 2 + lane_row()), first_row, warp,
                           shared.staging[warp]);
    }
  }
};

}  // namespace jax_mla::decode
