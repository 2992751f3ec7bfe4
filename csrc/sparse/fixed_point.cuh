// Repeatable sums of the rows' gradients. Integer additions commute, so a span's terms are added as int32.
//
// Each row has a unit of its own, from a bound on its sum that the first kernel adds up. That sum must be
// repeatable too, and has f32's range. So a term goes to one of 8 integers, chosen by its exponent.
#pragma once

#include <cstdint>

#include "common/host.h"

namespace jax_mla::sparse {

struct alignas(16) RowBound {
  static constexpr int kBins = 8, kBinExponents = 256 / kBins, kFractionBits = 4;
  unsigned long long bins[kBins];

  // `term` is not negative. It is rounded up. If it is not finite, neither is the total.
  __device__ void add(float term) {
    constexpr int kDropped = 23 - kFractionBits;
    const uint32_t bits = min(__float_as_uint(term), 0x7f800000u), exponent = bits >> 23;
    const unsigned long long mantissa = (bits >> kDropped) % (1 << kFractionBits) + (1 << kFractionBits) + 1;
    if (bits != 0) atomicAdd(bins + exponent / kBinExponents, mantissa << exponent % kBinExponents);
  }

  __device__ float total() const {
    double sum = 0;
    for (int bin = 0; bin < kBins; ++bin)
      sum += ldexp(double(bins[bin]), bin * kBinExponents - 127 - kFractionBits);
    return __double2float_ru(sum);
  }
};

struct FixedPointSums {
  RowBound* bounds;  // [rows]
  float* scales;  // [rows]: from a value to its integer. Infinite if a row has no terms, and NaN if it is not
                  // finite.
  int64_t* pairs;  // [rows, dim / 2]. The widest integer addition has 64 bits, so two sums share one.
};

__device__ inline int64_t to_fixed_pair(float low, float high, float scale) {
  return (int64_t{__float2int_rn(high * scale)} << 32) + __float2int_rn(low * scale);
}

__device__ inline float2 from_fixed_pair(int64_t pair, float scale) {
  const int low = static_cast<int>(pair);
  return {low / scale, static_cast<int>(pair - low >> 32) / scale};
}

// Turns the bounds into scales, and clears them.
void launch_choose_scales(const FixedPointSums& fixed, int rows, Stream stream);
// Adds the integers to `sums`, and clears them.
void launch_fold(const FixedPointSums& fixed, float* sums, int rows, int dim, Stream stream);

}  // namespace jax_mla::sparse
