#include "common/ffi.h"

#include <mutex>
#include <set>

namespace jax_mla {
namespace {

// Removes the first name of a list, and returns it.
std::string_view pop_name(std::string_view& list) {
  const std::string_view name = list.substr(0, list.find(' '));
  list.remove_prefix(std::min(name.size() + 1, list.size()));
  return name;
}

Array array_of(const ffi::AnyBuffer& buffer) {
  return {buffer.element_count() == 0 ? nullptr : buffer.untyped_data(), buffer.element_type(),
          buffer.dimensions()};
}

// XLA initialises a program before every run, and a dry run costs as much host time as a real one.
bool is_new_on_device(int64_t fingerprint) {
  static std::mutex mutex;
  static std::set<std::pair<int, int64_t>> seen;
  const int device = current_device();
  const std::lock_guard lock(mutex);
  return seen.emplace(device, fingerprint).second;
}

}  // namespace

int Array::size(int axis) const {
  if (!is_present()) return 0;
  const size_t index = axis < 0 ? shape.size() + axis : axis;
  if (index >= shape.size()) throw std::invalid_argument("an array has too few axes");
  return static_cast<int>(shape[index]);
}

ElementType Array::element() const {
  if (dtype == ffi::BF16) return ElementType::kBf16;
  if (dtype == ffi::F16) return ElementType::kFp16;
  if (dtype == ffi::F8E4M3FN) return ElementType::kE4m3;
  throw std::invalid_argument("the kernels do not take this dtype");
}

void* Array::data_of(ffi::DataType expected) const {
  if (is_present() && dtype != expected) throw std::invalid_argument("an array has the wrong dtype");
  return data;
}

Call::Call(Stream stream, ffi::RemainingArgs operands, ffi::RemainingRets results, ffi::Dictionary attributes)
    : target(stream),
      operands(operands),
      results(results),
      attributes(attributes),
      operand_names{attribute<std::string_view>("operands")},
      result_names{attribute<std::string_view>("results")} {}

Array Call::optional_operand(std::string_view name) {
  const int index = operand_names.take(name);
  return index < 0 ? Array{} : array_of(operands.get<ffi::AnyBuffer>(index).value());
}

Array Call::optional_result(std::string_view name) {
  const int index = result_names.take(name);
  return index < 0 ? Array{} : array_of(*results.get<ffi::AnyBuffer>(index).value());
}

Stream Call::stream() const {
  operand_names.expect_all_read();
  result_names.expect_all_read();
  return target;
}

Array Call::required(Array array, std::string_view name) {
  if (!array.is_present()) throw std::invalid_argument("the call has no " + std::string(name));
  return array;
}

int Call::Names::take(std::string_view name) {
  std::string_view rest = list;
  for (int index = 0; !rest.empty(); ++index) {
    if (pop_name(rest) != name) continue;
    read |= uint64_t{1} << index;
    return index;
  }
  return -1;
}

void Call::Names::expect_all_read() const {
  std::string_view rest = list;
  for (int index = 0; !rest.empty(); ++index) {
    const std::string_view name = pop_name(rest);
    if (!(read >> index & 1)) throw std::invalid_argument("this call takes no " + std::string(name));
  }
}

ffi::Error run_handler(Handler handler, Stream stream, ffi::RemainingArgs operands,
                       ffi::RemainingRets results, ffi::Dictionary attributes) {
  try {
    Call call(stream, operands, results, attributes);
    if (!stream.is_dry_run || is_new_on_device(call.attribute<int64_t>("fingerprint"))) handler(call);
  } catch (const std::exception& error) {
    // A call that fails its dry run fails again when it runs, and one in a branch may never do so.
    if (!stream.is_dry_run) return ffi::Error::Internal(std::string("jax_mla: ") + error.what());
  }
  return ffi::Error::Success();
}

}  // namespace jax_mla
