// The gradients of the indexer's queries, keys and weights, from those of its scores.
//
// A block takes a pair of queries, and gathers the keys of either in tiles. Only a query that has keys in a
// tile is multiplied with it. With A[key, head] the score's gradient where q . k is positive, and otherwise
// 0:
//
//   dk = A (weights * q)        dq = weights * A^T k        d_weights = q . A^T k
//
// Two warpgroups take tiles in turn, make A, and add dk to its sums. Those atomics bound the kernel, and
// while one warpgroup is held up by them, the other multiplies. The third loads the keys and sums A^T k.
#include <cfloat>

#include "common/copy.cuh"
#include "common/launch.cuh"
#include "common/registers.cuh"
#include "common/store.cuh"
#include "common/wgmma.cuh"
#include "loss/fixed_point.cuh"

namespace jax_mla::loss {
namespace {

constexpr int kTileKeys = 64, kStages = 4, kThreads = 3 * kWarpgroupThreads;
constexpr int kPairHeads = 2 * kMaxIndexHeads, kSteps = kIndexDim / 16, kRowBytes = 2 * kIndexDim;
constexpr int kKeySlabBytes = kTileKeys * kSlabBytes, kQuerySlabBytes = kPairHeads * kSlabBytes;
constexpr int kStepRowBytes = 16 * kSlabBytes;
constexpr int kQuerySideBarrier = 1;
// Below this share of the atomics, writing a union costs more than it saves.
constexpr float kLeastSaving = 0.03f;

struct Shared {
  alignas(kAtomBytes) uint8_t queries[2][kQuerySlabBytes];
  uint8_t weighted_queries[2][kQuerySlabBytes];
  struct {
    uint8_t keys[2][kKeySlabBytes];
    uint8_t passed[2][kKeySlabBytes];  // A, for each query.
  } stages[kStages];
  StagingAtom staging[4];
  struct {
    int keys[kTileKeys];
    float gradients[2][kTileKeys];
  } entries[kStages];
  Barrier keys_full[kStages], passed_full[kStages];
};

template <class Element, bool kIsFixed>
struct Block {
  using Two = std::conditional_t<std::is_same_v<Element, Bf16>, __nv_bfloat162, __half2>;
  using Sums = float[kIndexDim / 2];

  const GradientParams& params;
  Shared& shared;
  const Pair pair{params};
  const int tiles = warp_uniform(ceil_div(pair.count, kTileKeys));
  // The first query's tiles end here, and the second's begin there.
  const int end_of_first = warp_uniform(ceil_div(pair.middle.end, kTileKeys));
  const int start_of_second = warp_uniform(pair.middle.begin / kTileKeys);
  const int warp = warp_index() % 4, lane = lane_index();

  __device__ void run() const {
    const int warpgroup = warp_index() / 4;
    if (warpgroup == 2) {
      Entry entries[kStages];
#pragma unroll
      for (int tile = 0; tile < kStages; ++tile) entries[tile] = entry_to_load(tile);
#pragma unroll
      for (int tile = 0; tile < kStages; ++tile) load_keys(tile, entries[tile]);
    }
    const float unit = weight_unit();
    if (warpgroup < 2 && tiles > 0) load_queries(1.f / unit);
    fence_async_proxy();
    __syncthreads();
    if (warpgroup < 2) {
      resize_registers<even_registers(kThreads), 144>();
      run_key_side(warpgroup, unit / kGradientGain);
    } else {
      resize_registers<even_registers(kThreads), 216>();
      run_query_side();
    }
  }

 private:
  __device__ bool has_keys(int member, int tile) const {
    return member == 0 ? tile < end_of_first : tile >= start_of_second;
  }

  __device__ bool exists(int member, int head) const { return member < pair.members && head < params.heads; }

  __device__ int64_t head_index(int member, int head) const {
    return int64_t{pair.first_token + member} * params.heads + head;
  }

  // With the cotangent of the query's loss.
  __device__ float weight_of(int member, int head) const {
    if (!exists(member, head)) return 0.f;
    return __ldg(params.weights + head_index(member, head)) *
           __ldg(params.d_losses + pair.first_token + member);
  }

  // The weighted queries are counted in this power of two, so that fp16 holds them.
  __device__ float weight_unit() const {
    if constexpr (std::is_same_v<Element, Bf16>) return 1.f;
    float largest = 0x1p-100f;
    for (int row = lane; row < kPairHeads; row += kWarpThreads) {
      const float size = fabsf(weight_of(row / kMaxIndexHeads, row % kMaxIndexHeads));
      if (size < 0x1p100f) largest = fmaxf(largest, size);
    }
    return 2.f * __int_as_float(__float_as_int(warp_max(largest)) & 0x7f800000);
  }

  // A thread takes 16 columns at a time.
  __device__ void load_queries(float per_unit) const {
    constexpr int kPassRows = 2 * kWarpgroupThreads / kSteps, kPasses = kPairHeads / kPassRows;
    const int step = threadIdx.x % kSteps;
    Fragment values[kPasses][2];
    float weights[kPasses];
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const int row = pass * kPassRows + threadIdx.x / kSteps;
      const int member = row / kMaxIndexHeads, head = row % kMaxIndexHeads;
      const Fragment* source =
          static_cast<const Fragment*>(params.q) + 2 * (head_index(member, head) * kSteps + step);
      for (int half = 0; half < 2; ++half) values[pass][half] = load_if(exists(member, head), source + half);
      weights[pass] = weight_of(member, head) * per_unit;
    }
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      // A zero in A would not keep one query's NaN from the other's keys.
      const auto weigh = [&](float value) {
        return fabsf(value * weights[pass]) <= FLT_MAX ? value * weights[pass] : 0.f;
      };
      // In this order of columns, a thread's accumulator has four neighbouring columns of dk.
      Fragment weighted[2];
#pragma unroll
      for (int word = 0; word < 8; ++word) {
        const float2 two = unpack<Element>(values[pass][word / 4].word[word % 4]);
        weighted[word % 2].word[word / 2] = pack<Element>(weigh(two.x), weigh(two.y));
      }
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int offset = swizzled_offset(pass * kPassRows + threadIdx.x / kSteps, step % 4 * 2 + half);
        store_shared(shared_address(shared.queries[step / 4]) + offset, values[pass][half].word);
        store_shared(shared_address(shared.weighted_queries[step / 4]) + offset, weighted[half].word);
      }
    }
  }

  // A warp copies 16 keys of a tile, and a lane finds one of them for one of the queries.
  __device__ Entry entry_to_load(int tile) const {
    return pair.entry(tile * kTileKeys + 16 * warp + lane % 16, lane / 16);
  }

  __device__ void load_keys(int tile, const Entry& entry) const {
    if (tile >= tiles) return;
    const int stage = tile % kStages, vector = lane % 16, member = lane / 16, own_key = pair.key_of(entry);
    shared.entries[stage].keys[16 * warp + vector] = own_key;
    copy_value_async(shared.entries[stage].gradients[member][16 * warp + vector],
                     pair.gradient_of(entry, member), Pair::has(entry, member));
    const uint8_t* const source = static_cast<const uint8_t*>(params.k) + vector * kVectorBytes;
    const SharedAddress target = shared_address(shared.stages[stage].keys[vector / kSlabVectors]);
#pragma unroll
    for (int pass = 0; pass < 8; ++pass) {
      const int row = 2 * pass + lane / 16, key = __shfl_sync(kAllLanes, own_key, row);
      copy_vector_async(target + swizzled_offset(16 * warp + row, vector % kSlabVectors),
                        source + int64_t{key} * kRowBytes, key >= 0);
    }
    shared.keys_full[stage].arrive_after_async_copies();
    shared.keys_full[stage].arrive_as_warp();
  }

  __device__ void run_key_side(int first_tile, float unit) const {
#pragma unroll 1
    for (int tile = first_tile; tile < tiles; tile += 2) {
      const int stage = tile % kStages;
      shared.keys_full[stage].wait(tile / kStages % 2);
      fence_async_proxy();
      int keys[2];
      uint32_t gradients[2];
      KeyBound bounds[2];
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const auto& entries = shared.entries[stage];
        const int row = 16 * warp + 8 * half + lane_row();
        gradients[half] = pack_gradients<Element>(entries.gradients[0][row], entries.gradients[1][row]);
        keys[half] = gradients[half] & 0x7fff7fff ? entries.keys[row] : -1;
        if constexpr (kIsFixed) bounds[half] = params.bounds[max(keys[half], 0)];
      }
      Sums dk;
      if (has_keys(0, tile) && has_keys(1, tile)) {
        multiply_keys<2>(dk, stage, 0, gradients);
      } else {
        multiply_keys<1>(dk, stage, has_keys(1, tile), gradients);
      }
#pragma unroll
      for (int half = 0; half < 2; ++half)
        add_to_dk(dk, half, keys[half], kIsFixed ? __fdividef(unit, unit_of(bounds[half])) : unit);
    }
  }

  // Makes A and dk for `kMembers` queries, from the `first` on.
  template <int kMembers>
  __device__ void multiply_keys(Sums& dk, int stage, int first, const uint32_t (&gradients)[2]) const {
    constexpr int kHeads = kMembers * kMaxIndexHeads;
    const int skipped_bytes = first * kMaxIndexHeads * kSlabBytes;
    const auto keys = summed_over_columns(shared_address(shared.stages[stage].keys));
    const auto queries = summed_over_columns(shared_address(shared.queries) + skipped_bytes);
    float products[kHeads / 2];
    cute::warpgroup_arrive();
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      wgmma<Element>(products, keys + step_offset(step, kTileKeys), queries + step_offset(step, kPairHeads),
                     step > 0);
    }
    wgmma_commit();
    wgmma_wait(products);

    Fragment passed[kHeads / 16];
    to_fragments<Element>(passed, products);
#pragma unroll
    for (int step = 0; step < kHeads / 16; ++step) {
      const int member = first + step / 4;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        uint32_t& word = passed[step].word[i];
        word = __hgt2_mask(reinterpret_cast<const Two&>(word), Two{}) &
               __byte_perm(gradients[i % 2], 0, member ? 0x3232 : 0x1010);
      }
      store_matrices(
          shared_address(shared.stages[stage].passed[member]) + fragment_offset(16 * warp, step % 4),
          passed[step]);
    }
    fence_async_proxy();
    shared.passed_full[stage].arrive_as_warp();

    const auto weighted =
        summed_over_rows(shared_address(shared.weighted_queries) + skipped_bytes, kQuerySlabBytes);
    cute::warpgroup_arrive();
#pragma unroll
    for (int step = 0; step < kHeads / 16; ++step)
      wgmma<Element>(dk, passed[step], weighted + step * kStepRowBytes, step > 0);
    wgmma_commit();
    wgmma_wait(dk);
  }

  // The lanes of two neighbouring rows trade halves, so that eight of them add a whole line of one key.
  __device__ void add_to_dk(const Sums& dk, int half, int own_key, float factor) const {
    const bool is_odd = lane & 4;
    const int other_key = __shfl_xor_sync(kAllLanes, own_key, 4);
    const int keys[2] = {is_odd ? other_key : own_key, is_odd ? own_key : other_key};
#pragma unroll
    for (int line = 0; line < kIndexDim / 32; ++line) {
      float fours[2][4];
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        const int i = 16 * line + j / 2 * 4 + 2 * half + j % 2;
        const float low = dk[i] * factor, high = dk[i + 8] * factor;
        const float received = __shfl_xor_sync(kAllLanes, select(is_odd, low, high), 4);
        fours[0][j] = select(is_odd, received, low);
        fours[1][j] = select(is_odd, high, received);
      }
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        const auto& [a, b, c, d] = fours[row];
        if (keys[row] < 0) continue;
        const int64_t key = keys[row];
        const int four = 8 * line + lane % 8;
        if constexpr (kIsFixed) {
          add_fixed(fixed_sums_of(params, key, four), a, b);
          add_fixed(fixed_sums_of(params, key, four) + 8, c, d);
        } else {
          add_atomically(reinterpret_cast<float4*>(params.dk + key * kIndexDim) + four, {a, b, c, d});
        }
      }
    }
  }

  __device__ void run_query_side() const {
    Sums sums[2] = {};
#pragma unroll 1
    for (int tile = 0; tile < tiles; ++tile) {
      const int stage = tile % kStages;
      const Entry later = entry_to_load(tile + kStages);
      const auto keys = summed_over_rows(shared_address(shared.stages[stage].keys), kKeySlabBytes);
      const auto passed = summed_over_rows(shared_address(shared.stages[stage].passed), kKeySlabBytes);
      shared.passed_full[stage].wait(tile / kStages % 2);
#pragma unroll
      for (int member = 0; member < 2; ++member) {
        if (!has_keys(member, tile)) continue;
        wgmma_begin(sums[member]);
#pragma unroll
        for (int step = 0; step < kTileKeys / 16; ++step) {
          wgmma<Element>(sums[member], passed + (member * kKeySlabBytes + step * kStepRowBytes),
                         keys + step * kStepRowBytes);
        }
        wgmma_commit();
        wgmma_wait(sums[member]);
      }
      sync_threads(kQuerySideBarrier, kWarpgroupThreads);
      load_keys(tile + kStages, later);
    }
#pragma unroll
    for (int member = 0; member < 2; ++member) store_query(sums[member], member);
  }

  __device__ void store_query(Sums& sums, int member) const {
    if (member >= pair.members) return;
    const int heads[2] = {16 * warp + lane_row(), 16 * warp + 8 + lane_row()};
    const float weights[2] = {weight_of(member, heads[0]), weight_of(member, heads[1])};
    // A query without keys may hold NaN.
    const auto times = [](float sum, float factor) { return sum == 0.f ? 0.f : sum * factor; };
    float d_weights[2] = {};
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      const Fragment q = load_matrices(shared_address(shared.queries[step / 4]) +
                                       fragment_offset(member * kMaxIndexHeads + 16 * warp, step % 4));
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const float2 two = unpack<Element>(q.word[i / 2]);
        float& sum = sums[8 * step + i];
        d_weights[half_of(i)] += times(sum, i % 2 ? two.y : two.x);
        sum = times(sum, weights[half_of(i)] / kGradientGain);
      }
    }
    const float d_loss = params.d_losses[pair.first_token + member] / kGradientGain;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float d_weight = times(row_sum(d_weights[half]), d_loss);
      if (lane_column() == 0 && heads[half] < params.heads)
        params.d_weights[head_index(member, heads[half])] = d_weight;
    }
    store_rows<Element>(
        sums, {1.f, 1.f}, heads, shared.staging[warp], [&](int head, int slab, int vector, uint4 bytes) {
          uint8_t* row = static_cast<uint8_t*>(params.dq) + head_index(member, head) * kRowBytes;
          store_if(head < params.heads, row + slab * kSlabBytes + vector * kVectorBytes, bytes);
        });
  }
};

template <class Element, bool kIsFixed>
__global__ void __launch_bounds__(kThreads, 1)
    gradient_kernel(const __grid_constant__ GradientParams params) {
  Shared& shared = dynamic_shared<Shared>();
  if (threadIdx.x < kStages) {
    shared.keys_full[threadIdx.x].init(kWarpgroupThreads + kWarpgroupThreads / kWarpThreads);
    shared.passed_full[threadIdx.x].init(kWarpgroupThreads / kWarpThreads);
  }
  __syncthreads();
  Block<Element, kIsFixed>{params, shared}.run();
}

template <class Element>
void launch_for(const GradientParams& params, Stream stream) {
  const int tokens = params.batch * params.q_len, pairs = ceil_div(tokens, 2);
  if (params.unions.keys != nullptr) {
    launch_unions({.tokens = tokens,
                   .queries = 2,
                   .topk = params.width,
                   .indices = params.indices,
                   .key_limit = params.kv_len,
                   .tokens_per_length = 1,
                   .least_saving = kLeastSaving,
                   .unions = params.unions},
                  stream);
  }
  const int keys = params.batch * params.kv_len;
  if (params.query_sizes == nullptr) {
    stream.fill_bytes(params.dk, 0, keys * sizeof(float) * kIndexDim);
    return launch<Shared>(gradient_kernel<Element, false>, {pairs, kThreads, stream}, ordinary(), params);
  }
  stream.fill_bytes(params.bounds, 0, keys * sizeof(KeyBound));
  stream.fill_bytes(params.fixed_sums, 0, keys * sizeof(int) * kIndexDim);
  for (const bool knows_largest : {false, true})
    launch(bound_kernel<Element>, {pairs, kFixedThreads, stream}, ordinary(), params, knows_largest);
  launch<Shared>(gradient_kernel<Element, true>, {pairs, kThreads, stream}, ordinary(), params);
  launch(unfix_kernel, {ceil_div(keys, kFixedThreads / kWarpThreads), kFixedThreads, stream}, ordinary(),
         params);
}

}  // namespace

void launch_gradients(const GradientParams& params, Stream stream) {
  (params.element == ElementType::kBf16 ? launch_for<Bf16> : launch_for<Fp16>)(params, stream);
}

}  // namespace jax_mla::loss
