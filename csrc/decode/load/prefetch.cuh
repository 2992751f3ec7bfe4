// Starts a dense call's first reads on their way to the L2, a microsecond before the loaders get to them.
#pragma once

#include "common/copy.cuh"
#include "decode/problem.cuh"

namespace jax_mla::decode {

// Made by the whole block before it checks the plan, and finished after. The work falls to three warps that
// neither hold cuts nor load. They ask for what memory delivers in that microsecond: more would only hold up
// the loaders' own copies.
template <class Core>
class EarlyPrefetch {
 public:
  __device__ explicit EarlyPrefetch(const Problem& problem) : problem(problem) {
    if (!kIsUsed || !problem.loads.prefetches || thread >= kThreads) return;
    prefetch_queries();
    find_run();
  }

  __device__ void finish() const {
    if (!kIsUsed) return;
    const PagedCache& cache = problem.keys[0].cache;
    if (page < cache.pages && key < length && elect_one()) {
      const int offset = cache.by_page_size.divide(key).remainder;
      prefetch_bulk(cache.body<Format::k16Bit>(page * cache.page_size + offset, 0),
                    min(kRunKeys, cache.page_size - offset) * cache.slot_bytes, problem.loads.cache_policy);
    }
    __syncwarp();
  }

 private:
  static constexpr bool kIsUsed = Core::kHopper && !Core::kSparse;
  static constexpr int kFirstThread = 5 * kWarpThreads, kThreads = 3 * kWarpThreads;
  static_assert(kPlanCuts <= kFirstThread);
  static constexpr int kRunKeys = Core::kFp8 ? 16 : 8;

  // Otherwise they would queue behind the keys. The blocks share the lines of all requests.
  __device__ void prefetch_queries() const {
    const int byte = (thread * gridDim.x + blockIdx.x) * kSlabBytes;
#pragma unroll
    for (int part = 0; part < 2; ++part) {
      if (byte < problem.loads.query_bytes[part])
        prefetch_line(static_cast<const uint8_t*>(part ? problem.queries.rope : problem.queries.nope) + byte);
    }
  }

  // Each warp takes a run of the block's first keys. The cuts may be unsound.
  __device__ void find_run() {
    const Schedule& schedule = problem.schedule;
    const Keys& keys = problem.keys[0];
    const Cut begin = schedule.cuts[schedule.worker()], end = schedule.cuts[schedule.worker() + 1];
    const int run = thread / kWarpThreads * schedule.geometry.cluster_blocks + schedule.rank();
    key = unsigned(begin.tile) * Core::kTileKeys + run * kRunKeys;
    if ((end <= Cut{begin.unit, int(key / Core::kTileKeys)}) | (key >= keys.capacity) | (begin.unit < 0))
      return;
    const int request = schedule.by_batch.divide(begin.unit).remainder;
    page = __ldg(keys.table + int64_t{request} * keys.table_width +
                 keys.cache.by_page_size.divide(key).quotient);
    length = __ldg(keys.lengths + request);
  }

  const Problem& problem;
  const unsigned thread = threadIdx.x - kFirstThread;
  unsigned page = ~0u, key = 0, length = 0;
};

}  // namespace jax_mla::decode
