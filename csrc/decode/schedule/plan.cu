#include "common/launch.cuh"
#include "decode/schedule/plan.cuh"

namespace jax_mla::decode {
namespace {

constexpr int kThreads = 512;

template <int kTileKeys>
__global__ void __launch_bounds__(kThreads) plan_kernel(const PlanParams params, const Geometry geometry) {
  __shared__ PlanScratch<kThreads> scratch;
  const Cut cut = make_cut([&](int request) { return dense_tiles<kTileKeys>(params.lengths, request); },
                           params.batch, geometry.groups, geometry, {0, geometry.workers}, scratch);
  if (threadIdx.x < kPlanCuts) params.cuts[threadIdx.x] = cut;
  if (threadIdx.x == 0) *params.stamp = {geometry.workers, kTileKeys};
}

}  // namespace

void launch_plan(const PlanParams& params, Stream stream) {
  const Geometry geometry(RowTiling(params.rows, usual_block_rows(params.rows)), params.kv_heads);
  const auto kernel =
      geometry.tile_keys == kWideTileKeys ? plan_kernel<kWideTileKeys> : plan_kernel<narrow_tile_keys(true)>;
  launch(kernel, {1, kThreads, stream}, ordinary(), params, geometry);
}

}  // namespace jax_mla::decode
