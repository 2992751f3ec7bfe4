#include "common/ffi.h"

#include "prefill/heuristics.h"

namespace jax_mla::prefill {
namespace {

// Some columns of an array [batch, tokens, heads, row].
Columns columns_of(const Array& array, int first, int width) {
  if (array.data == nullptr) return {};
  const int together = array.element() == ElementType::kE4m3 ? 2 : 1;
  return {static_cast<uint16_t*>(array.data) + first / together, array.size(0) * array.size(1), array.size(2),
          array.size(3) / together, width / together};
}

Columns columns_of(const Array& array) { return columns_of(array, 0, array.size(3)); }

MaskWords mask_words_of(const Array& array) {
  return {static_cast<uint32_t*>(array.data), array.size(1), array.size(2)};
}

Inputs inputs_of(Call& call, bool owns_queries) {
  // These three may be one packed array.
  const auto view = [&](const std::string& name) {
    return columns_of(call.operand(name), call.attribute<int>(name + "_first"),
                      call.attribute<int>(name + "_width"));
  };
  const Array sequences = call.optional_operand("sequences"), classes = call.optional_operand("classes");
  const Array q = call.operand("q");
  const Span keys = {0, call.operand("k").size(1), 0}, queries = {0, q.size(1), keys.length - q.size(1)};
  return {.element = q.element(),
          .needs_isolation = call.attribute<bool>("needs_isolation"),
          .q = {view("q"), columns_of(call.optional_operand("q_rope"))},
          .k = {view("k"), columns_of(call.optional_operand("k_rope"))},
          .v = {view("v")},
          .softmax_scale = call.attribute<float>("softmax_scale"),
          .schedule = {.sequences = sequences.ints<Sequence>(),
                       .first = {owns_queries ? queries : keys, owns_queries ? keys : queries},
                       .sequence_count = sequences.data == nullptr ? q.size(0) : sequences.size(0) - 1,
                       .rule = call.mask_rule(),
                       .classes = static_cast<const TileClass*>(classes.data),
                       .own_tiles = classes.size(1),
                       .other_tiles = classes.size(2),
                       .own_tags = call.optional_operand("own_tags").ints<Tag>(),
                       .other_tags = call.optional_operand("other_tags").ints<Tag>(),
                       .mask = mask_words_of(call.optional_operand("mask")),
                       .reach = call.optional_operand("reach").ints()},
          .scratch = call.result("scratch").ints<Scratch>()};
}

void forward(Call& call) {
  ForwardParams params = {inputs_of(call, true)};
  params.sink = call.optional_operand("sink").floats();
  params.descales = call.optional_operand("descales").floats();
  params.out = {columns_of(call.result("out"))};
  params.lse = call.result("lse").floats();
  params.max_logits = call.optional_result("max_logits").floats();
  const auto on_hopper =
      params.element == ElementType::kE4m3 ? sm90::launch_fp8_forward : sm90::launch_forward;
  (call.takes_hopper() ? on_hopper : sm80::launch_forward)(params, call.stream());
}

void backward(Call& call) {
  const auto gradient = [&](const char* name) { return columns_of(call.optional_result(name)); };
  BackwardParams params = {inputs_of(call, gradient("dk").width == 0)};
  params.d_out = {columns_of(call.operand("d_out"))};
  params.log2_sum_exp = call.operand("log2_sum_exp").floats();
  params.delta = call.operand("delta").floats();
  params.dq = {gradient("dq"), gradient("dq_rope")};
  params.dk = {gradient("dk"), gradient("dk_rope")};
  params.dv = {gradient("dv")};
  params.dq_sums = call.optional_result("dq_sums").floats();
  params.dq_counters = reinterpret_cast<int*>(params.scratch + 1);
  params.turns = call.optional_operand("turns").ints();
  params.deterministic = call.attribute<bool>("deterministic");
  params.pass = params.dq.width() == 0 ? Pass::kKeys : params.dk.width() == 0 ? Pass::kQueries : Pass::kAll;
  (call.takes_hopper() ? sm90::launch_backward : sm80::launch_backward)(params, call.stream());
}

void pack_mask(Call& call) {
  const Array choice = call.operand("choice"), bits = call.result("bits");
  const PackParams params = {.choice = choice.data,
                             .from_indices = choice.dtype == ffi::S32,
                             .ends = call.optional_operand("ends").ints(),
                             .queries = choice.size(1),
                             .rows = int64_t{choice.size(0)} * choice.size(1),
                             .entries = choice.size(2),
                             .keys = call.attribute<int>("kv_len"),
                             .words = bits.size(2),
                             .bits = static_cast<uint32_t*>(bits.data)};
  launch_pack_mask(params, call.stream());
}

void arrange_mask(Call& call) {
  const Array bits = call.operand("bits"), classes = call.result("classes");
  const Array query_tags = call.operand("query_tags"), key_tags = call.operand("key_tags");
  const ArrangeParams params = {.bits = static_cast<const uint32_t*>(bits.data),
                                .batch_shares_bits = bits.size(0) == 1,
                                .batch = classes.size(0),
                                .queries = query_tags.size(1),
                                .keys = key_tags.size(1),
                                .words = bits.size(2),
                                .query_tags = query_tags.ints<Tag>(),
                                .key_tags = key_tags.ints<Tag>(),
                                .rule = call.mask_rule(),
                                .owns_queries = call.attribute<bool>("owns_queries"),
                                .own_rows = call.attribute<int>("own_rows"),
                                .other_rows = call.attribute<int>("other_rows"),
                                .mask = mask_words_of(call.result("mask")),
                                .classes = static_cast<TileClass*>(classes.data),
                                .own_tiles = classes.size(1),
                                .other_tiles = classes.size(2)};
  launch_arrange_mask(params, call.stream());
}

const Exports kExports([](nb::module_& module) {
  export_handler<forward>(module, "jax_mla_prefill_forward");
  export_handler<backward>(module, "jax_mla_prefill_backward");
  export_handler<pack_mask>(module, "jax_mla_pack_mask");
  export_handler<arrange_mask>(module, "jax_mla_arrange_mask");
  module.attr("prefill_mask_square") = kMaskSquare;
  module.attr("prefill_scratch_words") = sizeof(Scratch) / sizeof(int);
  module.def("prefill_tile_rows", [](int dim, int dim_v, bool backward, bool owns_queries, bool hopper) {
    const Tiling tiling = tiling_for(dim, dim_v, backward, owns_queries, hopper);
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
