#include "common/ffi.h"

#include <nanobind/stl/string_view.h>

#include "sparse/params.h"

namespace jax_mla::sparse {
namespace {

Product product_named(std::string_view name) {
  return enum_named<Product>(name,
                             {"attention_gradients", "probabilities", "index_gradients", "index_scores"});
}

Heads heads_of(const Array& first, const Array& second = {}) {
  return {{first.data, second.data}, {first.size(2), second.size(2)}};
}

void gathered(Call& call) {
  require_hopper();
  const Array q = call.operand("q"), rows = call.operand("rows"), indices = call.operand("indices");
  const float* largest_factors = call.optional_operand("largest_factors").floats();
  Params params = {{product_named(call.attribute<std::string_view>("product")), q.size(0), q.size(1),
                    indices.size(1), rows.size(0), rows.size(1), largest_factors != nullptr}};
  params.largest_factors = largest_factors;
  params.element = q.element();
  params.q = heads_of(q, call.optional_operand("q_rope"));
  params.rows = rows.data;
  params.indices = indices.ints();
  params.lengths = call.optional_operand("topk_length").ints();
  switch (params.product) {
    case Product::kAttentionGradients:
      params.second = heads_of(call.operand("d_out"));
      params.delta = call.operand("delta").floats();
      [[fallthrough]];
    case Product::kProbabilities:
      params.per_head = call.operand("log2_sum_exp").floats();
      break;
    case Product::kIndexGradients:
      params.second = heads_of(call.operand("weighted_q"));
      params.per_key = call.operand("d_scores").floats();
      break;
    case Product::kIndexScores:
      params.per_head = call.operand("weights").floats();
  }
  params.scale = call.attribute<float>("scale");
  params.weight_gain = call.attribute<float>("weight_gain");
  params.sums = call.result("sums").floats();
  params.dq = heads_of(call.optional_result("dq"), call.optional_result("dq_rope"));
  params.scratch = static_cast<uint8_t*>(call.optional_result("scratch").data);
  launch_product(params, call.stream());
}

const Exports kExports([](nb::module_& module) {
  export_handler<gathered>(module, "jax_mla_gathered");
  module.def("gathered_sizes", [](std::string_view product, int tokens, int heads, int topk, int rows,
                                  int dim, bool is_deterministic) {
    const Shape shape = {product_named(product), tokens, heads, topk, rows, dim, is_deterministic};
    return nb::make_tuple(shape.head_groups(), scratch_bytes(shape));
  });
  module.attr("limits")["gathered_max_dim"] = kMaxDim;
  module.attr("limits")["gathered_dim_multiple"] = kLineColumns;
});

}  // namespace
}  // namespace jax_mla::sparse
