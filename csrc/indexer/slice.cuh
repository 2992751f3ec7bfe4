// Reads the scores for the top-k.
#pragma once

#include "common/host.h"

namespace jax_mla::indexer {

// The scores that a thread takes together: a sector of memory, and a byte of a bitmap.
constexpr int kRun = 8;

// A block's part of a row, which starts at a multiple of a sector. Its scores count from `begin` to `end`.
//
// Each pass starts with the runs that the last one ended on, so a short slice is read only once.
template <int kHeldRuns>
class Slice {
 public:
  __device__ Slice(const float* scores, int begin, int end) : scores(scores), begin(begin), end(end) {}

  __device__ void start_reading() {
    load();
    if (has_edge()) edge = __ldcg(scores + edge_index());
  }

  // Calls body(run, scores) for the runs that count whole.
  template <class Body>
  __device__ void for_each_run(Body body) {
#pragma unroll 1
    for (;; load()) {
#pragma unroll
      for (int i = 0; i < kHeldRuns; ++i) {
        if (own_run(i) < end / kRun) body(own_run(i), reinterpret_cast<const float (&)[kRun]>(held[i]));
      }
      const int next = first_held + step;
      if (next < begin / kRun || next >= end / kRun) break;
      first_held = next;
    }
    step = -step;
  }

  template <class Body>
  __device__ void for_each_score(Body body) {
    for_each_run([&](int, const float (&run)[kRun]) {
#pragma unroll
      for (const float score : run) body(score);
    });
    if (has_edge()) body(edge);
  }

  // The first threads take a score each of the partial runs at the two ends.
  __device__ int edge_index() const {
    return (threadIdx.x < kRun ? begin : end) / kRun * kRun + threadIdx.x % kRun;
  }

  __device__ bool has_edge() const {
    const bool is_partial = threadIdx.x < kRun ? begin % kRun != 0 : end / kRun * kRun >= begin;
    return threadIdx.x < 2 * kRun && is_partial && edge_index() >= begin && edge_index() < end;
  }

  float edge = 0.f;

 private:
  __device__ int own_run(int i) const { return first_held + i * blockDim.x + threadIdx.x; }

  __device__ void load() {
#pragma unroll
    for (int i = 0; i < kHeldRuns; ++i) {
      if (own_run(i) >= end / kRun) continue;
      const float4* source = reinterpret_cast<const float4*>(scores) + 2 * own_run(i);
      held[i][0] = __ldca(source);
      held[i][1] = __ldca(source + 1);
    }
  }

  const float* const scores;
  const int begin, end;
  int first_held = ceil_div(begin, kRun), step = kHeldRuns * blockDim.x;
  float4 held[kHeldRuns][2];
};

}  // namespace jax_mla::indexer
