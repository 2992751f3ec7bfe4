// A block finds a group's equal keys with a hash table in shared memory.
//
// The indices of all its queries are numbered in a row, as *picks*. Of those that fall into one bucket, the
// lowest wins, whatever the threads' timing. It *leads* the others that have its key. The rest try again with
// another hash, and whatever loses twice is listed alone.
//
// If the table has a byte for every key, the queries just set their bits there, in half the time.
#include <bit>

#include "common/divisor.h"
#include "common/launch.cuh"
#include "common/unions.h"
#include "common/warp.cuh"

namespace jax_mla {
namespace {

constexpr int kMaxThreads = 1024, kMaxWarps = kMaxThreads / kWarpThreads;
// Odd, so that no two keys have the same product.
constexpr uint32_t kMultipliers[] = {0x9e3779b1, 0x85ebca6b};
// Beside a leader's members: some query has its key twice. All that have it are then listed alone.
constexpr uint32_t kRepeated = 1 << kMaxUnionQueries;

struct Layout {
  int query_warps;  // Each warp has picks of one query.
  int pick_bits;    // There are twice as many buckets as these can count.
  Divisor tokens_per_length;

  // A word for each bucket, then half a word for each pick's followers.
  constexpr int table_words() const { return 2 << pick_bits; }
  constexpr int words() const { return table_words() + (1 << pick_bits) / 2; }
};

// Two counts of up to 16,384 in a word.
__device__ constexpr int low_count(uint32_t counts) { return counts & 0xffff; }
__device__ constexpr int high_count(uint32_t counts) { return counts >> 16; }

__device__ inline uint32_t warp_sum(uint32_t counts) { return __reduce_add_sync(kAllLanes, counts); }

template <int kPicks, bool kOrigins>
class UnionMaker {
 public:
  __device__ UnionMaker(const UnionParams& params, Layout layout) : params(params), layout(layout) {}

  __device__ void run() {
    load_keys();
    Outcome outcome = Outcome::kUndecided;
    if (!kOrigins && params.key_limit <= 4 * layout.words()) outcome = merge_directly();
    if (outcome == Outcome::kUndecided) outcome = merge_by_hashing();
    if (outcome == Outcome::kSavesTooLittle) {
      if (threadIdx.x == 0) params.unions.counts[blockIdx.x] = kNoUnion;
      return;
    }
    write_list();
    if (kOrigins) write_origins();
  }

 private:
  // Once merged, a pick that is listed has its members in the upper half of `leaders`.
  enum class Outcome { kMerged, kSavesTooLittle, kUndecided };
  // Above every pick.
  static constexpr int kUnled = 0xfffe, kSkipped = 0xffff;

  // The compiler would keep what one phase derives from a pick for the next, and spill it.
  __device__ void forget() {
    asm volatile("" : "+r"(own_pick));
#pragma unroll
    for (int i = 0; i < kPicks; ++i) asm volatile("" : "+r"(keys[i]), "+r"(leaders[i]));
  }

  __device__ void end_phase() {
    __syncthreads();
    forget();
  }

  __device__ int pick(int i) const { return own_pick + i * kWarpThreads; }
  __device__ int first_pick() const { return query * layout.query_warps * kPicks * kWarpThreads; }
  __device__ bool follows(int i) const { return leaders[i] < first_pick(); }
  __device__ uint16_t* followers() const { return reinterpret_cast<uint16_t*>(table + layout.table_words()); }

  __device__ void load_keys() {
    const int token = blockIdx.x * params.queries + query;
    const int stored = token < params.tokens ? params.topk : 0;
    const int first = pick(0) - first_pick();
    const int* indices = params.indices + (int64_t{token} * params.topk + first);
    asm volatile("" : "+l"(indices));  // Otherwise each load computes its address from the start.
    int length = stored;
    if (params.lengths != nullptr && stored > 0)
      length = max(__ldg(params.lengths + layout.tokens_per_length.divide(token).quotient), 0);
#pragma unroll
    for (int i = 0; i < kPicks; ++i)
      keys[i] = i * kWarpThreads < stored - first ? __ldg(indices + i * kWarpThreads) : -1;
#pragma unroll
    for (int i = 0; i < kPicks; ++i) {
      const bool counts =
          (i * kWarpThreads < length - first) & (static_cast<unsigned>(keys[i]) < params.key_limit);
      leaders[i] = counts ? kUnled : kSkipped;
      keys[i] = counts ? keys[i] : 4 * lane;  // A bank for each lane.
      asm volatile("" : "+r"(keys[i]), "+r"(leaders[i]));
    }
  }

  __device__ void clear_table(int words, int words_of_ones) {
    for (int word = 4 * threadIdx.x; word < words; word += 4 * blockDim.x) {
      const uint32_t empty = word < words_of_ones ? ~0u : 0;
      *reinterpret_cast<uint4*>(table + word) = {empty, empty, empty, empty};
    }
    end_phase();
  }

  // Sums two counts over the block's warps, and ends a phase. A lane gets the sum of the warp with its
  // number.
  __device__ uint32_t gather_counts(uint32_t of_warp, uint32_t (&slots)[kMaxWarps]) {
    if (lane == 0) slots[warp] = of_warp;
    end_phase();
    return lane < blockDim.x / kWarpThreads ? slots[lane] : 0;
  }

  // Ends a phase.
  __device__ bool saves_enough(uint32_t picks_and_followers) {
    __shared__ uint32_t slots[kMaxWarps];
    const uint32_t all = warp_sum(gather_counts(warp_sum(picks_and_followers), slots));
    return high_count(all) >= params.least_saving * low_count(all);
  }

  __device__ Outcome merge_directly() {
    clear_table(ceil_div(params.key_limit, 4), 0);
    const uint32_t own = 1 << query;
    const auto counts_as = [&](int i) { return kSkipped - leaders[i]; };  // 1 or 0
    uint32_t repeated = 0;
#pragma unroll
    for (int i = 0; i < kPicks; ++i) {
      const uint32_t bit = __funnelshift_l(0, counts_as(i), 8 * keys[i] + query);
      repeated |= atomicOr(table + (keys[i] >> 2), bit) & bit;
    }
    // Which of a query's equal picks came first depends on the threads' timing, and the list must not.
    if (__syncthreads_or(repeated)) return Outcome::kUndecided;
    forget();
    uint32_t counts = 0;
#pragma unroll
    for (int i = 0; i < kPicks; ++i) {
      const uint32_t members = reinterpret_cast<const uint8_t*>(table)[keys[i]] * counts_as(i);
      counts += counts_as(i);
      leaders[i] = members << 16;
      if (members & own - 1) leaders[i] = 0, counts += 1 << 16;
    }
    if (!saves_enough(counts)) return Outcome::kSavesTooLittle;
    return Outcome::kMerged;
  }

  __device__ Outcome merge_by_hashing() {
    clear_table(layout.words(), layout.table_words());
    find_leaders<0>();
    uint32_t counts = 0;
#pragma unroll
    for (int i = 0; i < kPicks; ++i) counts += (leaders[i] != kSkipped) + (follows(i) << 16);
    if (!saves_enough(counts)) return Outcome::kSavesTooLittle;
    find_leaders<1>();
    join_leaders();
    end_phase();
    // A pick that is listed becomes its own leader.
#pragma unroll
    for (int i = 0; i < kPicks; ++i) {
      const uint32_t others = followers()[follows(i) ? leaders[i] : pick(i)];
      const bool is_alone = others & kRepeated;
      const int listed = ((is_alone ? 0 : others) | 1 << query) << 16 | pick(i);
      leaders[i] = (leaders[i] != kSkipped) & (is_alone | !follows(i)) ? listed : leaders[i];
    }
    return Outcome::kMerged;
  }

  // A bucket holds the round, a pick, and the bits of the hash that do not name the bucket. The second
  // round's words are all lower than the first's, so the table need not be cleared between them.
  template <int kRound>
  __device__ void find_leaders() {
    constexpr uint32_t kMultiplier = kMultipliers[kRound], kRoundBit = kRound == 0 ? 1u << 31 : 0;
    const int tag_bits = 31 - layout.pick_bits;
    const uint32_t tag_mask = ~0u >> layout.pick_bits + 1;
    const uint32_t first_word = kRoundBit | pick(0) << tag_bits;
    const auto searches = [&](int i) { return leaders[i] == kUnled; };
#pragma unroll
    for (int i = 0; i < kPicks; ++i) {
      const uint32_t hash = keys[i] * kMultiplier;
      const uint32_t word = first_word + i * (kWarpThreads << tag_bits) | hash & tag_mask;
      // Idle lanes change nothing, each in a bank of its own. That is cheaper than a branch.
      atomicMin(table + (searches(i) ? hash >> tag_bits : lane), searches(i) ? word : ~0u);
    }
    end_phase();
#pragma unroll
    for (int i = 0; i < kPicks; ++i) {
      const uint32_t hash = keys[i] * kMultiplier, winner = table[searches(i) ? hash >> tag_bits : 0];
      if (searches(i) & (((winner ^ hash) & tag_mask) == 0)) leaders[i] = (winner & ~kRoundBit) >> tag_bits;
    }
  }

  __device__ void join_leaders() {
#pragma unroll
    for (int i = 0; i < kPicks; ++i) {
      const uint32_t leader = follows(i) ? leaders[i] : 2 * lane,
                     bit = follows(i) ? 1 << query << leader % 2 * 16 : 0;
      if (atomicOr(table + layout.table_words() + leader / 2, bit) & bit)
        reinterpret_cast<uint8_t*>(followers() + leader)[1] = kRepeated >> 8;
    }
  }

  // Keys keep their order, since ascending ones are kinder to the L2. `table` gets their places.
  __device__ void write_list() {
    __shared__ uint32_t slots[kMaxWarps];
    const int half = params.queries / 2;
    const bool in_first_half = query < half;
    // A leader is its key's first member. So a warp lists keys of its own half alone, and keys of both.
    const int least_of_both = 1 << (in_first_half ? half : kMaxUnionQueries) << 16;
    const auto is_of_both = [&](int i) { return leaders[i] >= least_of_both; };
    const auto is_listed = [&](int i) { return leaders[i] >= 1 << 16; };
    uint32_t counts = 0;
#pragma unroll
    for (int i = 0; i < kPicks; ++i) counts += is_of_both(i) ? 1 << 16 : min(leaders[i] >> 16, 1);
    const uint32_t of_warps = gather_counts(warp_sum(counts), slots);
    const auto counts_before = [&](int end) { return warp_sum(lane < end ? of_warps : 0); };
    const uint32_t earlier = counts_before(warp), all = counts_before(kMaxWarps);
    const int middle = low_count(counts_before(half * layout.query_warps));
    int next_of_one = low_count(earlier) + (in_first_half ? 0 : high_count(all));
    int next_of_both = middle + high_count(earlier);

    const Unions& unions = params.unions;
    int* list = unions.keys + int64_t{blockIdx.x} * capacity;
    uint8_t* list_members = unions.members + int64_t{blockIdx.x} * capacity;
    asm volatile("" : "+l"(list), "+l"(list_members));
    const uint32_t lower_lanes = cuda::ptx::get_sreg_lanemask_lt();
#pragma unroll
    for (int i = 0; i < kPicks; ++i) {
      const uint32_t of_both = __ballot_sync(kAllLanes, is_of_both(i));
      const uint32_t of_one = __ballot_sync(kAllLanes, is_listed(i)) & ~of_both;
      const unsigned place = (is_of_both(i) ? next_of_both : next_of_one) +
                             __popc((is_of_both(i) ? of_both : of_one) & lower_lanes);
      next_of_both += __popc(of_both);
      next_of_one += __popc(of_one);
      if (is_listed(i)) __stcg(list + place, keys[i]);
      if (is_listed(i)) __stcg(list_members + place, leaders[i] >> 16);
      if (kOrigins) table[pick(i)] = place;
    }
    const int count = low_count(all) + high_count(all);
    for (int place = count + threadIdx.x; place < union_capacity(1, count); place += blockDim.x) {
      list[place] = -1;
      list_members[place] = 0;
    }
    if (threadIdx.x == 0) {
      unions.counts[blockIdx.x] = count;
      if (unions.middles != nullptr) unions.middles[blockIdx.x] = {middle, middle + high_count(all)};
    }
  }

  __device__ void write_origins() {
    end_phase();
    uint16_t* const origins =
        params.unions.origins + (int64_t{blockIdx.x} * params.queries + query) * capacity;
#pragma unroll
    for (int i = 0; i < kPicks; ++i) {
      if (leaders[i] != kSkipped) origins[table[leaders[i] & 0xffff]] = pick(i) - first_pick();
    }
  }

  const UnionParams& params;
  const Layout layout;
  uint32_t* const table = &pinned_dynamic_shared<uint32_t>();
  const int warp = warp_index(), query = warp / layout.query_warps;
  const int capacity = union_capacity(params.queries, params.topk);
  const int lane = lane_index();
  int own_pick = warp * kPicks * kWarpThreads + lane;
  int keys[kPicks], leaders[kPicks];
};

template <int kPicks, bool kOrigins>
__global__ void __launch_bounds__(kMaxThreads)
    unions_kernel(const __grid_constant__ UnionParams params, const Layout layout) {
  cudaTriggerProgrammaticLaunchCompletion();
  UnionMaker<kPicks, kOrigins>(params, layout).run();
}

template <int kPicks>
void launch_for(const UnionParams& params, Stream stream) {
  const int query_warps = ceil_div(params.topk, kPicks * kWarpThreads);
  const int threads = params.queries * query_warps * kWarpThreads;
  const auto layout_for = [&](unsigned threads) {
    return Layout{query_warps, static_cast<int>(std::bit_width(threads * kPicks - 1)),
                  Divisor(params.tokens_per_length)};
  };
  launch_with_shared(
      params.unions.origins == nullptr ? unions_kernel<kPicks, false> : unions_kernel<kPicks, true>,
      {ceil_div(params.tokens, params.queries), threads, stream}, ordinary(),
      {4 * layout_for(threads).words(), 4 * layout_for(kMaxThreads).words()}, params, layout_for(threads));
}

}  // namespace

void launch_unions(const UnionParams& params, Stream stream) {
  // A few groups want many threads each. Many want several blocks on a multiprocessor, to hide their waits.
  const bool are_few = params.tokens <= params.queries * multiprocessor_count();
  const bool fits = params.queries * ceil_div(params.topk, 8 * kWarpThreads) <= kMaxWarps;
  (are_few && fits ? launch_for<8> : launch_for<16>)(params, stream);
}

}  // namespace jax_mla
