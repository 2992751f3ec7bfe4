// Lists the units of ragged queries, by the core that takes them.
#include <cub/block/block_scan.cuh>

#include "common/launch.cuh"
#include "latent/decode.h"

namespace jax_mla::latent {
namespace {

constexpr int kThreads = 256;

// The tokens before the first boundary and those after the last count as two more requests, without keys.
__global__ void __launch_bounds__(kThreads) list_units(const ListParams params) {
  using Scan = cub::BlockScan<int, kThreads>;
  __shared__ Scan::TempStorage storage[3];
  const auto boundary = [&](int index) {
    return index < 0 ? 0 : index <= params.batch ? params.boundaries[index] : params.tokens;
  };
  int reached = 0, listed[2] = {0, 0};
  for (int base = -1; base <= params.batch; base += kThreads) {
    const int request = base + threadIdx.x;
    const int own_end = min(max(boundary(request + 1), 0), params.tokens);
    int begin, furthest;
    Scan(storage[0]).ExclusiveScan(own_end, begin, reached, cuda::maximum<>{}, furthest);
    reached = max(reached, furthest);
    const int end = max(begin, own_end), q_len = end - begin, rows = q_len * params.group_heads;

    int length = 0;
    if (request >= 0 && request < params.batch) {
      const bool moved = begin != boundary(request) || end != boundary(request + 1);
      length = moved || q_len > params.max_q_len ? -1 : params.lengths[request];
    }
    const int table_row = max(min(request, params.batch - 1), 0);
#pragma unroll
    for (int wide = 0; wide < 2; ++wide) {
      const int row_groups =
          wide == (rows > params.narrow_rows) ? ceil_div<unsigned>(rows, params.unit_rows) : 0;
      int before, added;
      Scan(storage[1 + wide]).ExclusiveSum(row_groups * params.kv_heads, before, added);
      ListedUnit* unit = params.lists.units + int64_t{wide} * params.lists.room + listed[wide] + before;
      listed[wide] += added;
      for (int kv_head = 0; kv_head < params.kv_heads; ++kv_head) {
        for (int group = 0; group < row_groups; ++group)
          *unit++ = {{table_row, kv_head, group * params.unit_rows, begin, q_len}, length};
      }
    }
    __syncthreads();
  }
  if (threadIdx.x < 2) params.lists.counts[threadIdx.x] = threadIdx.x ? listed[1] : listed[0];
}

}  // namespace

void launch_list_units(const ListParams& params, cudaStream_t stream) {
  launch(list_units, {1, kThreads, stream}, ordinary(), params);
}

}  // namespace jax_mla::latent
