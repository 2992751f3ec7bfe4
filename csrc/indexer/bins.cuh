// The two ways in which the top-k divides scores into bins. In both, bin 0 has the largest.
#pragma once

#include "common/warp.cuh"

namespace jax_mla::indexer {

// There is one more bin than that.
constexpr int kBinBits = 9, kLastBin = 1 << kBinBits;

// Orders like the score. The sum makes -0 equal to 0, and every NaN the same one, above infinity.
__device__ inline uint32_t key_of(float score) {
  const int bits = __float_as_int(__fadd_rn(score, 0.f));
  return bits ^ (bits >> 31 | 0x80000000);
}

__device__ inline float score_of(uint32_t key) { return __uint_as_float(key >> 31 ? key << 1 >> 1 : ~key); }

// A score's key is above `key` unless the score is at most this. That fails only for the key of NaN itself.
__device__ inline float bound_of(uint32_t key) {
  return score_of(min(key - (key == key_of(0.f) - 1), key_of(INFINITY)));
}

// The keys from `highest - span` to `highest`, in bins of equally many keys. The highest has a bin to itself,
// since it is a round number such as 0, at which many scores may be tied.
struct KeyRange {
  uint32_t highest, span;

  __device__ bool contains(uint32_t key) const { return highest - key <= span; }
  __device__ int bin_of(uint32_t key) const {
    return key == highest ? 0 : (highest - key - 1 >> shift()) + 1;
  }

  __device__ KeyRange keys_in(uint32_t bin) const {
    if (bin == 0) return {highest, 0};
    const uint32_t skipped = (bin - 1 << shift()) + 1;
    return {highest - skipped, min(span - skipped, (1u << shift()) - 1)};
  }

 private:
  __device__ int shift() const { return max(32 - kBinBits - __clz(span), 0); }
};

// Bins of equal width, from about `low` to at least `high`. The first and the last take all scores beyond.
//
// The width is a power of two and the edges are multiples of it, so that a score's bin is found without any
// error, and each bin is exactly a range of keys.
class EvenBins {
 public:
  __device__ EvenBins(float low, float high) {
    constexpr float kHuge = 0x1p120f, kTiny = 0x1p-100f;
    low = fmaxf(fminf(low, kHuge), -kHuge);
    high = fmaxf(fminf(high, kHuge), -kHuge);
    // An edge, counted in widths, must fit a float's mantissa.
    const float least = fmaxf(fmaxf(high - low, fabsf(low) * 0x1p-13f), kTiny);
    const int exponent = (__float_as_int(least) >> 23) + 1;
    width = __int_as_float(exponent << 23) * (1.f / kLastBin);
    slope = -__int_as_float(254 - exponent << 23);
    offset = floorf(low * -slope * kLastBin) * (1.f / kLastBin) + 1.f;
  }

  __device__ int bin_of(float score) const {
    float share;  // From 0 to 1, and 0 for NaN.
    asm("fma.rm.sat.f32 %0, %1, %2, %3;" : "=f"(share) : "f"(score), "f"(slope), "f"(offset));
    // A subnormal float has the bits of the integer that it is a multiple of.
    return __float_as_int(__fmul_rd(share, __int_as_float(kLastBin)));
  }

  __device__ KeyRange keys_in(int bin) const {
    const auto top_of = [&](int bin) { return key_of((offset * kLastBin - bin) * width); };
    const uint32_t highest = bin == 0 ? ~0u : top_of(bin), lowest = bin == kLastBin ? 0 : top_of(bin + 1) + 1;
    return {highest, highest - lowest};
  }

 private:
  float width, slope, offset;
};

}  // namespace jax_mla::indexer
