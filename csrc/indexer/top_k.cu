// Exact top-k by radix selection. A cluster takes a row, and each of its blocks a slice.
//
// Two bitmaps say which scores are chosen and which are still open. Each pass counts the next digit of the
// open ones, and the next pass settles all but those with the digit at which the count reaches k. What stays
// open to the end is tied. Reading the bitmaps in order then gives ascending indices, and ties to the lowest.
#include <cooperative_groups.h>

#include <algorithm>

#include "common/launch.cuh"
#include "common/warp.cuh"
#include "indexer/heuristics.h"

namespace jax_mla::indexer {
namespace {

// The scores that a thread takes at once: a sector of memory, and a byte of a bitmap.
constexpr int kRun = 8;
constexpr int kWordScores = 32;

// The last digit repeats a bit of the one before.
constexpr int kDigits = 3, kBins = 2048, kCoarseBins = kWarpThreads, kFineBins = kBins / kCoarseBins;
__device__ int digit_shift(int digit) { return max(21 - 11 * digit, 0); }

// Orders like the score. The sum makes -0 equal to 0, and every NaN the same one, above infinity.
__device__ uint32_t key_of(float score) {
  const int bits = __float_as_int(__fadd_rn(score, 0.f));
  return bits ^ (bits >> 31 | 0x80000000);
}

// The keys from `lowest` to `highest` are open, and `wanted` of those are still to be chosen.
struct Threshold {
  uint32_t lowest, highest;
  int wanted, open;
};

// The two bitmaps follow.
struct alignas(16) Shared {
  int bins[kDigits][kBins];
  int coarse_bins[kDigits][kCoarseBins];
  int2 warp_totals[kMaxThreads / kWarpThreads];
  Threshold threshold;
};

// With room to align the start of a row. A multiple of two, so that both bitmaps are cleared in whole
// vectors.
constexpr int slice_words(int scores, int blocks) {
  return 2 * ceil_div<unsigned>(scores + kRun, 2 * blocks * kWordScores);
}
constexpr int shared_bytes(int words) { return sizeof(Shared) + 2 * sizeof(uint32_t) * words; }

static_assert(shared_bytes(slice_words(kMaxRowScoresSm80, 1)) <= 99 * 1024, "too much shared memory for Ada");

// Other GPUs have no clusters, and there a block takes a whole row.
struct Cluster {
#if __CUDA_ARCH__ >= 900
  using Group = cooperative_groups::cluster_group;
  static __device__ int blocks() { return Group::num_blocks(); }
  static __device__ int rank() { return Group::block_rank(); }
  static __device__ void sync() { blocks() == 1 ? __syncthreads() : Group::sync(); }

  template <class Value>
  static __device__ const Value* in_block(int rank, Value* own) {
    return Group::map_shared_rank(own, rank);
  }
#else
  static __device__ int blocks() { return 1; }
  static __device__ int rank() { return 0; }
  static __device__ void sync() { __syncthreads(); }

  template <class Value>
  static __device__ const Value* in_block(int, Value* own) {
    return own;
  }
#endif
};

class Selection {
 public:
  // The block's slice starts at index `first` of a row whose scores count within `range`.
  __device__ Selection(const float* row, int first, int words, int2 range)
      : shared(dynamic_shared<Shared>()),
        chosen(reinterpret_cast<uint32_t*>(&shared + 1)),
        open(chosen + words),
        scores(row + first),
        first(first),
        words(words),
        begin(max(range.x - first, 0)),
        end(min(max(range.y - first, begin), words * kWordScores)) {}

  __device__ void run(int k, int* indices) {
    for (int vector = threadIdx.x; vector < shared_bytes(words) / sizeof(uint4); vector += blockDim.x)
      reinterpret_cast<uint4*>(&shared)[vector] = {};
    __syncthreads();
    threshold = {0, ~0u, k};
    for_each_run([&](int, const uint32_t (&keys)[kRun]) {
      for (const uint32_t key : keys) count(0, key);
    });
    const int edge = edge_index();
    if (edge >= 0) count(0, key_at(edge));

#pragma unroll 1
    for (int digit = 0, goes_on = true; goes_on; ++digit) {
      narrow_threshold(digit);
      goes_on = digit + 1 < kDigits && threshold.open > threshold.wanted;
      digit == 0 ? settle_all(edge, goes_on) : settle_open(digit, goes_on);
    }
    __syncthreads();
    write_indices(indices);
  }

 private:
  __device__ uint32_t key_at(int index) const { return key_of(__ldg(scores + index)); }
  __device__ void count(int digit, uint32_t key) {
    atomicAdd(&shared.bins[digit][(key >> digit_shift(digit)) % kBins], 1);
  }

  // Calls body(run, keys) for the runs that lie wholly within the range.
  template <class Body>
  __device__ void for_each_run(Body body) const {
    constexpr int kAtOnce = 4;
    const int end_run = end / kRun;
#pragma unroll 1
    for (int base = ceil_div(begin, kRun) + threadIdx.x; base < end_run; base += kAtOnce * blockDim.x) {
      float4 values[kAtOnce][2];
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        const float4* source =
            reinterpret_cast<const float4*>(scores) + 2 * min(base + i * int(blockDim.x), end_run - 1);
        values[i][0] = __ldg(source);
        values[i][1] = __ldg(source + 1);
      }
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        const int run = base + i * blockDim.x;
        uint32_t keys[kRun];
#pragma unroll
        for (int j = 0; j < kRun; ++j) keys[j] = key_of(reinterpret_cast<const float*>(values[i])[j]);
        if (run < end_run) body(run, keys);
      }
    }
  }

  // The first threads take one each of the scores before and after those runs. The others get -1.
  __device__ int edge_index() const {
    const int runs_begin = min(ceil_div(begin, kRun) * kRun, end),
              runs_end = max(end / kRun * kRun, runs_begin);
    const int index = threadIdx.x < kRun ? begin + threadIdx.x : runs_end + threadIdx.x - kRun;
    return index < (threadIdx.x < kRun ? runs_begin : end) ? index : -1;
  }

  __device__ void settle_all(int edge, bool counts) {
    for_each_run([&](int run, const uint32_t (&keys)[kRun]) {
      uint32_t above = 0, from_lowest = 0;
#pragma unroll
      for (int j = 0; j < kRun; ++j) {
        if (keys[j] > threshold.highest) above |= 1 << j;
        if (keys[j] >= threshold.lowest) from_lowest |= 1 << j;
      }
      reinterpret_cast<uint8_t*>(chosen)[run] = above;
      reinterpret_cast<uint8_t*>(open)[run] = from_lowest ^ above;
      // Few stay open, and reading those again is cheaper than a branch for each score.
#pragma unroll 1
      for (uint32_t left = counts ? from_lowest ^ above : 0; left; left &= left - 1)
        count(1, key_at(run * kRun + __ffs(left) - 1));
    });
    __syncthreads();
    if (edge < 0) return;
    const uint32_t key = key_at(edge);
    if (key < threshold.lowest) return;
    atomicOr((key > threshold.highest ? chosen : open) + edge / kWordScores, 1u << edge % kWordScores);
    if (key <= threshold.highest) count(1, key);
  }

  __device__ void settle_open(int digit, bool counts) {
    // Two scores at a time, from the two ends of a word, halve the waits for memory.
#pragma unroll 1
    for (int word = threadIdx.x; word < words; word += blockDim.x) {
      uint32_t above = 0, stays = 0;
#pragma unroll 1
      for (uint32_t left = open[word]; left;) {
        const int bits[2] = {__ffs(left) - 1, 31 - __clz(left)};
        const uint32_t keys[2] = {key_at(word * kWordScores + bits[0]), key_at(word * kWordScores + bits[1])};
#pragma unroll
        for (int i = 0; i < 2; ++i) {
          const uint32_t bit = left & 1u << bits[i];
          left ^= bit;
          if (keys[i] > threshold.highest) {
            above |= bit;
          } else if (keys[i] >= threshold.lowest) {
            stays |= bit;
            if (counts && bit) count(digit + 1, keys[i]);
          }
        }
      }
      chosen[word] |= above;
      open[word] = stays;
    }
  }

  __device__ void narrow_threshold(int digit) {
    __syncthreads();
    int* const bins = shared.bins[digit];
#pragma unroll 2
    for (int coarse = threadIdx.x / kWarpThreads; coarse < kCoarseBins; coarse += blockDim.x / kWarpThreads) {
      const int2 pair = reinterpret_cast<const int2*>(bins + coarse * kFineBins)[lane_index()];
      shared.coarse_bins[digit][coarse] = __reduce_add_sync(kAllLanes, pair.x + pair.y);
    }
    Cluster::sync();
    if (threadIdx.x < kWarpThreads) {
      const int coarse = find_bin<1>(shared.coarse_bins[digit]);
      const uint32_t bin = coarse * kFineBins + find_bin<2>(bins + coarse * kFineBins);
      threshold.lowest |= bin << digit_shift(digit);
      threshold.highest = threshold.lowest | (1 << digit_shift(digit)) - 1;
      shared.threshold = threshold;
    }
    __syncthreads();
    threshold = shared.threshold;
  }

  // Called by a warp, with `kOwn` bins a lane. Sums them over the cluster, and goes down them to the one that
  // has the last wanted score.
  template <int kOwn>
  __device__ int find_bin(int* bins) {
    const int top = (kWarpThreads - lane_index()) * kOwn - 1, blocks = Cluster::blocks();
    int upper = bins[top], lower = kOwn == 2 ? bins[top - 1] : 0;
    if (blocks > 1) {
#pragma unroll
      for (int step = 1; step < kMaxCluster; ++step) {
        const int* others = Cluster::in_block((Cluster::rank() + step) & blocks - 1, bins);
        upper += others[top] * (step < blocks);
        if (kOwn == 2) lower += others[top - 1] * (step < blocks);
      }
    }
    const int above = warp_inclusive_sum(upper + lower) - upper - lower;
    const int lane = __popc(__ballot_sync(kAllLanes, above < threshold.wanted)) - 1;
    const bool is_lower = above + upper < threshold.wanted;
    threshold.wanted -= __shfl_sync(kAllLanes, above + is_lower * upper, lane);
    threshold.open = __shfl_sync(kAllLanes, is_lower ? lower : upper, lane);
    return __shfl_sync(kAllLanes, top - is_lower, lane);
  }

  __device__ void write_indices(int* indices) const {
    const int each = ceil_div<unsigned>(words, blockDim.x), warp = threadIdx.x / kWarpThreads;
    const int first_word = min(threadIdx.x * each, words), end_word = min(first_word + each, words);
    int2 own = {};
#pragma unroll 1
    for (int word = first_word; word < end_word; ++word)
      own = {own.x + __popc(chosen[word]), own.y + __popc(open[word])};
    const int2 through = {warp_inclusive_sum(own.x), warp_inclusive_sum(own.y)};
    if (lane_index() == kWarpThreads - 1) shared.warp_totals[warp] = through;
    Cluster::sync();
    int2 earlier = {};
    constexpr int kWarps = kMaxThreads / kWarpThreads;
#pragma unroll 1
    for (int index = lane_index(); index < Cluster::rank() * kWarps + warp; index += kWarpThreads) {
      const int2 total = Cluster::in_block(index / kWarps, shared.warp_totals)[index % kWarps];
      earlier = {earlier.x + total.x, earlier.y + total.y};
    }
    const int chosen_before = __reduce_add_sync(kAllLanes, earlier.x) + through.x - own.x;
    const int open_before = __reduce_add_sync(kAllLanes, earlier.y) + through.y - own.y;
    // A block must outlive the others' reads of its shared memory.
    if (Cluster::blocks() > 1) cute::cluster_arrive_relaxed();

    indices += chosen_before + min(open_before, threshold.wanted);
    int ties_wanted = threshold.wanted - open_before;
#pragma unroll 1
    for (int word = first_word; word < end_word; ++word) {
      uint32_t left = chosen[word];
#pragma unroll 1
      for (uint32_t ties = open[word]; ties && ties_wanted > 0; ties &= ties - 1, --ties_wanted)
        left |= ties & -ties;
#pragma unroll 1
      for (; left; left &= left - 1) *indices++ = first + word * kWordScores + __ffs(left) - 1;
    }
    __syncwarp();
    if (Cluster::blocks() > 1) cute::cluster_wait();
  }

  Shared& shared;
  uint32_t *const chosen, *const open;
  const float* const scores;
  const int first, words, begin, end;
  Threshold threshold;
};

__global__ void __launch_bounds__(kMaxThreads) top_k_kernel(const TopKParams params) {
  const int blocks = Cluster::blocks(), rank = Cluster::rank(), row = blockIdx.x / blocks;
  const int begin = params.starts == nullptr ? 0 : min(max(params.starts[row], 0), params.width);
  const int end = params.ends == nullptr ? params.width : min(max(params.ends[row], begin), params.width);
  int* const indices = params.indices + int64_t{row} * params.k;
  if (end - begin <= params.k) {
#pragma unroll 1
    for (int i = rank * blockDim.x + threadIdx.x; i < params.k; i += blocks * blockDim.x)
      indices[i] = i < end - begin ? begin + i : -1;
    return;
  }
  const float* const scores = params.scores + int64_t{row} * params.width;
  const int aligned = begin - reinterpret_cast<uintptr_t>(scores + begin) / sizeof(float) % kRun;
  const int words = slice_words(end - begin, blocks);
  Selection(scores, aligned + rank * words * kWordScores, words, {begin, end}).run(params.k, indices);
}

}  // namespace

void launch_top_k(const TopKParams& params, Stream stream) {
  const int blocks = top_k_blocks(params), threads = top_k_threads(params, blocks);
  // The limit stays with the kernel, so on one GPU it must be the same for every call.
  const int most_bytes =
      shared_bytes(is_hopper() ? slice_words(kMaxRowScores, kMaxCluster) : slice_words(kMaxRowScoresSm80, 1));
  launch_with_shared(top_k_kernel, {params.rows * blocks, threads, stream}, in_clusters_of(blocks),
                     {shared_bytes(slice_words(params.width, blocks)), most_bytes}, params);
}

}  // namespace jax_mla::indexer
