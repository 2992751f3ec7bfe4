// The queries' gradient in the fused backward pass.
//
// Each warpgroup computes a *part* of a tile's dQ: half of its columns, over the block's keys. The blocks
// that visit a tile have *turns* at it, in the order of their keys, and a counter says how many have had
// theirs. The first stores its part as f32 sums, and the next ones add to them. The last starts its product
// from the sums instead, and rounds the result. So nothing is cleared before the kernel, or rounded after it.
//
// If every block waits for its turn, the bits are repeatable. Otherwise only the last does, and the others
// wait for the first. Either way a block waits only for items that were claimed before its own.
//
// An *adder* warp for each warpgroup does the waiting, and hands the parts to TMA.
#pragma once

#include <cuda/atomic>

#include "common/wgmma.cuh"
#include "prefill/backward.cuh"
#include "prefill/sm90/loader.cuh"

namespace jax_mla::prefill::sm90 {

struct FusedProblem : BackwardProblem<MatrixReader> {
  Matrix dq;
  Fill dq_fills[2];
  int* counters;  // [launches, heads, tiles, warpgroup]
  const int* turns;
  int heads;
  bool in_order;

  template <class Shape>
  FusedProblem(Shape shape, const BackwardParams& params)
      : BackwardProblem(shape, params),
        dq(params.dq),
        dq_fills{zero_fill(dq.nope), zero_fill(dq.rope)},
        counters(params.dq_counters),
        turns(params.turns),
        heads(dq.nope.heads),
        in_order(params.deterministic) {}

  static size_t count_counters(const BackwardParams& params) {
    if (params.dq_sums == nullptr) return 0;
    return size_t{2} * (1 + params.needs_isolation) * params.q.nope.heads * SumTiles(params).tiles;
  }
};

// A block's turn at a tile. jax_mla/_prefill/cuda.py makes tables of these.
struct Turn {
  int code;  // Twice the number of earlier blocks, plus one for the last. Negative if it has nothing to add.

  __device__ bool adds() const { return code >= 0; }
  __device__ bool is_last() const { return adds() && code % 2 == 1; }
  __device__ int earlier() const { return code >> 1; }
};

// What a warpgroup and its adder share.
template <int kDim>
struct Handoff {
  // A part is staged in pieces of 32 columns, each [block of 8 columns, thread]. The sums have that order
  // too.
  static constexpr int kPieceVectors = 4 * kWarpgroupThreads, kPartPieces = kDim / 64;
  // With a dim of 192 there is no room for two parts. The warpgroups stage theirs alternately, and so can
  // take turns with the pieces that TMA reads first.
  static constexpr int kCommonPieces = kDim == 192 ? 2 : 0, kOwnPieces = kPartPieces - kCommonPieces;

  struct alignas(16) Plan {
    const float4* sums;  // To start from, or null.
    int first_row;       // In [tokens, heads].
    int rows;            // To round. Zero unless this is the last turn.
  };

  alignas(kSlabBytes) float4 pieces[kCommonPieces + 2 * kOwnPieces][kPieceVectors];
  Plan plans[2];
  // For each warpgroup: its plan is there and its own pieces are free; the other's part has left the common
  // pieces; it has staged or rounded its part.
  Barrier planned[2], has_room[2], staged[2];

  __device__ void init() {
    for (int warpgroup = 0; warpgroup < 2; ++warpgroup) {
      planned[warpgroup].init(1);
      has_room[warpgroup].init(1);
      staged[warpgroup].init(4);
    }
  }

  __device__ float4* piece(int warpgroup, int index) {
    return pieces[index + (index < kCommonPieces ? 0 : warpgroup * kOwnPieces)];
  }
};

// A warpgroup's part of dQ = dS^T K: the slab of its own number, and with a dim of 192, half of the last too.
template <class Element, int kDim>
class QueryPart {
  using Shared = Handoff<kDim>;
  static constexpr int kBlocks = kDim / 2 / 8;

 public:
  // `parity` is that of the number of parts so far.
  __device__ QueryPart(Shared& handoff, int warpgroup, int parity)
      : handoff(handoff), warpgroup(warpgroup), parity(parity) {}

  template <class Swap, class Keys>
  __device__ void multiply(const Swap& d_scores, const Keys& keys) {
    handoff.planned[warpgroup].wait(parity);
    const float4* const earlier = handoff.plans[warpgroup].sums;
    if (__any_sync(kAllLanes, earlier != nullptr)) [[unlikely]] {
#pragma unroll
      for (int block = 0; block < kBlocks; ++block) vector(block) = __ldcg(earlier + place(block));
    }
    const int to_last_half = (2 - warpgroup) * Keys::kSlabStride + warpgroup * kSlabBytes / 2;
    const auto left = summed_over_rows(d_scores.at(), 0);
    const auto right = summed_over_rows(keys.at(0, warpgroup), kBlocks > 8 ? to_last_half : 0);
    wgmma_begin(sums);
#pragma unroll
    for (int step = 0; step < Keys::kRows / 16; ++step)
      wgmma<Element>(sums, left + 16 * step * kSlabBytes, right + 16 * step * kSlabBytes);
    wgmma_commit();
    wgmma_wait(sums);
  }

  __device__ void hand_over(const FusedProblem& problem) {
    const int rows = warp_uniform(handoff.plans[warpgroup].rows);
    // The second warpgroup's part of a tile comes first.
    handoff.has_room[warpgroup].wait(parity ^ warpgroup);
    if (rows > 0) [[unlikely]] {
      round(problem, rows);
    } else {
#pragma unroll
      for (int block = 0; block < kBlocks; ++block)
        handoff.piece(warpgroup, block / 4)[place(block % 4)] = vector(block);
      fence_async_proxy();
    }
    handoff.staged[warpgroup].arrive_as_warp();
  }

 private:
  __device__ float4& vector(int block) { return reinterpret_cast<float4*>(sums)[block]; }
  static __device__ int place(int block) {
    return block * kWarpgroupThreads + thread_index() % kWarpgroupThreads;
  }

  __device__ void round(const FusedProblem& problem, int rows) {
    report_non_finite(problem.loads, sums);
    const int warp = thread_index() / kWarpThreads % 4, first_row = handoff.plans[warpgroup].first_row;
    const auto row = [&](int half) {
      const int in_tile = 16 * warp + 8 * half + lane_row();
      return in_tile < rows ? first_row + in_tile * problem.heads : -1;
    };
    auto& atom = reinterpret_cast<StagingAtom*>(handoff.piece(warpgroup, Shared::kPartPieces - 1))[warp];
    float whole_slabs[ceil_div(kBlocks, 8) * 32] = {};
#pragma unroll
    for (int i = 0; i < 4 * kBlocks; ++i) whole_slabs[i] = sums[i];
    store_rows<Element>(whole_slabs, {problem.scale, problem.scale}, {row(0), row(1)}, atom,
                        [&](int row, int slab, int vector, uint4 bytes) {
                          const int first = slab == 0 ? 64 * warpgroup : 128 + 32 * warpgroup;
                          store_vector(problem.dq, slab == 0 || vector < 4 ? row : -1, first + 8 * vector,
                                       bytes);
                        });
  }

  float sums[4 * kBlocks] = {};
  Shared& handoff;
  const int warpgroup, parity;
};

template <class Shape>
class Adder {
  using Shared = Handoff<Shape::kDim>;
  using Pipe = Pipeline<Shape>;
  using Counter = cuda::atomic_ref<int, cuda::thread_scope_device>;
  static constexpr int kPieceBytes = Shared::kPieceVectors * sizeof(float4);

 public:
  __device__ Adder(const FusedProblem& problem, Shared& handoff, int warpgroup)
      : problem(problem), handoff(handoff), warpgroup(warpgroup) {}

  __device__ void run(Pipe& pipe) {
    const Loads& loads = problem.loads;
    fill_gaps<false>(loads.schedule, problem.dq_fills, 2 * blockIdx.x + warpgroup, 2 * gridDim.x);
    for (int item = 0;; ++item) {
      pipe.own_full.wait(item & 1);
      const Work& work = pipe.work(item);
      if (warp_uniform(work.tiles) == 0) return;
      for_each_other_tile<Shape>(work, loads.group, [&](int first_row, int head, bool) {
        if (elect_one()) take_turn(work, first_row, head);
        __syncwarp();
        parity ^= 1;
      });
      if (elect_one()) count_pending();
    }
  }

 private:
  __device__ Turn turn_at(const Work& work, int first_row) const {
    const Schedule& schedule = problem.loads.schedule;
    const int own_tile = unsigned(work.first_row) / Shape::kOwnRows;
    if (problem.turns != nullptr) {
      const int64_t row = int64_t{work.sequence} * schedule.own_tiles + own_tile;
      return {__ldg(problem.turns + row * schedule.other_tiles + unsigned(first_row) / kSumRows)};
    }
    const MaskRule of_queries = {schedule.rule.after, schedule.rule.before, schedule.rule.chunk};
    const int last_row = min(first_row + kSumRows, work.other.length) - 1;
    if (last_row < 0) return {-1};
    const int begin = visible_from(work.other.position + first_row, of_queries).begin - work.own.position;
    const int end = visible_from(work.other.position + last_row, of_queries).end - work.own.position;
    const int first = max(begin, 0) / Shape::kOwnRows,
              last = (min(end, work.own.length) - 1) / Shape::kOwnRows;
    return {own_tile < first || own_tile > last ? -1 : 2 * (own_tile - first) + (own_tile == last)};
  }

  // The rest is run by one thread.
  __device__ void take_turn(const Work& work, int first_row, int head) {
    const Turn turn = turn_at(work, first_row);
    const int tile = SumTiles::first_tile(work.sequence, work.other.start) + unsigned(first_row) / kSumRows;
    const unsigned part = 2 * (unsigned(head) * problem.dq_sums.tiles + tile) + warpgroup;
    // The warpgroup need not wait for what follows, unless it is to read the sums.
    const bool resumes = turn.is_last() && turn.earlier() > 0;
    handoff.plans[warpgroup] = {resumes ? sums_of(part) : nullptr,
                                (work.other.start + first_row) * problem.heads + head,
                                turn.is_last() ? work.other.length - first_row : 0};
    handoff.planned[warpgroup].arrive_if(!resumes);
    if (turn.earlier() == 0) prefetch(work, first_row - kPrefetchTiles * kSumRows, head);
    count_pending();
    const int awaited = problem.in_order || resumes ? turn.earlier() : min(turn.earlier(), 1);
    while (awaited > 0 && counter_of(part).load(cuda::memory_order_acquire) < awaited) continue;
    handoff.planned[warpgroup].arrive_if(resumes);

    handoff.staged[warpgroup].wait(parity);
    const bool adds = turn.adds() && !turn.is_last();
    if (adds) {
      cuda::ptx::fence_proxy_async(cuda::ptx::space_global);
      if constexpr (Shared::kCommonPieces > 0) send<0, Shared::kCommonPieces>(part, awaited == 0);
      send<Shared::kCommonPieces, Shared::kOwnPieces>(part, awaited == 0);
      pending = part;
    }
    cute::tma_store_wait<1>();
    handoff.has_room[warpgroup ^ 1].arrive_if(true);
    cute::tma_store_wait<0>();
  }

  __device__ void prefetch(const Work& work, int first_row, int head) const {
    if (first_row < work.range.begin * kSumRows) return;
    if (warpgroup == 0) {
      problem.loads.other[0].template prefetch<Tile<kSumRows, Shape::kDim>>(work.other, first_row, head);
    } else {
      problem.loads.other[1].template prefetch<Tile<kSumRows, Shape::kDimV>>(work.other, first_row, head);
    }
  }

  template <int kFirst, int kCount>
  __device__ void send(unsigned part, bool is_first) const {
    float* const target = &sums_of(part)[kFirst * Shared::kPieceVectors].x;
    const float* const source = &handoff.piece(warpgroup, kFirst)->x;
    using namespace cuda::ptx;
    if (is_first) {
      cp_async_bulk(space_global, space_shared, target, source, kCount * kPieceBytes);
    } else {
      cp_reduce_async_bulk(space_global, space_shared, op_add, target, source, kCount * kPieceBytes);
    }
    cp_async_bulk_commit_group();
  }

  // Ends the last turn, once its part has arrived.
  __device__ void count_pending() {
    if (pending == kNone) return;
    cuda::ptx::cp_async_bulk_wait_group(cuda::ptx::n32_t<0>{});
    asm volatile("red.release.gpu.global.add.s32 [%0], 1;" ::"l"(address_of(pending)) : "memory");
    pending = kNone;
  }

  __device__ float4* sums_of(unsigned part) const {
    return problem.dq_sums.data + uint64_t{part} * (Shared::kPartPieces * Shared::kPieceVectors);
  }

  __device__ int* address_of(unsigned part) const {
    return problem.counters + uint64_t{2u * problem.loads.isolates} * problem.heads * problem.dq_sums.tiles +
           part;
  }

  __device__ Counter counter_of(unsigned part) const { return Counter(*address_of(part)); }

  static constexpr unsigned kNone = ~0u;
  const FusedProblem& problem;
  Shared& handoff;
  const int warpgroup;
  int parity = 0;
  unsigned pending = kNone;
};

}  // namespace jax_mla::prefill::sm90
