#include "cache/ffi.h"

#include <nanobind/stl/string_view.h>

#include "decode/heuristics.h"

namespace jax_mla::decode {
namespace {

// Python asks for sizes with the same names that the call will have.
struct PythonAttributes {
  nb::dict values;

  template <class Value>
  Value attribute(const char* name) const {
    return nb::cast<Value>(values[name]);
  }
};

template <class Source>
DecodeShape shape_of(const Source& source) {
  const auto text = [&](const char* name) { return source.template attribute<std::string_view>(name); };
  const auto flag = [&](const char* name) { return source.template attribute<bool>(name); };
  const auto size = [&](const char* name) { return source.template attribute<int>(name); };
  return {.element = enum_named<ElementType>(text("dtype"), {"bfloat16", "float16", "float8_e4m3fn"}),
          .mode = enum_named<Mode>(text("mode"), {"dense", "ragged", "sparse", "sparse_prefill"}),
          .hopper = flag("hopper"),
          .batch_invariant = flag("batch_invariant"),
          .tokens = size("tokens"),
          .batch = size("batch"),
          .q_len = size("q_len"),
          .heads = size("heads"),
          .kv_heads = size("kv_heads"),
          .dim = size("dim"),
          .dim_v = size("dim_v"),
          .capacity = size("capacity")};
}

MaskParams mask_of(Call& call) {
  const Array tree = call.optional_operand("tree");
  return {.rule = call.mask_rule(),
          .starts = call.optional_operand("starts").ints(),
          .bounds = call.optional_operand("bounds").ints<Interval>(),
          .tree = tree.bools(),
          .unseen = call.optional_operand("unseen").bools(),
          .tree_width = tree.size(-1)};
}

UnitLists lists_of(const Array& units, const Array& counts) {
  return {units.ints<ListedUnit>(), counts.ints(), units.size(1)};
}

void plan(Call& call) {
  require_hopper();
  const Array lengths = call.operand("lengths");
  const PlanParams params = {.batch = lengths.size(0),
                             .rows = call.attribute<int>("rows"),
                             .kv_heads = call.attribute<int>("kv_heads"),
                             .lengths = lengths.ints(),
                             .cuts = call.result("cuts").ints<Cut>(),
                             .stamp = call.result("stamp").ints<PlanStamp>()};
  launch_plan(params, call.stream());
}

void list_units(Call& call) {
  ListParams params = {shape_of(call)};
  params.max_q_len = call.attribute<int>("max_q_len");
  params.boundaries = call.operand("cu_seqlens_q").ints();
  params.lengths = call.operand("lengths").ints();
  params.mask = mask_of(call);
  params.lists = lists_of(call.result("units"), call.result("unit_counts"));
  launch_list_units(params, call.stream());
}

void decode(Call& call) {
  DecodeParams params = {shape_of(call)};
  if (params.hopper) require_hopper();
  const Array q = call.operand("q");
  params.q_nope = q.data;
  params.q_rope = call.optional_operand("q_rope").data;
  params.nope_dim = q.size(3);

  const float* descale_k = call.optional_operand("descale_k").floats();
  const auto keys = [&](const Array& cache, const char* format, const Array& table, const Array& lengths) {
    return KeyParams{cache_of(call, cache, format, descale_k), table.ints(), table.size(-1), lengths.ints()};
  };
  params.keys[0] = params.is_sparse() ? keys(call.operand("cache"), "format", call.operand("indices"),
                                             call.optional_operand("topk_length"))
                                      : keys(call.operand("cache"), "format", call.operand("table"),
                                             call.operand("lengths"));
  params.keys[1] = keys(call.optional_operand("extra_cache"), "extra_format",
                        call.optional_operand("extra_indices"), call.optional_operand("extra_topk_length"));

  params.softmax = {.scale = call.attribute<float>("softmax_scale"),
                    .descale_q = call.optional_operand("descale_q").floats(),
                    .sink = call.optional_operand("sink").floats()};
  params.mask = mask_of(call);
  params.lists = lists_of(call.optional_operand("units"), call.optional_operand("unit_counts"));
  params.cuts = call.optional_operand("cuts").ints<Cut>();
  params.stamp = call.optional_operand("stamp").ints<PlanStamp>();
  params.results = {.out = call.result("out").data,
                    .lse = call.result("lse").floats(),
                    .max_logits = call.optional_result("max_logits").floats()};
  params.scratch = call.result("scratch").data;
  launch_decode(params, call.stream());
}

const Exports kExports([](nb::module_& module) {
  export_handler<plan>(module, "jax_mla_plan");
  export_handler<list_units>(module, "jax_mla_list_units");
  export_handler<decode>(module, "jax_mla_decode");
  module.attr("plan_cuts") = kPlanCuts;
  module.def("decode_scratch_bytes",
             [](nb::dict shape) { return scratch_bytes(shape_of(PythonAttributes{shape})); });
  module.def("unit_list_shape", [](nb::dict shape) {
    return nb::make_tuple(2, most_listed_units(shape_of(PythonAttributes{shape})),
                          sizeof(ListedUnit) / sizeof(int));
  });

  nb::list dims;
  for (const Dims& served : kServedDims) dims.append(nb::make_tuple(served.dim, served.dim_v));
  module.attr("limits")["decode_dims"] = dims;
  module.attr("limits")["max_keys"] = kMaxKeys;
  module.attr("limits")["listed_narrow_rows"] = kListedNarrowRows;
});

}  // namespace
}  // namespace jax_mla::decode
