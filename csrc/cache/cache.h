// A paged cache and its formats. This is the kernels' one description of their layouts.
#pragma once

#include <cstdint>
#include <utility>

#include "common/host.h"

namespace jax_mla {

enum class Format { k16Bit, kFp8, kV32, kV32NoRope, kV4, kV41, kV41Fp4, kIndexFp8 };

constexpr std::pair<const char*, Format> kFormatNames[] = {{"bf16", Format::k16Bit},
                                                           {"fp16", Format::k16Bit},
                                                           {"bfloat16", Format::k16Bit},
                                                           {"float16", Format::k16Bit},
                                                           {"fp8", Format::kFp8},
                                                           {"v32", Format::kV32},
                                                           {"v32_no_rope", Format::kV32NoRope},
                                                           {"v4", Format::kV4},
                                                           {"v41", Format::kV41},
                                                           {"v41_fp4", Format::kV41Fp4},
                                                           {"index_fp8", Format::kIndexFp8}};

inline Format format_named(std::string_view name) {
  for (const auto& [candidate, format] : kFormatNames) {
    if (candidate == name) return format;
  }
  throw std::invalid_argument("the kernels have no format named " + std::string(name));
}

enum class ScaleType { kOneForAll, kF32, kE8m0, kE4m3 };

struct RowLayout {
  int code_bits;
  int coded_columns;  // Zero for all. Any others are bf16, at `tail_offset`.
  int group_columns;  // That share a scale.
  ScaleType scale_type;
  int scale_offset, tail_offset;
  int body_bytes;     // Zero for one a column.
  int trailer_bytes;  // The end of each row, stored apart, after the bodies of its page.
};

constexpr RowLayout layout_of(Format format) {
  using enum ScaleType;
  switch (format) {
    case Format::kV32:
      return {8, 512, 128, kF32, 512, 528, 656, 0};
    case Format::kV32NoRope:
      return {8, 512, 128, kF32, 512, 0, 528, 0};
    case Format::kV4:
      return {8, 448, 64, kE8m0, 576, 448, 576, 8};
    case Format::kV41:
      return {8, 512, 32, kE8m0, 512, 0, 528, 0};
    case Format::kV41Fp4:
      return {4, 512, 16, kE4m3, 256, 0, 288, 0};
    case Format::kIndexFp8:
      return {8, 128, 128, kF32, 128, 0, 128, 4};
    default:
      return {8, 0, 16, kOneForAll, 0, 0, 0, 0};
  }
}

constexpr int kLargestPackedRow = 656;

// A thread encodes or decodes this many columns at a time.
constexpr int kRunColumns = 16;

struct Cache {
  uint8_t* data;  // [pages, page_size, kv_heads, row_bytes]
  Format format;
  int pages, page_size, kv_heads, row_bytes;
  const float* scale;  // For kFp8; null for 1.
};

// Columns of 16-bit rows, which come in two arrays. Both widths are multiples of 16.
struct SplitRows {
  ElementType element;
  const void* nope;
  const void* rope;
  int count, nope_dim, dim;
};

// For quantised caches with one kv head. Null `slots` stand for 0, 1, 2 and so on.
void launch_write_rows(const Cache& cache, const SplitRows& rows, const int* slots, Stream stream);
// Gives bf16: zeros for slot -1, and NaN for any other outside the cache.
void launch_read_rows(const Cache& cache, const int* slots, int count, int dim, void* rows, Stream stream);

}  // namespace jax_mla
