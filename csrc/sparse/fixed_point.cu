#include "common/launch.cuh"
#include "common/warp.cuh"
#include "sparse/fixed_point.cuh"
#include "sparse/params.h"

namespace jax_mla::sparse {
namespace {

constexpr int kThreads = 256, kWarps = kThreads / kWarpThreads;
// The rest of int32's range is for the terms' rounding.
constexpr float kLargestSum = 2e9f, kLargestScale = 1e38f;

__global__ void __launch_bounds__(kThreads) choose_scales_kernel(const FixedPointSums fixed, const int rows) {
  const unsigned row = blockIdx.x * kThreads + threadIdx.x;
  if (row >= rows) return;
  const float bound = fixed.bounds[row].total();
  fixed.scales[row] = bound == 0 ? INFINITY : isinf(bound) ? NAN : fminf(kLargestSum / bound, kLargestScale);
  if (bound != 0) fixed.bounds[row] = {};
}

// A warp takes a row. Of each four values in a line, the first pair is in its first half.
__global__ void __launch_bounds__(kThreads)
    fold_kernel(const FixedPointSums fixed, float* const sums, const int rows, const int dim) {
  constexpr int kLineFours = kLineColumns / 4;
  const int64_t row = int64_t{blockIdx.x} * kWarps + threadIdx.x / kWarpThreads;
  if (row >= rows || isinf(fixed.scales[row])) return;
  const float scale = fixed.scales[row];
  for (int four = lane_index(); four < dim / 4; four += kWarpThreads) {
    int64_t* const pairs = fixed.pairs + row * (dim / 2) + four + four / kLineFours * kLineFours;
    float4& target = reinterpret_cast<float4*>(sums + row * dim)[four];
    const float2 first = from_fixed_pair(pairs[0], scale), second = from_fixed_pair(pairs[kLineFours], scale);
    const float4 old = target;
    target = {old.x + first.x, old.y + first.y, old.z + second.x, old.w + second.y};
    pairs[0] = pairs[kLineFours] = 0;
  }
}

}  // namespace

void launch_choose_scales(const FixedPointSums& fixed, int rows, Stream stream) {
  launch(choose_scales_kernel, {ceil_div(rows, kThreads), kThreads, stream}, ordinary(), fixed, rows);
}

void launch_fold(const FixedPointSums& fixed, float* sums, int rows, int dim, Stream stream) {
  launch(fold_kernel, {ceil_div(rows, kWarps), kThreads, stream}, ordinary(), fixed, sums, rows, dim);
}

}  // namespace jax_mla::sparse
