// What the XLA handlers share.
#pragma once

#include <exception>

#include "common/host.h"
#include "latent/decode.h"
#include "xla/ffi/api/ffi.h"

namespace jax_mla {

namespace ffi = xla::ffi;

using Any = ffi::AnyBuffer;
using Ints = ffi::Buffer<ffi::S32>;
using Floats = ffi::Buffer<ffi::F32>;
using Integers = ffi::Span<const int32_t>;

// From its fields, in order.
latent::DecodeShape decode_shape(const int32_t* fields);

XLA_FFI_DECLARE_HANDLER_SYMBOL(PlanHandler);
XLA_FFI_DECLARE_HANDLER_SYMBOL(ListUnitsHandler);
XLA_FFI_DECLARE_HANDLER_SYMBOL(DecodeHandler);
XLA_FFI_DECLARE_HANDLER_SYMBOL(WriteRowsHandler);
XLA_FFI_DECLARE_HANDLER_SYMBOL(ReadRowsHandler);
XLA_FFI_DECLARE_HANDLER_SYMBOL(PrefillForwardHandler);
XLA_FFI_DECLARE_HANDLER_SYMBOL(PrefillBackwardHandler);
XLA_FFI_DECLARE_HANDLER_SYMBOL(GatheredHandler);
XLA_FFI_DECLARE_HANDLER_SYMBOL(TopKHandler);
XLA_FFI_DECLARE_HANDLER_SYMBOL(IndexScoresHandler);

inline auto bind_stream() { return ffi::Ffi::Bind().Ctx<ffi::PlatformStream<cudaStream_t>>(); }

// Runs a handler's body. XLA raises whatever goes wrong in it as a Python exception.
template <class Body>
ffi::Error report_errors(Body body) {
  try {
    body();
    return ffi::Error::Success();
  } catch (const std::exception& error) {
    return ffi::Error::Internal(std::string("jax_mla: ") + error.what());
  }
}

inline ElementType element_type(const ffi::AnyBuffer& buffer) {
  if (buffer.element_type() == ffi::BF16) return ElementType::kBf16;
  if (buffer.element_type() == ffi::F16) return ElementType::kFp16;
  if (buffer.element_type() == ffi::F8E4M3FN) return ElementType::kE4m3;
  throw std::invalid_argument("the kernels do not take this dtype");
}

// The Python side has checked that sizes fit.
template <class Buffer>
int axis_size(const Buffer& buffer, int axis) {
  return static_cast<int>(buffer.dimensions()[axis]);
}

// An absent operand is passed as an empty array.
template <class Value, class Buffer>
Value* data_or_null(const Buffer& buffer) {
  return buffer.element_count() == 0 ? nullptr : static_cast<Value*>(buffer.untyped_data());
}

inline latent::Cache cache_of(const Any& buffer, int32_t format, const float* scale) {
  if (buffer.dimensions().size() != 4) return {.page_size = 1};  // Absent.
  return {.data = static_cast<uint8_t*>(buffer.untyped_data()),
          .format = static_cast<latent::Format>(format),
          .pages = axis_size(buffer, 0),
          .page_size = axis_size(buffer, 1),
          .kv_heads = axis_size(buffer, 2),
          .row_bytes = axis_size(buffer, 3) * static_cast<int>(ffi::ByteWidth(buffer.element_type())),
          .scale = scale};
}

}  // namespace jax_mla
