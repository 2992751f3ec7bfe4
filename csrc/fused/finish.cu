// One launch for all that follows a product. Each projection has a range of the blocks.
#include "common/launch.cuh"
#include "fused/absorb.cuh"

namespace jax_mla {
namespace {

struct Jobs {
  int first_block[kMostProjections + 1];
  Job job[kMostProjections];
};

// Without partial sums, pooling and absorption, a thread needs few registers, and long calls gain from more
// blocks.
template <class Element, bool kPlain>
__global__ void __launch_bounds__(kFusedThreads, kPlain ? 4 : 2)
    finish_projections(const __grid_constant__ Jobs jobs) {
  __shared__ union {
    RowScratch rows;
    AbsorbScratch absorb;
  } scratch;
  int index = 0, first_block = 0;
#pragma unroll
  for (int i = 1; i < kMostProjections; ++i) {
    if (blockIdx.x >= jobs.first_block[i]) index = i, first_block = jobs.first_block[i];
  }
  const Job& job = jobs.job[index];
  const int block = blockIdx.x - first_block;
  if (!kPlain && job.k_up != nullptr) {
    return job.share.parts == 1 ? absorb<Element, 1>(job, block, scratch.absorb)
                                : absorb<Element, 2>(job, block, scratch.absorb);
  }
  finish_rows<Element, kPlain ? 1 : 8>(job, block, scratch.rows);
}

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
  job.rows_per_block = kFusedThreads / job.by_row_threads.value;
  return ceil_div(job.tokens * job.heads, job.rows_per_block);
}

}  // namespace

void launch_finish_projections(std::span<Projection> projections, ElementType element, Stream stream) {
  // Rows take little time. After the products they would be a wave of their own.
  std::ranges::stable_partition(projections, [](const Projection& own) { return own.k_up == nullptr; });
  Jobs jobs = {};
  bool is_plain = true;
  for (int i = 0; i < kMostProjections; ++i) {
    jobs.first_block[i + 1] = jobs.first_block[i];
    if (i >= std::ssize(projections)) continue;
    Job& job = jobs.job[i] = {projections[i]};
    jobs.first_block[i + 1] += divide(job);
    is_plain &= job.first.terms <= 1 && job.second.terms <= 1 && job.pooling.members == nullptr &&
                job.k_up == nullptr;
  }
  const auto kernel = element == ElementType::kBf16
                          ? (is_plain ? finish_projections<Bf16, true> : finish_projections<Bf16, false>)
                          : (is_plain ? finish_projections<Fp16, true> : finish_projections<Fp16, false>);
  launch(kernel, {jobs.first_block[kMostProjections], kFusedThreads, stream}, ordinary(), jobs);
}

}  // namespace jax_mla
