#include "cache/ffi.h"

#include <string>
#include <vector>

#include "fused/params.h"

namespace jax_mla {
namespace {

// The operands, results and attributes of a projection end in its number.
class ProjectionReader {
 public:
  ProjectionReader(Call& call, int number) : call(call), suffix(std::to_string(number)) {}

  Projection read() {
    const Array k_up = operand("k_up"), slots = operand("slots"), result = call.result("target" + suffix);
    Projection projection = {.tokens = attribute<int>("tokens"),
                             .heads = attribute<int>("heads"),
                             .first = columns("first"),
                             .second = columns("second"),
                             .pooling = pooling(),
                             .norm = norm(),
                             .rotation = rotation(),
                             .k_up = k_up.data,
                             .rank = k_up.size(0),
                             .slots = slots.ints(),
                             .gives_f32 = result.dtype == ffi::F32};
    if (operand("target").is_present()) {
      projection.cache = cache_of(call, result, "format" + suffix, operand("scale").floats());
    } else {
      projection.cache = {.data = static_cast<uint8_t*>(result.data),
                          .pages = projection.tokens,
                          .page_size = 1,
                          .row_bytes = result.size(-1) * static_cast<int>(ffi::ByteWidth(result.dtype))};
    }
    return projection;
  }

 private:
  Array operand(const std::string& name) { return call.optional_operand(name + suffix); }

  template <class Value>
  Value attribute(const std::string& name) const {
    return call.attribute<Value>(name + suffix);
  }

  Columns columns(const std::string& name) {
    const Array terms = operand(name);
    if (!terms.is_present()) return {};
    const auto* data = static_cast<const uint8_t*>(terms.data);
    return {.data = data + attribute<int>(name + "_start") * ffi::ByteWidth(terms.dtype),
            .is_f32 = terms.dtype == ffi::F32,
            .terms = terms.size(0),
            .width = terms.size(2),
            .dim = attribute<int>(name + "_dim")};
  }

  Pooling pooling() {
    const Array bias = operand("gate_bias");
    return {.members = operand("members").ints(),
            .bias = bias.floats(),
            .rows = operand("first").size(1),
            .ratio = bias.size(0),
            .series = bias.size(1)};
  }

  Norm norm() {
    const Array weight = operand("weight"), bias = operand("bias");
    return {.kind = enum_named<Norm::Kind>(attribute<std::string_view>("norm"), {"none", "rms", "centred"}),
            .weight = weight.data,
            .bias = bias.data,
            .is_f32 = weight.dtype == ffi::F32 || bias.dtype == ffi::F32,
            .epsilon = attribute<float>("epsilon"),
            .gain = attribute<float>("gain")};
  }

  Rotation rotation() {
    const Array cos = operand("cos");
    return {.pairing = enum_named<Rotation::Pairing>(attribute<std::string_view>("pairing"),
                                                     {"halves", "interleaved", "deinterleaved"}),
            .cos = cos.floats(),
            .sin = operand("sin").floats(),
            .start = attribute<int>("rope_start"),
            .pairs = cos.size(1)};
  }

  Call& call;
  const std::string suffix;
};

Bytes to_prefetch(Call& call) {
  const Array array = call.optional_operand("prefetch");
  return {static_cast<const uint8_t*>(array.data),
          array.is_present() ? array.size(0) * ffi::ByteWidth(array.dtype) : 0};
}

void finish_projections(Call& call) {
  std::vector<Projection> projections;
  for (int i = 0; i < std::min(call.attribute<int>("count"), kMostProjections); ++i)
    projections.push_back(ProjectionReader(call, i).read());
  const auto element =
      enum_named<ElementType>(call.attribute<std::string_view>("dtype"), {"bfloat16", "float16"});
  const Bytes later = to_prefetch(call);
  launch_finish_projections(projections, later, element, call.stream());
}

void expand_values(Call& call) {
  const Array latents = call.operand("latents"), v_up = call.operand("v_up"), values = call.result("values");
  const Bytes later = to_prefetch(call);
  launch_expand_values(
      {latents.data, v_up.data, values.data, latents.size(0), v_up.size(1), v_up.size(0), v_up.size(2)},
      later, latents.element(), call.stream());
}

const Exports kExports([](nb::module_& module) {
  export_handler<finish_projections>(module, "jax_mla_finish_projections");
  export_handler<expand_values>(module, "jax_mla_expand_values");
  module.attr("limits")["most_projections"] = kMostProjections;
  module.attr("limits")["widest_row"] = kWidestRow;
  module.attr("limits")["widest_absorbed"] = kWidestAbsorbed;
  module.attr("limits")["largest_rank"] = kLargestRank;
});

}  // namespace
}  // namespace jax_mla
