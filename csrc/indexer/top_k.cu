// Exact top-k. A cluster takes a row, and each of its blocks a slice.
//
// A sample of the row says roughly where the k-th score lies. One pass counts the scores in narrow bins
// around there, and finds the bin in which the count reaches k. Scores above that bin are chosen, and those
// in it are *open*. They are usually a few dozen, which are ranked against each other. If they are many,
// further passes divide their bin, until they are few or all tied. So the sample decides the speed, and never
// the result.
//
// Chosen scores are marked in a bitmap. Reading it in order gives ascending indices, without a sort.
#include "common/launch.cuh"
#include "indexer/bins.cuh"
#include "indexer/cluster.cuh"
#include "indexer/heuristics.h"
#include "indexer/output.cuh"
#include "indexer/slice.cuh"

namespace jax_mla::indexer {
namespace {

constexpr int kWordScores = 32;
constexpr int kMaxRanked = 256, kStagedIndices = 2048;

// The threads that search the bins take four each. The last bin is what they leave.
constexpr int kSearchThreads = kLastBin / 4;
static_assert(kSearchThreads <= kMinThreads);

// Of the `open` scores in `keys`, `wanted` are still to be chosen.
struct alignas(16) Threshold {
  KeyRange keys;
  int wanted, open;
};

// A score's key above the complement of its index, so that of tied scores the first is the largest.
using Candidate = uint64_t;

// The two bitmaps follow. They and the counts start as zeros.
struct alignas(16) Shared {
  int staged[kStagedIndices];
  Candidate own_candidates[kMaxRanked], candidates[kMaxRanked];
  Threshold threshold;

  struct Counts {
    int4 bins[2][kSearchThreads + 1];  // Passes alternate, since other blocks may still read the last one's.
    uint32_t sample_maxima[kWarpThreads];
    int warp_totals[2][kMaxThreads / kWarpThreads];
    int2 totals;  // Of this block's scores: those above the open ones, and those.
    int listed, chosen_earlier;
  } counts;
};

// A multiple of two, so that both bitmaps are cleared in whole vectors.
constexpr int slice_words(int scores, int blocks) {
  return 2 * ceil_div<unsigned>(scores, 2 * blocks * kWordScores);
}
constexpr int shared_bytes(int words) { return sizeof(Shared) + 2 * sizeof(uint32_t) * words; }
// With room to align the start of a row.
constexpr int shared_bytes_for(int width, int blocks) {
  return shared_bytes(slice_words(width + kRun, blocks));
}

static_assert(shared_bytes_for(kMaxRowScoresSm80, 1) <= 99 * 1024, "too much shared memory for Ada");

// The scores may come from the kernel before, which may still be running.
__device__ void wait_for_scores() {
#if __CUDA_ARCH__ >= 900
  cudaGridDependencySynchronize();
#endif
}

template <int kHeldRuns>
class Selection {
 public:
  // The block's slice starts at index `first` of a row whose scores count within `range`.
  __device__ Selection(const float* row, int2 range, int first, int words)
      : shared(dynamic_shared<Shared>()),
        counts(shared.counts),
        chosen(reinterpret_cast<uint32_t*>(&shared + 1)),
        tied(chosen + words),
        counted(row + range.x),
        count(range.y - range.x),
        first(first),
        words(words),
        slice(row + first, max(range.x - first, 0), min(max(range.y - first, 0), words * kWordScores)) {}

  __device__ void run(int k, const Output& output) {
    const EvenBins bins = bins_from_sample(k);
    slice.for_each_score([&](float score) { atomicAdd(&counts.bins[0][0].x + bins.bin_of(score), 1); });
    threshold.wanted = k;
    threshold.open = count;
    narrow_threshold(0, bins);
    if (threshold.open > kMaxRanked) [[unlikely]]
      divide_open();
    mark();
    Cluster::sync();
    if (const int index = first + threadIdx.x * kWordScores;
        threadIdx.x < words && index >= 0 && index < count)
      output.prefetch_page_of(index);
    const int place = settle_open();
    write_indices(place, output);
    if (blocks > 1) cute::cluster_wait();
  }

 private:
  // Each lane takes the largest of so many samples that it is as likely to lie above the k-th score as below.
  // The k-th score is then nearly always between the lanes' extremes. All blocks take the same samples.
  __device__ EvenBins bins_from_sample(int k) {
    constexpr int kMaxSamples = 16 * kWarpThreads;
    const int samples =
        min(int(fminf(__fdividef(0.7f * count, k), kMaxSamples) + 1) * kWarpThreads, kMaxSamples);
    const float stride = __fdividef(count, samples);
    const auto place_of = [&](int sample) { return counted + min(int(sample * stride), count - 1); };
    const float* own = place_of(threadIdx.x);
    asm volatile("" : "+l"(own));  // Found while waiting.
    wait_for_scores();
    const float score = threadIdx.x < samples ? __ldcg(own) : -INFINITY;
    slice.start_reading();
    uint32_t largest = key_of(score);
#pragma unroll 1
    for (int sample = blockDim.x + threadIdx.x; sample < samples; sample += blockDim.x)
      largest = max(largest, key_of(__ldcg(place_of(sample))));
    if (threadIdx.x < samples) atomicMax(counts.sample_maxima + lane, largest);
    __syncthreads();
    largest = counts.sample_maxima[lane];
    return {score_of(__reduce_min_sync(kAllLanes, largest)), score_of(__reduce_max_sync(kAllLanes, largest))};
  }

  // Sums the bins over the cluster, and finds the one that has the last wanted score.
  template <class Bins>
  __device__ void narrow_threshold(int side, const Bins& bins) {
    Cluster::sync();
    if (threadIdx.x < kSearchThreads) {
      int4 own = counts.bins[side][threadIdx.x];
      if (blocks > 1) {
        int4 others[kMaxCluster - 1] = {};
#pragma unroll
        for (int step = 1; step < kMaxCluster; ++step) {
          if (step < blocks)
            others[step - 1] = Cluster::in_block(rank ^ step, counts.bins[side][threadIdx.x]);
        }
#pragma unroll
        for (const int4 other : others)
          own = {own.x + other.x, own.y + other.y, own.z + other.z, own.w + other.w};
      }
      const int sum = own.x + own.y + own.z + own.w, through = warp_inclusive_sum(sum);
      if (lane == kWarpThreads - 1) counts.warp_totals[0][warp] = through;
      sync_threads(1, kSearchThreads);
      const int4 totals = reinterpret_cast<const int4&>(counts.warp_totals[0]);
      int wanted = threshold.wanted - (through - sum) - (warp > 0) * totals.x - (warp > 1) * totals.y -
                   (warp > 2) * totals.z;
      if (wanted > 0 && (wanted <= sum || threadIdx.x == kSearchThreads - 1)) {
        int bin = 4 * threadIdx.x, open = own.x;
#pragma unroll
        for (const int next :
             {own.y, own.z, own.w, threshold.open - totals.x - totals.y - totals.z - totals.w}) {
          if (wanted > open) wanted -= open, open = next, ++bin;
        }
        shared.threshold = {bins.keys_in(bin), wanted, open};
      }
    }
    __syncthreads();
    threshold = shared.threshold;
  }

  // Until the open scores are few, or all tied.
  __device__ void divide_open() {
#pragma unroll 1
    for (int side = 1; threshold.open > kMaxRanked && threshold.keys.span > 0; side ^= 1) {
      if (threadIdx.x < kSearchThreads) counts.bins[side][threadIdx.x] = {};
      __syncthreads();
      const KeyRange keys = threshold.keys;
      slice.for_each_score([&](float score) {
        if (keys.contains(key_of(score))) atomicAdd(&counts.bins[side][0].x + keys.bin_of(key_of(score)), 1);
      });
      narrow_threshold(side, keys);
    }
  }

  __device__ bool ranks() const { return threshold.open <= kMaxRanked; }

  // Fills the bitmaps and the totals, and lists the open scores if they are to be ranked.
  __device__ void mark() {
    const uint32_t highest = threshold.keys.highest, lowest = highest - threshold.keys.span;
    const float upper = bound_of(highest), lower = bound_of(max(lowest, 1u) - 1);
    const uint32_t may_be_above = highest == ~0u ? 0 : 0xff;
    int2 totals = {};
    const auto store = [&](int run, uint32_t above, uint32_t within) {
      reinterpret_cast<uint8_t*>(chosen)[run] = above;
      if (!ranks()) reinterpret_cast<uint8_t*>(tied)[run] = within;
      totals = {totals.x + __popc(above), totals.y + __popc(within)};
    };
    const auto list = [&](int index, float score) {
      shared.own_candidates[atomicAdd(&counts.listed, 1)] =
          Candidate{key_of(score)} << 32 | ~uint32_t(first + index);
    };
    slice.for_each_run([&](int run, const float (&scores)[kRun]) {
      // Floats add the bits up, since integer instructions would be the bound.
      float sums[2] = {0x1p23f, 0x1p23f};
#pragma unroll
      for (int j = 0; j < kRun; ++j) {
        if (!(scores[j] <= upper)) sums[0] += 1 << j;
        if (!(scores[j] <= lower)) sums[1] += 1 << j;
      }
      const uint32_t above = __float_as_uint(sums[0]) & may_be_above,
                     from_lowest = __float_as_uint(sums[1]) & 0xff;
      store(run, above, from_lowest ^ above);
#pragma unroll 1
      for (uint32_t left = ranks() ? from_lowest ^ above : 0; left; left &= left - 1) {
        const int j = __ffs(left) - 1;
        const auto of_pair = [&](int pair) { return select(j & 1, scores[pair + 1], scores[pair]); };
        list(run * kRun + j,
             select(j & 4, select(j & 2, of_pair(6), of_pair(4)), select(j & 2, of_pair(2), of_pair(0))));
      }
    });
    if (const uint32_t edges = __ballot_sync(kAllLanes, slice.has_edge())) {
      const uint32_t key = key_of(slice.edge);
      const uint32_t above = edges & __ballot_sync(kAllLanes, key > highest);
      const uint32_t within = edges & __ballot_sync(kAllLanes, threshold.keys.contains(key));
      if (lane % kRun == 0 && edges >> lane & 0xff)
        store(slice.edge_index() / kRun, above >> lane & 0xff, within >> lane & 0xff);
      if (ranks() && within >> lane & 1) list(slice.edge_index(), slice.edge);
    }
    totals = {__reduce_add_sync(kAllLanes, totals.x), __reduce_add_sync(kAllLanes, totals.y)};
    if (lane < 2) atomicAdd(&counts.totals.x + lane, lane ? totals.y : totals.x);
  }

  // Marks the open scores that are chosen. Returns how many scores the earlier blocks have chosen.
  __device__ int settle_open() const {
    // A cluster's blocks have a warp for each of them.
    const bool gathers = warp < blocks && ranks();
    const int2 totals = lane < blocks ? Cluster::in_block(lane, counts.totals) : int2{};
    const auto before = [&](int block, int count) {
      return __reduce_add_sync(kAllLanes, lane < block ? count : 0);
    };
    if (gathers) {
      const Candidate* theirs = &Cluster::in_block(warp, shared.own_candidates[0]);
      const Candidate leading = theirs[lane];  // Asked for before their count is here.
      const int listed = __shfl_sync(kAllLanes, totals.y, warp), start = before(warp, totals.y);
#pragma unroll 1
      for (int i = lane; i < listed; i += kWarpThreads)
        shared.candidates[start + i] = i == lane ? leading : theirs[i];
    }
    const int above_before = before(rank, totals.x), open_before = before(rank, totals.y);
    // A block must outlive the others' reads of its shared memory.
    if (blocks > 1) cute::cluster_arrive_relaxed();
    if (!ranks()) [[unlikely]] {
      choose_ties(threshold.wanted - open_before);
      return above_before + min(open_before, threshold.wanted);
    }
    __syncthreads();
    rank_candidates(open_before);
    __syncthreads();
    return above_before + counts.chosen_earlier;
  }

  // Four lanes share the comparisons of one candidate. The `earlier` ones are those of earlier blocks.
  __device__ void rank_candidates(int earlier) const {
    const int end = earlier + counts.totals.y;
#pragma unroll 1
    for (int base = warp * (kWarpThreads / 4); base < end; base += blockDim.x / 4) {
      const int place = base + lane / 4;
      const Candidate own = shared.candidates[place];
      int larger = 0;
#pragma unroll 2
      for (int i = lane % 4; i < threshold.open; i += 4) larger += shared.candidates[i] > own;
      larger += __shfl_xor_sync(kAllLanes, larger, 1);
      larger += __shfl_xor_sync(kAllLanes, larger, 2);
      if (lane % 4 != 0 || place >= end || larger >= threshold.wanted) continue;
      const uint32_t index = ~uint32_t(own) - first;
      place < earlier ? atomicAdd(&counts.chosen_earlier, 1)
                      : atomicOr(chosen + index / kWordScores, 1u << index % kWordScores);
    }
  }

  // The sum of `own` over the earlier threads, and over all.
  __device__ int2 block_sums(int own, int side) const {
    const int through = warp_inclusive_sum(own);
    if (lane == kWarpThreads - 1) counts.warp_totals[side][warp] = through;
    __syncthreads();
    const int total = counts.warp_totals[side][lane];
    return {__reduce_add_sync(kAllLanes, lane < warp ? total : 0) + through - own,
            __reduce_add_sync(kAllLanes, total)};
  }

  // Marks the block's first `wanted` open scores.
  __device__ void choose_ties(int wanted) const {
    const int each = ceil_div<unsigned>(words, blockDim.x);
    const int first_word = threadIdx.x * each, end_word = min(first_word + each, words);
    int own = 0;
#pragma unroll 1
    for (int word = first_word; word < end_word; ++word) own += __popc(tied[word]);
    wanted -= block_sums(own, 0).x;
#pragma unroll 1
    for (int word = first_word; word < end_word; ++word) {
      uint32_t left = tied[word];
#pragma unroll 1
      for (; left && wanted > 0; --wanted) left &= left - 1;
      chosen[word] |= tied[word] ^ left;
    }
    __syncthreads();
  }

  // A thread reads neighbouring pieces of the bitmap, which are bytes if the slice is short. Its indices pass
  // through shared memory, so that all threads share the writing and the search for slots.
  __device__ void write_indices(int first_place, const Output& output) const {
    using Piece = std::conditional_t<kHeldRuns == 1, uint8_t, uint32_t>;
    const Piece* const pieces = reinterpret_cast<const Piece*>(chosen);
    const int all = words * sizeof(uint32_t) / sizeof(Piece), each = (all - 1 >> __ffs(blockDim.x) - 1) + 1;
    const int first_piece = threadIdx.x * each, end_piece = min(first_piece + each, all);
    int own = 0;
#pragma unroll 1
    for (int piece = first_piece; piece < end_piece; ++piece) own += __popc(pieces[piece]);
    const auto [before, total] = block_sums(own, 1);
#pragma unroll 1
    for (int done = 0; done < total; done += kStagedIndices) {
      if (done > 0) __syncthreads();
      if (int place = before - done; place + own > 0) {
#pragma unroll 1
        for (int piece = first_piece; piece < end_piece && place < kStagedIndices; ++piece) {
#pragma unroll 1
          for (uint32_t left = pieces[piece]; left; left &= left - 1, ++place) {
            if (unsigned(place) < kStagedIndices)
              shared.staged[place] = first + piece * 8 * int(sizeof(Piece)) + __ffs(left) - 1;
          }
        }
      }
      __syncthreads();
#pragma unroll kHeldRuns
      for (int i = threadIdx.x; i < min(total - done, kStagedIndices); i += blockDim.x)
        output.write(first_place + done + i, shared.staged[i]);
    }
  }

  Shared& shared;
  Shared::Counts& counts;
  uint32_t *const chosen, *const tied;
  const float* const counted;
  const int count, first, words;
  const int blocks = Cluster::blocks(), rank = Cluster::rank(), warp = threadIdx.x / kWarpThreads,
            lane = lane_index();
  Slice<kHeldRuns> slice;
  Threshold threshold;
};

template <int kHeldRuns>
__global__ void __launch_bounds__(kMaxThreads)
    top_k_kernel(const __grid_constant__ TopKParams params, const __grid_constant__ Divisor by_page_size) {
  const int blocks = Cluster::blocks(), rank = Cluster::rank(), row = blockIdx.x >> __ffs(blocks) - 1;
  const int begin = params.starts == nullptr ? 0 : min(max(params.starts[row], 0), params.width);
  const int end = params.ends == nullptr ? params.width : min(max(params.ends[row], begin), params.width);
  const Output output = {params, by_page_size, row};
  if (end - begin <= params.k) {
    wait_for_scores();
#pragma unroll 1
    for (int i = rank * blockDim.x + threadIdx.x; i < params.k; i += blocks * blockDim.x)
      output.write(i, i < end - begin ? begin + i : -1);
    return;
  }
  const float* const scores = params.scores + int64_t{row} * params.width;
  const int aligned = begin - reinterpret_cast<uintptr_t>(scores + begin) / sizeof(float) % kRun;
  const int words = slice_words(end - aligned, blocks);
#pragma unroll 1
  for (int vector = offsetof(Shared, counts) / sizeof(uint4) + threadIdx.x;
       vector < shared_bytes(words) / sizeof(uint4); vector += blockDim.x)
    (&dynamic_shared<uint4>())[vector] = {};
  __syncthreads();
  Selection<kHeldRuns>(scores, {begin, end}, aligned + rank * words * kWordScores, words)
      .run(params.k, output);
}

}  // namespace

void launch_top_k(const TopKParams& params, Stream stream) {
  const int blocks = top_k_blocks(params), threads = top_k_threads(params, blocks);
  const auto kernel = holds_one_run(params, blocks, threads) ? top_k_kernel<1> : top_k_kernel<4>;
  const int bytes = shared_bytes_for(params.width, blocks);
  if (stream.is_dry_run)
    return stream.load(reinterpret_cast<const void*>(kernel), params.rows * blocks, threads, bytes);
  // The limit stays with the kernel, so on one GPU it must be the same for every call.
  allow_shared_bytes(kernel, is_hopper() ? shared_bytes_for(kMaxRowScores, kMaxCluster)
                                         : shared_bytes_for(kMaxRowScoresSm80, 1));
  cudaLaunchAttribute manners[] = {in_clusters_of(blocks),
                                   params.hopper && params.follows_scores ? with_pdl() : ordinary()};
  const cudaLaunchConfig_t config{params.rows * blocks, threads, size_t(bytes), stream.handle, manners, 2};
  check_cuda(cudaLaunchKernelEx(&config, kernel, params, Divisor(params.page_size)), "launching a kernel");
}

}  // namespace jax_mla::indexer
