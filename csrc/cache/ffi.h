// Reads a cache among a call's operands, for every operation that takes one.
#pragma once

#include "cache/cache.h"
#include "common/ffi.h"

namespace jax_mla {

// `format` names the attribute, which an absent cache does not need.
inline Cache cache_of(const Call& call, const Array& array, std::string_view format, const float* scale) {
  if (!array.is_present()) return {.page_size = 1};
  return {.data = static_cast<uint8_t*>(array.data),
          .format = format_named(call.attribute<std::string_view>(format)),
          .pages = array.size(0),
          .page_size = array.size(1),
          .kv_heads = array.size(2),
          .row_bytes = array.size(3) * static_cast<int>(ffi::ByteWidth(array.dtype)),
          .scale = scale};
}

}  // namespace jax_mla
