// The steps between a layer's products and its attention.
#pragma once

#include <span>

#include "cache/cache.h"

namespace jax_mla {

constexpr int kMostProjections = 6;  // In one launch.
constexpr int kWidestRow = 2048;
constexpr int kWidestAbsorbed = 192;  // Of a query's nope part.
constexpr int kLargestRank = 512;     // Of the values that are expanded.

using Bytes = std::span<const uint8_t>;

// Columns of a product. They are the sum of `terms` arrays `[tokens, width]`, and start at `data` in the
// first.
struct Columns {
  const void* data;
  bool is_f32;  // Or of the call's 16-bit type, and then there is one term.
  int terms, width;
  int dim;  // Of each head.

  constexpr int64_t index(int token, int head, int column) const {
    return int64_t{token} * width + head * dim + column;
  }
};

// With `members`, a projection's columns are those of an f32 state `[rows, series, values and gates]`.
struct Pooling {
  const int* members;  // [tokens, series, ratio]
  const float* bias;   // [ratio, series, dim]
  int rows, ratio, series;
};

struct Norm {
  enum Kind { kNone, kRms, kCentred } kind;
  const void* weight;  // Either may be null.
  const void* bias;
  bool is_f32;
  float epsilon, gain;
};

struct Rotation {
  // The last takes neighbours as pairs, and puts all their first members first.
  enum Pairing { kHalves, kInterleaved, kDeinterleaved } pairing;
  const float* cos;  // [tokens, pairs]
  const float* sin;
  int start, pairs;
};

// A row is `first` and then `second`. The norm covers the first.
struct Projection {
  int tokens, heads;
  Columns first, second;
  Pooling pooling;
  Norm norm;
  Rotation rotation;
  const void* k_up;  // [rank, heads, dim]. With it, there is no other step.
  int rank;
  // With slots, the result is `cache`. Without, only its `data` and `row_bytes` count.
  const int* slots;
  Cache cache = {.page_size = 1};
  bool gives_f32;
};

void launch_finish_projections(std::span<Projection> projections, Bytes to_prefetch, ElementType element,
                               Stream stream);

struct Expansion {
  const void* latents;  // [tokens, heads, rank]
  const void* v_up;     // [rank, heads, dim]
  void* values;         // [tokens, heads, dim]
  int tokens, heads, rank, dim;
};

void launch_expand_values(const Expansion& expansion, Bytes to_prefetch, ElementType element, Stream stream);

}  // namespace jax_mla
