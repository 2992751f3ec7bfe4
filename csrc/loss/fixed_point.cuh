// Repeatable sums of the keys' gradients. Integer additions commute, so their order does not matter.
//
// 32 bits cost the atomics no more than f32 does, and are enough if each key has a unit of its own. That
// comes from a bound on its sum, which must itself be repeatable: the largest term first, and then an integer
// sum of all terms as shares of that.
#pragma once

#include "loss/pairs.cuh"

namespace jax_mla::loss {

constexpr float kShareSteps = 0x1p24f, kSmallestTerm = 0x1p-90f;
constexpr int kFixedThreads = 256;

// What 1 stands for in a key's sums. Half of their range is left for rounding errors.
__device__ inline float unit_of(const KeyBound& bound) {
  return fmaxf(bound.largest, kSmallestTerm) * (max(bound.shares, 1ull) / kShareSteps * 0x1p-30f);
}

// Adds two integers at once. A borrow from the second is undone when they are read.
__device__ inline void add_fixed(int64_t* target, float first, float second) {
  const int64_t both = (int64_t{__float2int_rn(second)} << 32) + __float2int_rn(first);
  asm volatile("red.global.add.u64 [%0], %1;" ::"l"(target), "l"(both));
}

// Where four neighbouring columns of a key go. The second two are 8 words on, which lets lanes add side by
// side.
__device__ inline int64_t* fixed_sums_of(const GradientParams& params, int64_t key, int four) {
  return params.fixed_sums + key * (kIndexDim / 2) + four / 8 * 16 + four % 8;
}

template <class Element>
__global__ void __launch_bounds__(kFixedThreads)
    bound_kernel(const GradientParams params, bool knows_largest) {
  const Pair pair(params);
  const float* const sizes = params.query_sizes + pair.first_token;
  const float2 size = {sizes[0] / kGradientGain, sizes[pair.members - 1] / kGradientGain};
  for (int place = threadIdx.x; place < pair.count; place += kFixedThreads) {
    const Entry entries[2] = {pair.entry(place, 0), pair.entry(place, 1)};
    if (entries[0].key < 0) continue;
    const auto gradient = [&](int member) {
      return Pair::has(entries[member], member) ? *pair.gradient_of(entries[member], member) : 0.f;
    };
    const float2 gradients = unpack<Element>(pack_gradients<Element>(gradient(0), gradient(1)));
    const float term = fabsf(fabsf(gradients.x) * size.x + fabsf(gradients.y) * size.y);
    KeyBound& bound = params.bounds[pair.key_of(entries[0])];
    if (knows_largest) {
      atomicAdd(&bound.shares, __float2uint_ru(term / fmaxf(bound.largest, kSmallestTerm) * kShareSteps));
    } else {
      atomicMax(reinterpret_cast<unsigned*>(&bound.largest), __float_as_uint(term));  // NaN ranks highest.
    }
  }
}

// A warp turns one key's integers into its `dk`.
static __global__ void __launch_bounds__(kFixedThreads) unfix_kernel(const GradientParams params) {
  const int64_t key = int64_t{blockIdx.x} * (kFixedThreads / kWarpThreads) + warp_index();
  if (key >= int64_t{params.batch} * params.kv_len) return;
  const KeyBound bound = params.bounds[key];
  const float unit = isfinite(bound.largest) ? unit_of(bound) : NAN;
  float2* const dk = reinterpret_cast<float2*>(params.dk + key * kIndexDim) + 2 * lane_index();
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int64_t both = fixed_sums_of(params, key, lane_index())[8 * half];
    const int first = static_cast<int>(both), second = (both - first) >> 32;
    dk[half] = {first * unit, second * unit};
  }
}

}  // namespace jax_mla::loss
