// Lists the units of ragged queries, by the core that takes them.
#include <cub/block/block_reduce.cuh>
#include <cub/block/block_scan.cuh>

#include "common/launch.cuh"
#include "decode/mask.cuh"

namespace jax_mla::decode {
namespace {

constexpr int kThreads = 256;

// The time that one of a request's units takes, summed over multiprocessors, in tiles of the narrow core.
__device__ float unit_cost(const ListParams& params, const RowBlock& block, int length, bool wide) {
  length = length < 0 || length > params.capacity ? 0 : length;
  const Interval seen =
      keys_of_token(params.mask, block, length, keys_from_start(params.mask, block, length), block.q_len / 2);
  const float keys = max(float(seen.end) - seen.begin, 0.f);
  return wide ? (keys / kWideTileKeys + kListedUnitCost) * kWideTileCost
              : keys / narrow_tile_keys(true) + kListedUnitCost;
}

// Of `workers` pairs of multiprocessors, the narrow core's number with which both cores finish soonest.
__device__ int balance(float narrow_cost, float wide_cost, int workers) {
  if (narrow_cost == 0.f || wide_cost == 0.f) return wide_cost == 0.f ? workers : 0;
  const int fewer = workers * narrow_cost / (narrow_cost + wide_cost);
  const bool more = narrow_cost * (workers - fewer - 1) > wide_cost * fewer;
  return min(max(fewer + more, 1), workers - 1);
}

// The tokens before the first boundary and those after the last count as two more requests, without keys.
__global__ void __launch_bounds__(kThreads) list_units(const ListParams params, const int wide_workers) {
  using Scan = cub::BlockScan<int, kThreads>;
  using Reduce = cub::BlockReduce<float, kThreads>;
  __shared__ Scan::TempStorage storage[3];
  __shared__ Reduce::TempStorage cost_storage[2];
  const auto boundary = [&](int index) {
    return index < 0 ? 0 : index <= params.batch ? params.boundaries[index] : params.q_len;
  };
  int reached = 0, listed[2] = {0, 0};
  float costs[2] = {0.f, 0.f};
  for (int base = -1; base <= params.batch; base += kThreads) {
    const int request = base + threadIdx.x;
    const int own_end = min(max(boundary(request + 1), 0), params.q_len);
    int begin, furthest;
    Scan(storage[0]).ExclusiveScan(own_end, begin, reached, cuda::maximum<>{}, furthest);
    reached = max(reached, furthest);
    const int end = max(begin, own_end), q_len = end - begin, rows = q_len * params.group_heads();

    int length = 0;
    if (request >= 0 && request < params.batch) {
      const bool moved = begin != boundary(request) || end != boundary(request + 1);
      length = moved || q_len > params.max_q_len ? -1 : params.lengths[request];
    }
    const int table_row = max(min(request, params.batch - 1), 0);
#pragma unroll
    for (int wide = 0; wide < 2; ++wide) {
      const int row_groups =
          wide == (rows > most_narrow_rows(params)) ? ceil_div<unsigned>(rows, listed_rows(params)) : 0;
      int before, added;
      Scan(storage[1 + wide]).ExclusiveSum(row_groups * params.kv_heads, before, added);
      ListedUnit* unit = params.lists.units + int64_t{wide} * params.lists.room + listed[wide] + before;
      listed[wide] += added;
      if (row_groups > 0)
        costs[wide] += row_groups * unit_cost(params, {table_row, 0, 0, begin, q_len}, length, wide);
      for (int kv_head = 0; kv_head < params.kv_heads; ++kv_head) {
        for (int group = 0; group < row_groups; ++group)
          *unit++ = {{table_row, kv_head, group * listed_rows(params), begin, q_len}, length};
      }
    }
    __syncthreads();
  }
  for (int wide = 0; wide < 2; ++wide) costs[wide] = Reduce(cost_storage[wide]).Sum(costs[wide]);
  if (threadIdx.x > 0) return;
  params.lists.counts[0] = listed[0];
  params.lists.counts[1] = listed[1];
  params.lists.counts[2] = balance(costs[0], costs[1], wide_workers);
}

}  // namespace

void launch_list_units(const ListParams& params, Stream stream) {
  launch(list_units, {1, kThreads, stream}, ordinary(), params,
         Geometry(RowTiling(kListedWideRows, kWideRows), 1).workers);
}

}  // namespace jax_mla::decode
