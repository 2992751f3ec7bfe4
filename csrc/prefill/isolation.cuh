// Keeps a NaN or an infinity from the rows that tags or a mask hide it from.
//
// A weight of zero does not hide one, and such rows share tiles. Looking at every input would slow all calls,
// so a pass looks at its results instead. A second launch follows, which returns at once if they were finite.
// Otherwise it runs the pass again, and *isolates* each masked tile before it is used, and in the backward
// pass the own tile too. Finite rows get the same bits either way.
#pragma once

#include <cfloat>

#include "prefill/pass.cuh"

namespace jax_mla::prefill {

__device__ inline bool has_nothing_to_isolate(const PassParams& pass) {
  return pass.isolates && *pass.saw_non_finite == 0;
}

template <int kFloats>
__device__ inline void report_non_finite(const PassParams& pass, const float (&results)[kFloats]) {
  if (pass.saw_non_finite == nullptr) return;
  float zeros[4] = {};
#pragma unroll
  for (int i = 0; i < kFloats; ++i) zeros[i % 4] = fmaf(results[i], 0.f, zeros[i % 4]);
  if (isnan(zeros[0] + zeros[1] + zeros[2] + zeros[3])) *pass.saw_non_finite = 1;
}

// Zeroes a row's NaNs, and its values from 2 ** kExponent on, infinities included. Returns whether it had
// any.
template <class Element, int kExponent = 128, class TileType>
__device__ inline bool zero_from(TileType& tile, int row) {
  constexpr int kSignBit = 8 * sizeof(Element) - 1;
  constexpr uint32_t kOnes = sizeof(Element) == 1 ? 0x1010101 : 0x10001, kSigns = kOnes << kSignBit;
  constexpr uint32_t kLimitBits = std::is_same_v<Element, Bf16>   ? kExponent + 127 << 7
                                  : std::is_same_v<Element, Fp16> ? 0x7c00
                                                                  : 0x7f;
  uint32_t found = 0;
#pragma unroll 1
  for (unsigned i = 0; i < TileType::kSlabs * kWarpThreads; ++i) {
    // Each row starts in another bank.
    uint32_t& word = reinterpret_cast<uint32_t*>(tile.bytes + i / kWarpThreads * TileType::kSlabStride +
                                                 row * kSlabBytes)[(i + row) % kWarpThreads];
    const uint32_t carries = (word & ~kSigns) + (kSigns - kLimitBits * kOnes) & kSigns;
    word &= ~((carries >> kSignBit) * ((2u << kSignBit) - 1));
    found |= carries;
  }
  return found != 0;
}

// For the backward pass. Returns whether the row had anything wrong. If so, those that see it have had NaN in
// their statistics since the forward pass, or it has in its own.
template <class Element, class KeyWide, class ValueWide>
__device__ inline bool clean_row(KeyWide& keywide, ValueWide& valuewide, int row) {
  // dP is weighted after it is summed, so a value that can overflow it is as bad as an infinity.
  return zero_from<Element>(keywide, row) | zero_from<Element, 100>(valuewide, row);
}

// Moves what is wrong with a streamed row out of the products and into its logits, where the mask can hide
// it.
template <class Shape, class KeyWide, class ValueWide>
__device__ inline void isolate_row(KeyWide& keywide, ValueWide& valuewide, TileInfo<Shape>& info, int row) {
  using Element = typename Shape::Element;
  if constexpr (!Shape::kIsBackward) {
    constexpr uint16_t kNan = 0x7fff;  // In every type.
    if (zero_from<Element>(valuewide, row))
      reinterpret_cast<uint16_t&>(keywide.bytes[row * kSlabBytes]) = kNan;
  } else {
    const bool found = clean_row<Element>(keywide, valuewide, row);
    if constexpr (!Shape::kOwnsQueries) {
      float &log2_sum_exp = info.statistics[0][row], &delta = info.statistics[1][row];
      if (found | !isfinite(log2_sum_exp) | !isfinite(delta)) {
        // The keys that this query sees get infinite weights, which meet zeros in every gradient.
        log2_sum_exp = -FLT_MAX;
        delta = 0.f;
#pragma unroll 1
        for (int i = 0; i < ValueWide::kSlabs * kSlabVectors; ++i) {
          const int offset = i / kSlabVectors * ValueWide::kSlabStride + row * kSlabBytes;
          reinterpret_cast<uint4*>(valuewide.bytes + offset)[i % kSlabVectors] = {};
        }
      }
    }
  }
}

}  // namespace jax_mla::prefill
