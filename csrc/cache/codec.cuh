// Finds and decodes quantised rows, 16 columns at a time.
#pragma once

#include "cache/cache.h"
#include "common/divisor.h"
#include "common/fragment.cuh"

namespace jax_mla {

template <Format kValue>
using FormatConstant = std::integral_constant<Format, kValue>;

// Calls body(FormatConstant) for a quantised format whose rows are `kDim` wide once padded to whole slabs.
#pragma nv_exec_check_disable
template <int kDim, class Body>
__host__ __device__ inline void with_format(Format format, Body body) {
  if constexpr (kDim == 576) {
    if (format == Format::kV32) return body(FormatConstant<Format::kV32>{});
  } else if constexpr (kDim == 512) {
    if (format == Format::kV4) return body(FormatConstant<Format::kV4>{});
    if (format == Format::kV32NoRope) return body(FormatConstant<Format::kV32NoRope>{});
    if (format == Format::kV41) return body(FormatConstant<Format::kV41>{});
    if (format == Format::kV41Fp4) return body(FormatConstant<Format::kV41Fp4>{});
  }
  body(FormatConstant<Format::kFp8>{});
}

struct PagedCache : Cache {
  Divisor by_page_size;
  int slots, slot_bytes;

  explicit PagedCache(const Cache& cache)
      : Cache(cache), by_page_size(page_size), slots(pages * page_size), slot_bytes(kv_heads * row_bytes) {}

  __device__ float single_scale() const { return scale == nullptr ? 1.f : __ldg(scale); }

  template <Format kFormat>
  __device__ uint8_t* body(int slot, int kv_head) const {
    constexpr int kTrailer = layout_of(kFormat).trailer_bytes;
    uint8_t* row = data + int64_t{slot} * slot_bytes + kv_head * row_bytes;
    return kTrailer == 0 ? row : row - by_page_size.divide(slot).remainder * kTrailer;
  }

  template <Format kFormat>
  __device__ uint8_t* scales(int slot) const {
    constexpr RowLayout kLayout = layout_of(kFormat);
    if (kLayout.trailer_bytes == 0) return body<kFormat>(slot, 0) + kLayout.scale_offset;
    return data + int64_t{slot} * slot_bytes +
           int64_t{page_size - by_page_size.divide(slot).remainder} * kLayout.body_bytes;
  }
};

// Widens the low or the high two of four codes.
__device__ inline uint32_t e4m3_to_fp16(uint32_t codes, bool high = false) {
  uint16_t pairs[2];
  asm("mov.b32 {%0, %1}, %2;" : "=h"(pairs[0]), "=h"(pairs[1]) : "r"(codes));  // Free, unlike a shift.
  if constexpr (kCompilesForHopper) {
    const __half2_raw halves = __nv_cvt_fp8x2_to_halfraw2(pairs[high], __NV_E4M3);
    return reinterpret_cast<const uint32_t&>(halves);
  }
  // A code's bits, one place lower in an fp16, are 2 ** -8 of its value. Only NaN's carries into the bit
  // above.
  const uint32_t spread = __byte_perm(codes, 0, high ? 0x3424 : 0x1404), size = spread >> 1 & 0x3f803f80;
  const uint32_t bits = size | (spread & 0x80008000) | (size + 0x00800080 & 0x40004000);
  const __half2 values = __hmul2(reinterpret_cast<const __half2&>(bits), __float2half2_rn(256.f));
  return reinterpret_cast<const uint32_t&>(values);
}

// Saturates, since quantising can round a value that fp16 holds up to one that it does not.
template <class Element>
__device__ inline Fragment from_bf16(Fragment values) {
  if constexpr (std::is_same_v<Element, Fp16>) {
#pragma unroll
    for (uint32_t& word : values.word) {
      const float2 pair = unpack<Bf16>(word);
      asm("cvt.rn.satfinite.f16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(pair.y), "f"(pair.x));
    }
  }
  return values;
}

// The same for a row's bf16 tail, which can hold infinities. Those become NaN instead of saturating.
template <class Element>
__device__ inline Fragment from_tail(Fragment values) {
  if constexpr (std::is_same_v<Element, Fp16>) {
#pragma unroll
    for (uint32_t& word : values.word) {
      auto& pair = reinterpret_cast<__nv_bfloat162&>(word);
      pair = __hfma2(pair, __float2bfloat162_rn(0.f), pair);
    }
  }
  return from_bf16<Element>(values);
}

// Trailers leave rows aligned to only their own size.
template <Format kFormat, int kTrailer = layout_of(kFormat).trailer_bytes>
using AlignedWord =
    std::conditional_t<kTrailer == 0, uint4, std::conditional_t<kTrailer == 8, uint2, uint32_t>>;

// Reads 16 of the bf16 columns of a row in the cache, from `column` of them on.
template <Format kFormat>
__device__ inline void load_tail(Fragment (&halves)[2], const uint8_t* body, int column) {
  constexpr int kOffset = layout_of(kFormat).tail_offset;
  const auto* words = reinterpret_cast<const AlignedWord<kFormat>*>(body + kOffset + 2 * column);
#pragma unroll
  for (int i = 0; i < sizeof(halves) / sizeof(*words); ++i)
    reinterpret_cast<AlignedWord<kFormat>*>(halves)[i] = words[i];
}

// The codes and the scale of 16 columns.
template <Format kFormat>
struct CodedRun {
  static constexpr RowLayout kLayout = layout_of(kFormat);
  uint32_t codes[kLayout.code_bits / 2];
  uint32_t scale_bits;

  // `AlignedWord` is the widest type that the row's alignment allows.
  template <class AlignedWord>
  static __device__ CodedRun load(const uint8_t* body, const uint8_t* scales, unsigned column,
                                  float single_scale) {
    using Word = std::conditional_t<kLayout.code_bits == 4, uint2, AlignedWord>;
    CodedRun run;
#pragma unroll
    for (int i = 0; i < sizeof(codes) / sizeof(Word); ++i) {
      const Word word = reinterpret_cast<const Word*>(body + column * kLayout.code_bits / 8)[i];
      memcpy(run.codes + i * sizeof(Word) / 4, &word, sizeof(Word));
    }
    const unsigned group = column / kLayout.group_columns;
    run.scale_bits = kLayout.scale_type == ScaleType::kOneForAll ? __float_as_uint(single_scale)
                     : kLayout.scale_type == ScaleType::kF32
                         ? reinterpret_cast<const uint32_t*>(scales)[group]
                         : scales[group];
    return run;
  }

  __device__ float scale() const {
    if (kLayout.scale_type == ScaleType::kE8m0) return __uint_as_float(max(scale_bits << 23, 1u << 22));
    if (kLayout.scale_type == ScaleType::kE4m3) return unpack<Fp16>(e4m3_to_fp16(scale_bits)).x;
    return __uint_as_float(scale_bits);
  }

  // Eight of the columns as bf16, each product rounded once.
  __device__ Fragment decode(int half) const {
    Fragment values;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      uint32_t halves;
      float factor = scale();
      if constexpr (kLayout.code_bits == 8) {
        halves = e4m3_to_fp16(codes[2 * half + i / 2], i % 2);
      } else {
        // An e2m1 code in the low end of fp16's exponent is its value times 2 ** -14.
        const uint32_t nibbles = (codes[half] >> 8 * i & 0xff) * 0x1001;
        halves = (nibbles << 9 & 0x0e000e00) | (nibbles << 12 & 0x80008000);
        factor *= 0x1p14f;
      }
      const float2 pair = unpack<Fp16>(halves);
      values.word[i] = pack<Bf16>(pair.x * factor, pair.y * factor);
    }
    return values;
  }

  // Whether the codes are e4m3 without a NaN, and the scale is a bf16 below 256, as the writers' scales are.
  __device__ bool is_simple() const {
    uint32_t carries = 0;
#pragma unroll
    for (const uint32_t four : codes) carries |= (four & 0x7f7f7f7f) + 0x01010101;
    return (kLayout.code_bits == 8) & !(carries & 0x80808080) & !(__float_as_uint(scale()) & 0xffff) &
           (fabsf(scale()) < 256.f);
  }

  // The same result as decode if is_simple, in a third of the instructions where e4m3 has no conversion.
  __device__ Fragment decode_simple(int half) const {
    // A code's bits, four places lower in a bf16, are 2 ** -120 of its value.
    const __nv_bfloat162 factor = __float2bfloat162_rn(scale() * 0x1p120f);
    Fragment values;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      uint32_t extended;  // With the sign, which __byte_perm cannot do.
      asm("prmt.b32 %0, %1, 0, %2;"
          : "=r"(extended)
          : "r"(codes[(2 * half + i / 2) % std::size(codes)]), "r"(i % 2 ? 0xb3a2 : 0x9180));
      const uint32_t bits = extended << 4 & 0x87f087f0;
      const __nv_bfloat162 pair = __hmul2(reinterpret_cast<const __nv_bfloat162&>(bits), factor);
      values.word[i] = reinterpret_cast<const uint32_t&>(pair);
    }
    return values;
  }
};

}  // namespace jax_mla
