#include "common/ffi.h"

#include "prefill/heuristics.h"

namespace jax_mla::prefill {
namespace {

// Some columns of an array [batch, tokens, heads, row].
Columns columns_of(const Array& array, int first, int width) {
  if (array.data == nullptr) return {};
  return {static_cast<uint16_t*>(array.data) + first, array.size(0) * array.size(1), array.size(2),
          array.size(3), width};
}

Columns columns_of(const Array& array) { return columns_of(array, 0, array.size(3)); }

Inputs inputs_of(Call& call) {
  // These three may be one packed array.
  const auto view = [&](const std::string& name) {
    return columns_of(call.operand(name), call.attribute<int>(name + "_first"),
                      call.attribute<int>(name + "_width"));
  };
  const Array sequences = call.operand("sequences"), classes = call.optional_operand("classes");
  return {.element = call.operand("q").element(),
          .has_segments = call.attribute<bool>("has_segments"),
          .q = {view("q"), columns_of(call.optional_operand("q_rope"))},
          .k = {view("k"), columns_of(call.optional_operand("k_rope"))},
          .v = {view("v")},
          .softmax_scale = call.attribute<float>("softmax_scale"),
          .schedule = {.sequences = sequences.ints<Sequence>(),
                       .sequence_count = sequences.size(0) - 1,
                       .rule = call.mask_rule(),
                       .own_tags = call.optional_operand("own_tags").ints<Tag>(),
                       .other_tags = call.optional_operand("other_tags").ints<Tag>(),
                       .classes = static_cast<const TileClass*>(classes.data),
                       .own_tiles = classes.size(1),
                       .other_tiles = classes.size(2)},
          .scratch = call.result("scratch").ints<Scratch>()};
}

void forward(Call& call) {
  ForwardParams params = {inputs_of(call)};
  params.sink = call.optional_operand("sink").floats();
  params.out = {columns_of(call.result("out"))};
  params.lse = call.result("lse").floats();
  params.max_logits = call.optional_result("max_logits").floats();
  (call.takes_hopper() ? sm90::launch_forward : sm80::launch_forward)(params, call.stream());
}

void backward(Call& call) {
  const auto gradient = [&](const char* name) { return columns_of(call.optional_result(name)); };
  BackwardParams params = {inputs_of(call)};
  params.d_out = {columns_of(call.operand("d_out"))};
  params.log2_sum_exp = call.operand("log2_sum_exp").floats();
  params.delta = call.operand("delta").floats();
  params.dq = {gradient("dq"), gradient("dq_rope")};
  params.dk = {gradient("dk"), gradient("dk_rope")};
  params.dv = {gradient("dv")};
  params.dq_sums = call.optional_result("dq_sums").floats();
  params.pass = params.dq.width() == 0 ? Pass::kKeys : params.dk.width() == 0 ? Pass::kQueries : Pass::kAll;
  (call.takes_hopper() ? sm90::launch_backward : sm80::launch_backward)(params, call.stream());
}

const Exports kExports([](nb::module_& module) {
  export_handler<forward>(module, "jax_mla_prefill_forward");
  export_handler<backward>(module, "jax_mla_prefill_backward");
  module.attr("prefill_scratch_words") = sizeof(Scratch) / sizeof(int);
  module.def("prefill_tile_rows", [](int dim, int dim_v, bool backward, bool hopper) {
    const Tiling tiling = tiling_for(dim, dim_v, backward, hopper);
    return nb::make_tuple(tiling.own_rows, tiling.other_rows);
  });
  module.def("prefill_sum_shape", [](int dim, int dim_v, int tokens, int sequences) {
    return nb::make_tuple(sum_tiles(tokens, sequences), kSumRows, kernel_dims(dim, dim_v, true).dim);
  });

  nb::dict classes;
  classes["skipped"] = int{kSkipped};
  classes["masked"] = int{kMasked};
  classes["unmasked"] = int{kUnmasked};
  module.attr("limits")["tile_classes"] = classes;
  module.attr("limits")["prefill_max_dim"] = kMaxDim;
});

}  // namespace
}  // namespace jax_mla::prefill
