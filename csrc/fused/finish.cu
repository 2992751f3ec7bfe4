// One launch for all that follows a product. Each projection has a range of the blocks.
#include <array>
#include <utility>

#include "common/launch.cuh"
#include "fused/absorb.cuh"
#include "fused/prefetch.cuh"

namespace jax_mla {
namespace {

struct Jobs {
  int first_block[kMostProjections];
  Prefetch prefetch;
  Job job[kMostProjections];
};

// What a kernel can do besides plain rows. Code that a small launch jumps over would cost it cache misses.
// The last three can add up partial sums too.
enum Extra { kNothing, kSums, kPooling, kAbsorption, kWideAbsorption };

template <class Element, Extra kExtra>
__global__ void __launch_bounds__(kFusedThreads, kExtra == kNothing ? 4 : 2)
    finish_projections(const __grid_constant__ Jobs jobs) {
  constexpr bool kAbsorbs = kExtra >= kAbsorption;
  __shared__ union {
    RowScratch rows;
    std::conditional_t<kAbsorbs, AbsorbScratch, NoShared> absorb;
  } scratch;
  if (jobs.prefetch.owns_block()) return jobs.prefetch.run();
  int index = 0, first_block = 0;
#pragma unroll
  for (int i = 1; i < kMostProjections; ++i) {
    if (blockIdx.x >= jobs.first_block[i]) index = i, first_block = jobs.first_block[i];
  }
  const Job& job = jobs.job[index];
  const int block = blockIdx.x - first_block;
  if constexpr (kAbsorbs) {
    if (job.k_up != nullptr)
      return absorb<Element, kExtra == kAbsorption ? 1 : 2>(job, block, scratch.absorb);
  }
  constexpr int kTermsAtOnce = kExtra == kNothing ? 1 : kExtra == kSums ? 8 : 4;
  finish_rows<Element, kTermsAtOnce, kExtra == kPooling>(job, block, scratch.rows);
}

template <class Element>
constexpr std::array kKernels = {finish_projections<Element, kNothing>, finish_projections<Element, kSums>,
                                 finish_projections<Element, kPooling>,
                                 finish_projections<Element, kAbsorption>,
                                 finish_projections<Element, kWideAbsorption>};

// Returns how many blocks it takes.
int divide(Job& job) {
  job.by_heads = Divisor(job.heads);
  if (job.k_up != nullptr) {
    const int parts = ceil_div(job.rank, kPartRanks);
    job.share = Share::of(job.tokens, job.heads, parts, job.dim() <= widest_absorbed(2));
    job.by_rank_groups = Divisor(ceil_div(parts, job.share.parts));
    return job.share.blocks(job.tokens, job.heads, parts);
  }
  job.by_row_threads = Divisor(threads_per_row(job.dim()));
  job.rows_per_block = job.pooling.members != nullptr ? 1 : kFusedThreads / job.by_row_threads.value;
  return ceil_div(job.tokens * job.heads, job.rows_per_block);
}

Extra extra_of(const Job& job) {
  if (job.k_up != nullptr) return job.share.parts == 1 ? kAbsorption : kWideAbsorption;
  if (job.pooling.members != nullptr) return kPooling;
  return job.first.terms > 1 || job.second.terms > 1 ? kSums : kNothing;
}

}  // namespace

void launch_finish_projections(std::span<Projection> projections, Bytes to_prefetch, ElementType element,
                               Stream stream) {
  // Rows take little time. After the products they would be a wave of their own.
  std::ranges::stable_partition(projections, [](const Projection& own) { return own.k_up == nullptr; });
  Jobs jobs = {};
  std::ranges::fill(jobs.first_block, INT32_MAX);
  Extra extra = kNothing;
  int count = 0, blocks = 0;
  for (; count < std::ssize(projections); ++count) {
    Job& job = jobs.job[count] = {projections[count]};
    const int own_blocks = divide(job);
    if (std::min(extra, extra_of(job)) > kSums && extra_of(job) != extra) break;  // No kernel does both.
    extra = std::max(extra, extra_of(job));
    jobs.first_block[count] = std::exchange(blocks, blocks + own_blocks);
  }
  jobs.prefetch = Prefetch::of(to_prefetch, blocks);
  launch((element == ElementType::kBf16 ? kKernels<Bf16> : kKernels<Fp16>)[extra],
         { jobs.prefetch.all_blocks(), kFusedThreads, stream }, ordinary(), jobs);
  if (count < std::ssize(projections))
    launch_finish_projections(projections.subspan(count), {}, element, stream);
}

}  // namespace jax_mla
