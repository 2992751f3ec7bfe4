#include <nanobind/nanobind.h>
#include <nanobind/stl/vector.h>

#include "ffi/handlers.h"
#include "gathered/gathered.h"
#include "latent/decode.h"
#include "prefill/prefill.h"

namespace nb = nanobind;

NB_MODULE(_kernels, module) {
  using namespace jax_mla;

  nb::dict handlers;
  handlers["jax_mla_plan"] = nb::capsule(reinterpret_cast<void*>(PlanHandler));
  handlers["jax_mla_list_units"] = nb::capsule(reinterpret_cast<void*>(ListUnitsHandler));
  handlers["jax_mla_decode"] = nb::capsule(reinterpret_cast<void*>(DecodeHandler));
  handlers["jax_mla_write_rows"] = nb::capsule(reinterpret_cast<void*>(WriteRowsHandler));
  handlers["jax_mla_read_rows"] = nb::capsule(reinterpret_cast<void*>(ReadRowsHandler));
  handlers["jax_mla_prefill_forward"] = nb::capsule(reinterpret_cast<void*>(PrefillForwardHandler));
  handlers["jax_mla_prefill_backward"] = nb::capsule(reinterpret_cast<void*>(PrefillBackwardHandler));
  handlers["jax_mla_gathered"] = nb::capsule(reinterpret_cast<void*>(GatheredHandler));
  handlers["jax_mla_top_k"] = nb::capsule(reinterpret_cast<void*>(TopKHandler));
  handlers["jax_mla_index_scores"] = nb::capsule(reinterpret_cast<void*>(IndexScoresHandler));
  module.attr("handlers") = handlers;
  module.attr("jaxlib_version") = JAX_MLA_JAXLIB_VERSION;
  module.attr("plan_cuts") = latent::kPlanCuts;

  module.def("decode_scratch_bytes", [](const std::vector<int32_t>& shape) {
    return latent::decode_scratch_bytes(decode_shape(shape.data()));
  });
  module.def("unit_list_shape", [](const std::vector<int32_t>& fields) {
    const latent::DecodeShape shape = decode_shape(fields.data());
    // Each request, and the padding at either end, may leave a unit part empty.
    const int64_t room = int64_t{std::min(shape.batch + 2, shape.q_len)} +
                         shape.q_len * shape.group_heads() / shape.listed_rows();
    return nb::make_tuple(2, room * shape.kv_heads, sizeof(latent::ListedUnit) / sizeof(int));
  });
  module.attr("weight_gain") = gathered::kWeightGain;
  module.def("gathered_sizes", [](int product, int tokens, int heads, int topk) {
    const gathered::Shape shape = {static_cast<gathered::Product>(product), tokens, heads, topk};
    return nb::make_tuple(shape.head_groups(), gathered::scratch_bytes(shape));
  });
  module.def("prefill_tile_rows", [](int dim, int dim_v, bool backward) {
    const prefill::Tiling tiling = prefill::tiling_for(dim, dim_v, backward);
    return nb::make_tuple(tiling.own_rows, tiling.other_rows);
  });
  module.def("prefill_sum_shape", [](int dim, int dim_v, int tokens, int sequences) {
    return nb::make_tuple(prefill::sum_tiles(tokens, sequences), prefill::kSumRows,
                          prefill::tiling_for(dim, dim_v, true).dim);
  });
  module.def("driver_is_too_old", [] {
    int version;  // Zero without a driver.
    check_cuda(cudaDriverGetVersion(&version), "reading the driver's version");
    return version != 0 && version < CUDART_VERSION;
  });
}
