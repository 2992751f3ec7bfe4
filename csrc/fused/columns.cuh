// Reading and writing eight neighbouring columns, in f32 or in 16 bits.
#pragma once

#include "common/fragment.cuh"
#include "fused/params.h"

namespace jax_mla {

constexpr int kOctetColumns = 8;

struct alignas(16) Octet {
  float value[kOctetColumns];

  static __device__ Octet of(float4 low, float4 high) {
    return {{low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w}};
  }
};

__device__ inline Fragment load_vector(const void* source) {
  const uint4 words = __ldca(static_cast<const uint4*>(source));
  return {{words.x, words.y, words.z, words.w}};
}

template <class Element>
__device__ inline Octet widened(const Fragment& words) {
  Octet octet;
#pragma unroll
  for (int i = 0; i < 4; ++i) reinterpret_cast<float2*>(octet.value)[i] = unpack<Element>(words.word[i]);
  return octet;
}

template <class Element>
__device__ inline Fragment rounded(const Octet& octet) {
  return to_fragment<Element>(octet.value);
}

// As it is stored. Converting waits for the load, so that is put off until other loads have been issued.
struct StoredOctet {
  Fragment low, high;

  static __device__ StoredOctet load(const void* array, int64_t index, bool is_f32) {
    const auto* source = static_cast<const uint8_t*>(array) + index * (is_f32 ? 4 : 2);
    return {load_vector(source), is_f32 ? load_vector(source + sizeof(Fragment)) : Fragment{}};
  }

  __device__ const Octet& floats() const { return reinterpret_cast<const Octet&>(*this); }

  template <class Element>
  __device__ Octet values(bool is_f32) const {
    return is_f32 ? floats() : widened<Element>(low);
  }
};

// Adds up the terms in order, with `kTermsAtOnce` of them in flight.
template <class Element, int kTermsAtOnce>
__device__ inline Octet load_octet(const Columns& columns, int tokens, int token, int head, int column) {
  const int64_t index = columns.index(token, head, column);
  if (kTermsAtOnce == 1 || columns.terms == 1)
    return StoredOctet::load(columns.data, index, columns.is_f32).values<Element>(columns.is_f32);
  const int64_t term_stride = int64_t{tokens} * columns.width;
  Octet sum = {};
#pragma unroll 1
  for (int first = 0; first < columns.terms; first += kTermsAtOnce) {
    StoredOctet terms[kTermsAtOnce] = {};
#pragma unroll
    for (int i = 0; i < kTermsAtOnce; ++i) {
      if (first + i < columns.terms)
        terms[i] = StoredOctet::load(columns.data, index + (first + i) * term_stride, true);
    }
#pragma unroll
    for (const StoredOctet& term : terms) {
      const Octet values = term.floats();
#pragma unroll
      for (int i = 0; i < kOctetColumns; ++i) sum.value[i] += values.value[i];
    }
  }
  return sum;
}

}  // namespace jax_mla
