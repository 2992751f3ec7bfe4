#include <nanobind/nanobind.h>

#include "ffi/handlers.h"
#include "latent/decode.h"
#include "prefill/prefill.h"

namespace nb = nanobind;

NB_MODULE(_kernels, module) {
  using namespace jax_mla;

  nb::dict handlers;
  handlers["jax_mla_plan"] = nb::capsule(reinterpret_cast<void*>(PlanHandler));
  handlers["jax_mla_decode"] = nb::capsule(reinterpret_cast<void*>(DecodeHandler));
  handlers["jax_mla_write_rows"] = nb::capsule(reinterpret_cast<void*>(WriteRowsHandler));
  handlers["jax_mla_read_rows"] = nb::capsule(reinterpret_cast<void*>(ReadRowsHandler));
  handlers["jax_mla_prefill_forward"] = nb::capsule(reinterpret_cast<void*>(PrefillForwardHandler));
  handlers["jax_mla_prefill_backward"] = nb::capsule(reinterpret_cast<void*>(PrefillBackwardHandler));
  module.attr("handlers") = handlers;
  module.attr("jaxlib_version") = JAX_MLA_JAXLIB_VERSION;
  module.attr("plan_cuts") = latent::kPlanCuts;

  module.def("decode_scratch_bytes", latent::decode_scratch_bytes);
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
