// Normalises, rotates and stores rows. A thread takes eight columns, and a block as many whole rows as fit.
#pragma once

#include <bit>

#include "cache/encode.cuh"
#include "fused/columns.cuh"
#include "fused/heuristics.h"
#include "fused/pool.cuh"

namespace jax_mla {

// A projection, and how its blocks divide it.
struct Job : Projection {
  PagedCache paged{cache};
  Divisor by_heads{1}, by_row_threads{1};
  int rows_per_block = 0;
  Share share = {};  // With `k_up`.
  Divisor by_rank_groups{1};

  __host__ __device__ int dim() const { return first.dim + second.dim; }
};

// Rows never straddle a warp unless they fill whole ones, and a scale's threads lie within 8.
inline int threads_per_row(int dim) {
  const int octets = dim / kOctetColumns;
  return octets > kWarpThreads ? ceil_div(octets, kWarpThreads) * kWarpThreads
                               : std::bit_ceil<unsigned>(std::max(octets, 8));
}

struct RowScratch {
  Octet columns[kFusedThreads];
  Fragment rounded[kFusedThreads];
  float warp_sums[2][kFusedThreads / kWarpThreads];
};

// The sum over a row's threads. The whole block calls this.
__device__ inline float sum_of_row(float value, int row_threads, int first_thread, float* warp_sums) {
#pragma unroll
  for (int distance = 1; distance < kWarpThreads; distance *= 2) {
    const float other = __shfl_xor_sync(kAllLanes, value, distance);
    value += select(distance < row_threads, other, 0.f);
  }
  if (row_threads <= kWarpThreads) return value;
  warp_sums[threadIdx.x / kWarpThreads] = value;
  __syncthreads();
  float sum = 0.f;
#pragma unroll
  for (int warp = 0; warp < kFusedThreads / kWarpThreads; ++warp) {
    sum += static_cast<unsigned>(warp * kWarpThreads - first_thread) < row_threads ? warp_sums[warp] : 0.f;
  }
  return sum;
}

// A thread's four pairs of neighbours, or its eight members of pairs that lie in two halves.
struct Turn {
  StoredOctet cos, sin;
  int pair;
  bool is_second;

  __device__ void load(const Rotation& rotation, int token, int column) {
    const bool by_halves = rotation.pairing != Rotation::kInterleaved;
    is_second = column >= rotation.pairs;
    pair = by_halves ? column - is_second * rotation.pairs : column / 2;
    const int64_t index = int64_t{token} * rotation.pairs + pair;
    cos.low = load_vector(rotation.cos + index), sin.low = load_vector(rotation.sin + index);
    if (by_halves)
      cos.high = load_vector(rotation.cos + index + 4), sin.high = load_vector(rotation.sin + index + 4);
  }

  // `rope` holds the row's columns that rotate.
  __device__ Octet apply(const Rotation& rotation, const Octet& own, const Octet* rope) const {
    const Octet c = cos.floats(), s = sin.floats();
    Octet turned;
    if (rotation.pairing == Rotation::kInterleaved) {
#pragma unroll
      for (int i = 0; i < kOctetColumns; i += 2) {
        turned.value[i] = own.value[i] * c.value[i / 2] - own.value[i + 1] * s.value[i / 2];
        turned.value[i + 1] = own.value[i + 1] * c.value[i / 2] + own.value[i] * s.value[i / 2];
      }
      return turned;
    }
    const bool are_neighbours = rotation.pairing == Rotation::kDeinterleaved;
    const int octet = pair / kOctetColumns;
    const Octet both[2] = {rope[are_neighbours ? 2 * octet : octet],
                           rope[are_neighbours ? 2 * octet + 1 : octet + rotation.pairs / kOctetColumns]};
#pragma unroll
    for (int i = 0; i < kOctetColumns; ++i) {
      const float a = are_neighbours ? both[i / 4].value[2 * i % 8] : both[0].value[i];
      const float b = are_neighbours ? both[i / 4].value[2 * i % 8 + 1] : both[1].value[i];
      turned.value[i] = (is_second ? b : a) * c.value[i] + (is_second ? a : -b) * s.value[i];
    }
    return turned;
  }
};

template <class Element, int kTermsAtOnce, bool kPools>
__device__ inline void finish_rows(const Job& job, int block, RowScratch& scratch) {
  __shared__ PartialMean partial_means[kPools ? kFusedThreads : 1];
  const auto [row_in_block, thread] = job.by_row_threads.divide(threadIdx.x);
  const int row = block * job.rows_per_block + row_in_block, column = thread * kOctetColumns;
  const auto [token, head] = job.by_heads.divide(row);
  const bool has_row = row_in_block < job.rows_per_block && token < job.tokens;
  const bool exists = has_row && column < job.dim(), in_first = column < job.first.dim;
  const int first_thread = threadIdx.x - thread;
  const Norm& norm = job.norm;
  const Rotation& rotation = job.rotation;

  // Everything is requested before anything is used, so a block waits for memory once.
  const int slot = !has_row ? -1 : job.slots == nullptr ? token : __ldca(job.slots + token);
  StoredOctet weight = {}, bias = {};
  if (in_first && norm.weight != nullptr) weight = StoredOctet::load(norm.weight, column, norm.is_f32);
  if (in_first && norm.bias != nullptr) bias = StoredOctet::load(norm.bias, column, norm.is_f32);
  const bool turns = has_row && static_cast<unsigned>(column - rotation.start) < 2 * rotation.pairs;
  Turn turn = {};
  if (turns) turn.load(rotation, token, column - rotation.start);
  Octet own = {};
  if (kPools && job.pooling.members != nullptr) {
    own = pool_octet(job.first, job.pooling, block, row_in_block, job.by_row_threads.value, column,
                     partial_means);
  } else if (exists) {
    own = load_octet<Element, kTermsAtOnce>(in_first ? job.first : job.second, job.tokens, token, head,
                                            in_first ? column : column - job.first.dim);
  }

  if (norm.kind != Norm::kNone) {
    const float share = __frcp_rn(job.first.dim);
    const auto mean_of = [&](float* warp_sums, auto term) {
      float sum = 0.f;
#pragma unroll
      for (const float value : own.value) sum += term(value);
      return share * sum_of_row(in_first ? sum : 0.f, job.by_row_threads.value, first_thread, warp_sums);
    };
    const float mean =
        norm.kind == Norm::kCentred ? mean_of(scratch.warp_sums[0], [](float x) { return x; }) : 0.f;
    const float variance = mean_of(scratch.warp_sums[1], [&](float x) { return (x - mean) * (x - mean); });
    const float factor = rsqrtf(variance + norm.epsilon);
    const Octet weights = weight.values<Element>(norm.is_f32), biases = bias.values<Element>(norm.is_f32);
    if (in_first) {
#pragma unroll
      for (int i = 0; i < kOctetColumns; ++i) {
        const float scale = norm.weight == nullptr ? factor : factor * weights.value[i];
        own.value[i] = ((own.value[i] - mean) * scale + biases.value[i]) * norm.gain;
      }
    }
  }

  if (rotation.pairs > 0 && rotation.pairing != Rotation::kInterleaved) {
    scratch.columns[threadIdx.x] = own;
    __syncthreads();
  }
  if (turns) own = turn.apply(rotation, own, scratch.columns + first_thread + rotation.start / kOctetColumns);

  if (job.cache.format == Format::k16Bit) {
    if (!exists || static_cast<unsigned>(slot) >= job.paged.slots) return;
    uint8_t* const target = job.cache.data + (int64_t{slot} * job.heads + head) * job.cache.row_bytes;
    if (job.gives_f32) {
      reinterpret_cast<Octet*>(target)[thread] = own;
    } else {
      reinterpret_cast<Fragment*>(target)[thread] = rounded<Element>(own);
    }
    return;
  }

  // The first half of a row's threads quantise it.
  scratch.rounded[threadIdx.x] = rounded<Element>(own);
  __syncthreads();
  const bool has_run = has_row && thread * kRunColumns < job.dim();
  Octet run[2] = {};
  if (has_run) {
    run[0] = widened<Element>(scratch.rounded[first_thread + 2 * thread]);
    run[1] = widened<Element>(scratch.rounded[first_thread + 2 * thread + 1]);
  }
  if (!__any_sync(kAllLanes, has_run)) return;
  with_any_format(job.cache.format, [&](auto format) {
    write_run<format.value>(job.paged, has_run ? slot : -1, thread * kRunColumns,
                            reinterpret_cast<const float (&)[kRunColumns]>(run));
  });
}

}  // namespace jax_mla
