// Lets each operation add itself to the Python module, so that a build may leave some out.
#pragma once

#include <nanobind/nanobind.h>

#include <vector>

namespace jax_mla {

namespace nb = nanobind;

// Each ffi.cc has one at namespace scope. Besides its handlers, it puts under `limits` whatever Python holds
// too, for a test to compare.
struct Exports {
  using Define = void (*)(nb::module_&);

  explicit Exports(Define define) { all().push_back(define); }

  static std::vector<Define>& all() {
    static std::vector<Define> defines;
    return defines;
  }
};

}  // namespace jax_mla
