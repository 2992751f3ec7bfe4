// Quantises rows and writes them into a cache, 16 columns at a time.
#pragma once

#include "cache/codec.cuh"

namespace jax_mla {

// The smallest power of two, from 2 ** -13 up, that brings `largest` within 448.
__device__ inline uint32_t power_of_two_scale(float largest) {
  return max((__float_as_int(largest) + 0x1fffff & 0x7f800000) - (8 << 23), 114 << 23);
}

__device__ inline uint32_t to_e4m3(float low, float high) {
  return __nv_cvt_float2_to_fp8x2({low, high}, __NV_SATFINITE, __NV_E4M3);
}

// Rounds a 16-bit value over its scale to the nearest code, and ties to the even one.
__device__ inline uint32_t to_e2m1(float value, float inverse_scale) {
  // The reciprocal misses a tie by far less than any other 16-bit value does, and this sum rounds that away.
  const float size = fminf(fmaf(fabsf(value), inverse_scale, 256.f) - 256.f, 6.f);
  // At the bottom of f32's range, the code is the exponent's low two bits and the mantissa's top one.
  const uint32_t bits = __float_as_uint(size * 0x1p-126f);
  return (bits + 0x1fffff + (bits >> 22 & 1)) >> 22 | (__float_as_uint(value) >> 28 & 8);
}

// All lanes of a warp call this, since neighbours share a scale.
template <Format kFormat>
__device__ CodedRun<kFormat> encode(const float (&given)[kRunColumns], float single_scale) {
  constexpr RowLayout kLayout = layout_of(kFormat);
  float values[kRunColumns];
  float largest = 0.f;
  bool has_nan = false;
#pragma unroll
  for (int i = 0; i < kRunColumns; ++i) {
    // No code stands for an infinity, and the largest one would hide an overflow. This makes it NaN.
    values[i] = fmaf(given[i], 0.f, given[i]);
    largest = fmaxf(largest, fabsf(values[i]));
    has_nan |= isnan(values[i]);
  }
#pragma unroll
  for (int lanes = 1; lanes < kLayout.group_columns / kRunColumns; lanes *= 2) {
    largest = fmaxf(largest, __shfl_xor_sync(kAllLanes, largest, lanes));
  }

  CodedRun<kFormat> run = {};
  if constexpr (kLayout.code_bits == 4) {
    run.scale_bits = max(to_e4m3(largest * (1.f / 6), 0.f), 1u);
    const float inverse = __fdividef(1.f, run.scale());
#pragma unroll
    for (int i = 0; i < kRunColumns; ++i) run.codes[i / 8] |= to_e2m1(values[i], inverse) << i % 8 * 4;
    if (has_nan) run.scale_bits = 0x7f;  // e2m1 has no code for it.
  } else {
    constexpr bool kSingle = kLayout.scale_type == ScaleType::kOneForAll;
    const uint32_t scale = power_of_two_scale(largest);
    run.scale_bits = kLayout.scale_type == ScaleType::kE8m0 ? scale >> 23 : scale;
    const float inverse = kSingle ? 1.f / single_scale : __uint_as_float((254u << 23) - scale);
#pragma unroll
    for (int i = 0; i < kRunColumns; i += 2)
      run.codes[i / 4] |= to_e4m3(values[i] * inverse, values[i + 1] * inverse) << i % 4 * 8;
  }
  return run;
}

template <class Word, int kWords>
__device__ void store_words(uint8_t* target, const uint32_t (&words)[kWords]) {
#pragma unroll
  for (int i = 0; i < sizeof(words) / sizeof(Word); ++i) {
    Word word;
    memcpy(&word, words + i * sizeof(Word) / 4, sizeof(Word));
    reinterpret_cast<Word*>(target)[i] = word;
  }
}

// All lanes of a warp call this too. Those with nothing to write pass a slot outside the cache.
template <Format kFormat>
__device__ void write_run(const PagedCache& cache, int slot, int column, const float (&values)[kRunColumns]) {
  constexpr RowLayout kLayout = layout_of(kFormat);
  const CodedRun<kFormat> run = encode<kFormat>(values, cache.single_scale());
  if (static_cast<unsigned>(slot) >= cache.slots) return;

  uint8_t* const body = cache.body<kFormat>(slot, 0);
  uint8_t* const scales = cache.scales<kFormat>(slot);
  const bool leads_group = column % kLayout.group_columns == 0;
  if (kLayout.coded_columns > 0 && column >= kLayout.coded_columns) {
    uint32_t tail[kRunColumns / 2];
#pragma unroll
    for (int i = 0; i < kRunColumns / 2; ++i) tail[i] = pack<Bf16>(values[2 * i], values[2 * i + 1]);
    store_words<AlignedWord<kFormat>>(body + kLayout.tail_offset + 2 * (column - kLayout.coded_columns),
                                      tail);
    if (kLayout.trailer_bytes > 0 && leads_group)
      scales[column / kLayout.group_columns] = 0;  // The spare byte.
    return;
  }
  store_words<std::conditional_t<kLayout.code_bits == 4, uint2, AlignedWord<kFormat>>>(
      body + column * kLayout.code_bits / 8, run.codes);
  if (kLayout.scale_type == ScaleType::kOneForAll || !leads_group) return;
  if (kLayout.scale_type == ScaleType::kF32) {
    reinterpret_cast<uint32_t*>(scales)[column / kLayout.group_columns] = run.scale_bits;
  } else {
    scales[column / kLayout.group_columns] = run.scale_bits;
  }
}

#pragma nv_exec_check_disable
template <class Body>
__host__ __device__ void with_any_format(Format format, Body body) {
  if (format == Format::kIndexFp8) return body(FormatConstant<Format::kIndexFp8>{});
  format == Format::kV32 ? with_format<576>(format, body) : with_format<512>(format, body);
}

}  // namespace jax_mla
