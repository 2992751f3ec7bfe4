// What the XLA handlers share.
#pragma once

#include <exception>

#include "common/host.h"
#include "xla/ffi/api/ffi.h"

namespace jax_mla {

namespace ffi = xla::ffi;

using Any = ffi::AnyBuffer;
using Ints = ffi::Buffer<ffi::S32>;
using Floats = ffi::Buffer<ffi::F32>;

XLA_FFI_DECLARE_HANDLER_SYMBOL(PlanHandler);
XLA_FFI_DECLARE_HANDLER_SYMBOL(DecodeHandler);
XLA_FFI_DECLARE_HANDLER_SYMBOL(WriteRowsHandler);
XLA_FFI_DECLARE_HANDLER_SYMBOL(ReadRowsHandler);
XLA_FFI_DECLARE_HANDLER_SYMBOL(PrefillForwardHandler);
XLA_FFI_DECLARE_HANDLER_SYMBOL(PrefillBackwardHandler);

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

}  // namespace jax_mla
