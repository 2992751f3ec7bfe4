#include "common/module.h"

#include "common/host.h"
#include "common/mask_rule.h"
#include "common/tensor_map.h"

NB_MODULE(_kernels, module) {
  using namespace jax_mla;

  module.attr("handlers") = nb::dict();
  module.attr("limits") = nb::dict();
  module.attr("limits")["slab_columns"] = kSlabColumns;
  module.attr("limits")["unbounded"] = MaskRule::kUnbounded;
  module.attr("jaxlib_version") = JAX_MLA_JAXLIB_VERSION;
  module.def("driver_is_too_old", [] {
    int version;  // Zero without a driver.
    check_cuda(cudaDriverGetVersion(&version), "reading the driver's version");
    return version != 0 && version < CUDART_VERSION;
  });
  for (const Exports::Define define : Exports::all()) define(module);
}
