// Connects an operation to XLA and to Python. Only the ffi.cc files include this.
//
// A custom call carries the operands and results that are present, and two attributes that list their names.
// jax_mla/_core/ffi.py is the other side.
#pragma once

#include <cstdint>
#include <string_view>

#include "common/host.h"
#include "common/mask_rule.h"
#include "common/module.h"
#include "xla/ffi/api/ffi.h"

namespace jax_mla {

namespace ffi = xla::ffi;

// An operand or a result. One that is absent or empty has no data.
struct Array {
  void* data = nullptr;
  ffi::DataType dtype = ffi::DataType::INVALID;
  ffi::Span<const int64_t> shape;

  bool is_present() const { return dtype != ffi::DataType::INVALID; }
  // Zero if absent. A negative axis counts from the end. Python has checked that sizes fit.
  int size(int axis) const;
  ElementType element() const;

  // For int32 arrays, which may hold records of several integers.
  template <class Record = int>
  Record* ints() const {
    return static_cast<Record*>(data_of(ffi::S32));
  }
  float* floats() const { return static_cast<float*>(data_of(ffi::F32)); }
  bool* bools() const { return static_cast<bool*>(data_of(ffi::PRED)); }

 private:
  void* data_of(ffi::DataType expected) const;
};

class Call {
 public:
  Call(Stream stream, ffi::RemainingArgs operands, ffi::RemainingRets results, ffi::Dictionary attributes);

  Array operand(std::string_view name) { return required(optional_operand(name), name); }
  Array result(std::string_view name) { return required(optional_result(name), name); }
  Array optional_operand(std::string_view name);
  Array optional_result(std::string_view name);

  template <class Value>
  Value attribute(std::string_view name) const {
    const ffi::ErrorOr<Value> value = attributes.get<Value>(name);
    if (value.has_error()) throw std::invalid_argument(std::string(name) + ": " + value.error().message());
    return *value;
  }

  MaskRule mask_rule() const {
    return {attribute<int>("mask_before"), attribute<int>("mask_after"), attribute<int>("mask_chunk")};
  }

  // Whether the call is for Hopper's kernels, and not the sm_80 ones. Throws if this GPU cannot run them.
  bool takes_hopper() const {
    const bool hopper = attribute<bool>("hopper");
    if (hopper) require_hopper();
    return hopper;
  }

  // For launching, once everything has been read. Throws if an operand or a result has not.
  Stream stream() const;

 private:
  struct Names {
    std::string_view list;  // Separated by spaces.
    uint64_t read = 0;      // A bit for each.

    int take(std::string_view name);  // Its index, or -1.
    void expect_all_read() const;
  };

  static Array required(Array array, std::string_view name);

  const Stream target;
  const ffi::RemainingArgs operands;
  const ffi::RemainingRets results;
  const ffi::Dictionary attributes;
  Names operand_names, result_names;
};

using Handler = void (*)(Call&);

// XLA raises whatever goes wrong in `handler` as a Python exception.
ffi::Error run_handler(Handler handler, Stream stream, ffi::RemainingArgs operands,
                       ffi::RemainingRets results, ffi::Dictionary attributes);

template <Handler kHandler, ffi::ExecutionStage kStage>
XLA_FFI_Error* handle_stage(XLA_FFI_CallFrame* frame) {
  static const auto* const bound =
      ffi::Ffi::Bind<kStage>()
          .template Ctx<ffi::PlatformStream<cudaStream_t>>()
          .RemainingArgs()
          .RemainingRets()
          .Attrs()
          .To(
              [](cudaStream_t stream, ffi::RemainingArgs operands, ffi::RemainingRets results,
                 ffi::Dictionary attributes) {
                return run_handler(kHandler, {stream, kStage == ffi::ExecutionStage::kInitialize}, operands,
                                   results, attributes);
              },
              {ffi::Traits::kCmdBufferCompatible})
          .release();
  return bound->Call(frame);
}

template <Handler kHandler>
void export_handler(nb::module_& module, const char* target) {
  nb::dict stages;
  stages["initialize"] =
      nb::capsule(reinterpret_cast<void*>(&handle_stage<kHandler, ffi::ExecutionStage::kInitialize>));
  stages["execute"] =
      nb::capsule(reinterpret_cast<void*>(&handle_stage<kHandler, ffi::ExecutionStage::kExecute>));
  module.attr("handlers")[target] = stages;
}

}  // namespace jax_mla
