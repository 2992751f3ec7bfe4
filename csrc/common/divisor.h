#pragma once

#include <bit>
#include <cstdint>

namespace jax_mla {

// Divides numbers below 2^31 by a multiplication and a shift (Granlund and Montgomery). Unlike
// cutlass::FastDivmod it has no special case for 1, whose test costs a lone warp some 80 cycles.
struct Divisor {
  int value;
  uint32_t shift, multiplier;

  explicit Divisor(int value)
      : value(value),
        shift(std::bit_width(static_cast<uint32_t>(value - 1))),
        multiplier((((uint64_t{1} << shift) - value) << 32) / value + 1) {}

  struct Result {
    int quotient, remainder;
  };

  __device__ Result divide(int dividend) const {
    const int quotient = (__umulhi(dividend, multiplier) + dividend) >> shift;
    return {quotient, dividend - quotient * value};
  }
};

}  // namespace jax_mla
