#include "cache/ffi.h"

namespace jax_mla {
namespace {

// The result is the cache that was passed in, or with no slots, a new one.
void write_rows(Call& call) {
  call.optional_operand("cache");
  const Array nope = call.operand("nope"), rope = call.optional_operand("rope");
  const Cache cache = cache_of(call, call.result("cache"), "format", call.optional_operand("scale").floats());
  const int* slots = call.optional_operand("slots").ints();
  launch_write_rows(
      cache, {nope.element(), nope.data, rope.data, nope.size(0), nope.size(1), nope.size(1) + rope.size(1)},
      slots, call.stream());
}

void read_rows(Call& call) {
  const Cache cache =
      cache_of(call, call.operand("cache"), "format", call.optional_operand("scale").floats());
  const int* slots = call.optional_operand("slots").ints();
  const Array rows = call.result("rows");
  launch_read_rows(cache, slots, rows.size(0), rows.size(1), rows.data, call.stream());
}

nb::dict describe(const RowLayout& layout) {
  constexpr const char* kScaleNames[] = {"", "f32", "e8m0", "e4m3"};
  nb::dict fields;
  fields["code_bits"] = layout.code_bits;
  fields["coded_columns"] = layout.coded_columns;
  fields["group_columns"] = layout.group_columns;
  fields["scale_type"] = kScaleNames[static_cast<int>(layout.scale_type)];
  fields["row_bytes"] = layout.body_bytes + layout.trailer_bytes;
  fields["trailer_bytes"] = layout.trailer_bytes;
  return fields;
}

const Exports kExports([](nb::module_& module) {
  export_handler<write_rows>(module, "jax_mla_write_rows");
  export_handler<read_rows>(module, "jax_mla_read_rows");
  module.attr("limits")["run_columns"] = kRunColumns;
  nb::dict layouts;
  for (const auto& [name, format] : kFormatNames) {
    if (layout_of(format).body_bytes > 0) layouts[name] = describe(layout_of(format));
  }
  module.attr("row_layouts") = layouts;
});

}  // namespace
}  // namespace jax_mla
