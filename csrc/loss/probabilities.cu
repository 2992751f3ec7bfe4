// The attention's probabilities, summed over heads, for every key that a query sees.
//
// This is a matrix product whose summed axis runs over all heads' columns, with an exponential after each
// head. A block keeps one tile of sums in registers. Its two warpgroups take turns on the tensor cores, so
// that one's exponentials overlap the other's products. Each has a ring of its own for its queries. The L2
// could not feed all blocks alone, so the two of a cluster share their keys.
#include "common/copy.cuh"
#include "common/launch.cuh"
#include "common/registers.cuh"
#include "common/softmax.cuh"
#include "common/store.cuh"
#include "common/wgmma.cuh"
#include "loss/tiles.cuh"

namespace jax_mla::loss {
namespace {

constexpr int kTileKeys = kProbabilityTileKeys, kWarpgroupQueries = 64, kBlockQueries = 2 * kWarpgroupQueries;
constexpr int kKeyStages = 5, kQueryStages = 4;
constexpr int kQueryBytes = kWarpgroupQueries * kSlabBytes, kKeyBytes = kTileKeys * kSlabBytes;
constexpr int kMathWarps = 8, kThreads = 3 * kWarpgroupThreads;
constexpr int kFirstTurnBarrier = 1;
// A warpgroup's lead over the other. It must leave the keys' ring room to load ahead.
constexpr int kTurnSlabs = 3;
static_assert(kProbabilityTileQueries == 2 * kBlockQueries);

struct Problem : ProbabilityParams {
  CUtensorMap q_maps[2], k_maps[2];
  int nope_slabs, slabs;
  int resident_slab;  // The keys' rope part, if all heads share it and it is one slab. Otherwise -1.
};

struct Shared {
  alignas(kAtomBytes) uint8_t queries[2][kQueryStages][kQueryBytes];
  uint8_t keys[kKeyStages + 1][kKeyBytes];  // The last is for the resident slab.
  StagingAtom staging[kMathWarps];
  Barrier queries_full[2][kQueryStages], queries_empty[2][kQueryStages];
  Barrier keys_full[kKeyStages + 1], keys_empty[kKeyStages + 1];
};

// Calls `use` with this block's half of each of its cluster's tiles.
template <class Use>
__device__ void for_each_tile(const Problem& problem, Use use) {
  const int count = warp_uniform(*problem.tile_count);
#pragma unroll 1
  for (int index = blockIdx.x / 2; index < count; index += gridDim.x / 2) {
    const Tile tile = problem.tiles[index];
    use(Tile{tile.row, tile.first_query + int(blockIdx.x % 2) * kBlockQueries, tile.first_key});
  }
}

template <class Load>
__device__ void for_each_slab(const Problem& problem, Load load) {
  for_each_tile(problem, [&](const Tile& tile) {
#pragma unroll 1
    for (int head = 0; head < problem.q[0].heads; ++head) {
#pragma unroll 1
      for (int slab = 0; slab < problem.slabs; ++slab) {
        const int part = slab >= problem.nope_slabs;
        load(tile, head, slab, part, (slab - part * problem.nope_slabs) * kSlabColumns);
      }
    }
  });
}

__device__ void load_queries(const Problem& problem, Shared& shared, int warpgroup) {
  RingCursor<kQueryStages> cursor;
  for_each_slab(problem, [&](const Tile& tile, int head, int, int part, int column) {
    shared.queries_empty[warpgroup][cursor.stage].wait(cursor.previous_phase());
    if (elect_one()) {
      Barrier& landed = shared.queries_full[warpgroup][cursor.stage];
      landed.arrive_expecting(kQueryBytes);
      copy_box(shared_address(shared.queries[warpgroup][cursor.stage]), problem.q_maps[part],
               {column, head, tile.first_query + warpgroup * kWarpgroupQueries, tile.row}, landed);
    }
    __syncwarp();
    cursor.advance();
  });
}

// Each block loads half of a slab for both.
__device__ void load_keys(const Problem& problem, Shared& shared) {
  RingCursor<kKeyStages> cursor;
  RingCursor<1> resident;
  const int rank = blockIdx.x % 2;
  for_each_slab(problem, [&](const Tile& tile, int head, int slab, int part, int column) {
    const bool is_resident = slab == problem.resident_slab;
    if (is_resident && head > 0) return;
    const int stage = is_resident ? kKeyStages : cursor.stage;
    const int kv_head = head / (problem.q[0].heads / problem.k[part].heads);
    shared.keys_empty[stage].wait(is_resident ? resident.previous_phase() : cursor.previous_phase());
    if (elect_one()) {
      shared.keys_full[stage].arrive_expecting(kKeyBytes);
      copy_box_to_pair(shared_address(shared.keys[stage]) + rank * kKeyBytes / 2, problem.k_maps[part],
                       {column, kv_head, tile.first_key + rank * kTileKeys / 2, tile.row},
                       shared.keys_full[stage]);
    }
    __syncwarp();
    is_resident ? resident.advance() : cursor.advance();
  });
}

// A warp's sums leave in whole lines, since the way out of a multiprocessor is narrow.
__device__ void store_sums(const Problem& problem, const Tile& tile, const float (&sums)[kTileKeys / 2],
                           int warp, StagingAtom& staging) {
  constexpr int kLineFloats = kSlabBytes / sizeof(float);
  const int lane = lane_index(), vector = lane % kSlabVectors;
  uint8_t* const bytes = reinterpret_cast<uint8_t*>(&staging);
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int query = tile.first_query + 16 * warp + 8 * half + lane / kSlabVectors;
    float* const row = problem.sums + (int64_t{tile.row} * problem.q_len + query) * problem.width;
#pragma unroll
    for (int line = 0; line < kTileKeys / kLineFloats; ++line) {
#pragma unroll
      for (int eight = 0; eight < 4; ++eight) {
        const int i = 16 * line + 4 * eight + 2 * half;
        *reinterpret_cast<float2*>(bytes + swizzled_offset(lane_row(), 2 * eight + lane % 4 / 2) +
                                   lane % 2 * sizeof(float2)) = {sums[i], sums[i + 1]};
      }
      __syncwarp();
#pragma unroll
      for (int later = 0; later < kAtomRows; later += 4) {
        store_if(query + later < problem.q_len,
                 row + int64_t{later} * problem.width + tile.first_key + line * kLineFloats + 4 * vector,
                 staging.vectors[swizzled_offset(later + lane / kSlabVectors, vector) / kVectorBytes]);
      }
      __syncwarp();
    }
  }
}

template <class Element>
__device__ void multiply(const Problem& problem, Shared& shared, int warp) {
  const int warpgroup = warp / 4, heads = problem.q[0].heads, lane = lane_index();
  const float scale = problem.scale * kLog2E;
  const int last_of_turn = min(problem.slabs, kTurnSlabs) - 1;
  RingCursor<kQueryStages> query_cursor;
  RingCursor<kKeyStages> key_cursor;
  RingCursor<1> resident;

  if (warpgroup == 1) signal_threads(kFirstTurnBarrier, 2 * kWarpgroupThreads);
  for_each_tile(problem, [&](const Tile& tile) {
    const auto totals_of = [&](int half) {
      const int query = min(tile.first_query + 16 * warp + 8 * half + lane_row(), problem.q_len - 1);
      return (tile.row * problem.q_len + query) * heads;
    };
    const int totals[2] = {totals_of(0), totals_of(1)};
    float sums[kTileKeys / 2] = {};
#pragma unroll 1
    for (int head = 0; head < heads; ++head) {
      const float log2_sum_exp[2] = {__ldg(problem.log2_sum_exp + totals[0] + head),
                                     __ldg(problem.log2_sum_exp + totals[1] + head)};
      float logits[kTileKeys / 2];
      int query_stage = 0, key_stage = 0;
      const auto release = [&](bool is_held) {
        shared.queries_empty[warpgroup][query_stage].arrive_if(is_held & (lane == 0));
        const bool stays = (key_stage == kKeyStages) & (head < heads - 1);
        shared.keys_empty[key_stage].arrive_in_block_if(lane, is_held & !stays & (lane < 2));
      };
      sync_threads(kFirstTurnBarrier + warpgroup, 2 * kWarpgroupThreads);
#pragma unroll 1
      for (int slab = 0; slab < problem.slabs; ++slab) {
        const bool is_resident = slab == problem.resident_slab;
        const int stage = is_resident ? kKeyStages : key_cursor.stage;
        const auto queries =
            summed_over_columns(shared_address(shared.queries[warpgroup][query_cursor.stage]));
        const auto keys = summed_over_columns(shared_address(shared.keys[stage]));
        shared.queries_full[warpgroup][query_cursor.stage].wait(query_cursor.phase);
        shared.keys_full[stage].wait(is_resident ? resident.phase : key_cursor.phase);
        cute::warpgroup_arrive();
#pragma unroll
        for (int step = 0; step < 4; ++step)
          wgmma<Element>(logits, queries + 32 * step, keys + 32 * step, slab + step > 0);
        wgmma_commit();
        cute::warpgroup_wait<1>();
        release(slab > 0);
        query_stage = query_cursor.stage, key_stage = stage;
        query_cursor.advance();
        if (!is_resident) key_cursor.advance();
        if (slab == last_of_turn) signal_threads(kFirstTurnBarrier + 1 - warpgroup, 2 * kWarpgroupThreads);
      }
      wgmma_wait(logits);
      release(true);
#pragma unroll
      for (int i = 0; i < kTileKeys / 2; ++i)
        sums[i] += fast_exp2(fmaf(logits[i], scale, -log2_sum_exp[half_of(i)]));
    }
    // The forward pass summed in another order, and with huge logits that alone could overflow.
#pragma unroll
    for (float& sum : sums) sum = min_keeping_nan(sum, heads);
    resident.advance();
    store_sums(problem, tile, sums, warp, shared.staging[warp]);
  });
  if (warpgroup == 0) sync_threads(kFirstTurnBarrier, 2 * kWarpgroupThreads);
}

template <class Element>
__global__ void __launch_bounds__(kThreads, 1) probability_kernel(const __grid_constant__ Problem problem) {
  Shared& shared = dynamic_shared<Shared>();
  if (threadIdx.x < 2 * kQueryStages) {
    shared.queries_full[threadIdx.x % 2][threadIdx.x / 2].init(1);
    shared.queries_empty[threadIdx.x % 2][threadIdx.x / 2].init(kMathWarps / 2);
  }
  if (threadIdx.x <= kKeyStages) {
    shared.keys_full[threadIdx.x].init(1);
    shared.keys_empty[threadIdx.x].init(2 * kMathWarps);
  }
  fence_barrier_init();
  cute::cluster_sync();
  const int warp = warp_index();
  if (warp < kMathWarps) {
    resize_registers<even_registers(kThreads), 232>();
    multiply<Element>(problem, shared, warp);
  } else {
    resize_registers<even_registers(kThreads), 40>();
    if (warp < kMathWarps + 2) load_queries(problem, shared, warp - kMathWarps);
    if (warp == kMathWarps + 2) load_keys(problem, shared);
  }
  cute::cluster_sync();  // A block must outlive the other's arrivals at its barriers.
}

CUtensorMap map_of(const Part& part, int batch, int tokens, int box_tokens) {
  const int64_t row_bytes = 2 * part.row_width, token_bytes = row_bytes * part.heads;
  return make_tensor_map(part.data, {{part.width, 2, kSlabColumns},
                                     {part.heads, row_bytes, 1},
                                     {tokens, token_bytes, box_tokens},
                                     {batch, token_bytes * tokens, 1}});
}

}  // namespace

void launch_probabilities(const ProbabilityParams& params, Stream stream) {
  Problem problem = {params};
  for (int part = 0; part < 2 && params.q[part].width > 0 && !stream.is_dry_run; ++part) {
    problem.q_maps[part] = map_of(params.q[part], params.batch, params.q_len, kWarpgroupQueries);
    problem.k_maps[part] = map_of(params.k[part], params.batch, params.kv_len, kTileKeys / 2);
  }
  const int rope_slabs = ceil_div(params.q[1].width, kSlabColumns);
  problem.nope_slabs = ceil_div(params.q[0].width, kSlabColumns);
  problem.slabs = problem.nope_slabs + rope_slabs;
  problem.resident_slab = rope_slabs == 1 && params.k[1].heads == 1 ? problem.nope_slabs : -1;

  stream.fill_bytes(params.tile_count, 0, sizeof(int));
  launch(list_tiles_kernel, {params.batch * bands_in_a_row(params.q_len), kBandTiles * kWarpThreads, stream},
         ordinary(), params);
  const int clusters = std::min(params.most_tiles, multiprocessor_count() / 2);
  launch<Shared>(params.element == ElementType::kBf16 ? probability_kernel<Bf16> : probability_kernel<Fp16>,
                 {2 * clusters, kThreads, stream}, in_clusters_of(2), problem);
}

}  // namespace jax_mla::loss
