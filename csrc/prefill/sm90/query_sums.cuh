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
  // With a dim of 192 there is no room for the third, which the warpgroup adds from its registers.
  static constexpr int kStagedPieces = 2;

  struct alignas(16) Plan {
    float4* sums;   // Null if there are none to add to, or to start from.
    int first_row;  // In [tokens, heads].
    int rows;       // To round. Zero unless this is the last turn, or -1 for the first.
  };

  alignas(kSlabBytes) float4 pieces[2][kStagedPieces * kPieceVectors];
  Plan plans[2];
  // For each warpgroup: its plan is there; its last part has left, and the other has staged its own; its turn
  // has come; it has staged or rounded its part.
  Barrier planned[2], has_room[2], has_turn[2], staged[2];

  __device__ void init() {
    for (int warpgroup = 0; warpgroup < 2; ++warpgroup) {
      planned[warpgroup].init(1);
      has_room[warpgroup].init(2);
      has_turn[warpgroup].init(1);
      staged[warpgroup].init(4);
    }
  }

  __device__ void publish_if(bool condition, int warpgroup) {
    fence_async_proxy();
    __syncwarp();
    staged[warpgroup].arrive_if(condition && lane_index() == 0);
  }
};

// A warpgroup's part of dQ = dS^T K: the slab of its own number, and with a dim of 192, half of the last too.
template <class Element, int kDim>
class QueryPart {
  using Shared = Handoff<kDim>;
  static constexpr int kBlocks = kDim / 2 / 8, kStagedBlocks = 4 * Shared::kStagedPieces;
  using Sums = float[4 * kBlocks];

 public:
  // `parity` is that of the number of parts so far.
  __device__ QueryPart(Shared& handoff, int warpgroup, int parity)
      : handoff(handoff), warpgroup(warpgroup), parity(parity) {}

  __device__ void await_plan() {
    handoff.planned[warpgroup].wait(parity);
    rows = warp_uniform(handoff.plans[warpgroup].rows);
  }

  // Stages or rounds the part, and calls `after_product` on the way. `publish_if` must follow.
  template <class Swap, class Keys, class Callback>
  __device__ void compute(const FusedProblem& problem, const Swap& d_scores, const Keys& keys,
                          Callback after_product) {
    const auto multiply = [&](Sums& sums, bool resumes) {
      const int to_last_half = (2 - warpgroup) * Keys::kSlabStride + warpgroup * kSlabBytes / 2;
      const auto left = summed_over_rows(d_scores.at(), 0);
      const auto right = summed_over_rows(keys.at(0, warpgroup), kBlocks > 8 ? to_last_half : 0);
      if (resumes) pin_registers(sums);
      cute::warpgroup_arrive();
#pragma unroll
      for (int step = 0; step < Keys::kRows / 16; ++step)
        wgmma<Element>(sums, left + 16 * step * kSlabBytes, right + 16 * step * kSlabBytes,
                       resumes || step > 0);
      wgmma_commit();
      // The second warpgroup's part of a tile comes first.
      handoff.has_room[warpgroup].wait(parity ^ warpgroup);
      wgmma_wait(sums);
      after_product();
    };
    if (rows <= 0) [[likely]] {
      Sums sums;
      multiply(sums, false);
#pragma unroll
      for (int block = 0; block < kStagedBlocks; ++block)
        handoff.pieces[warpgroup][place(block)] = vector(sums, block);
      if constexpr (kStagedBlocks < kBlocks) add_the_rest(sums);
    } else {
      Sums sums = {};
      if (const float4* const earlier = handoff.plans[warpgroup].sums) {
#pragma unroll
        for (int block = 0; block < kBlocks; ++block) vector(sums, block) = __ldcg(earlier + place(block));
      }
      multiply(sums, true);
      round(problem, sums);
      // The sums need not go to memory.
      if (float4* const earlier = handoff.plans[warpgroup].sums; earlier != nullptr) {
        for (int block = lane_index() / 4; block < kBlocks; block += 8)
          discard_line(earlier + place(block) - lane_index() + lane_index() % 4 * 8);
      }
    }
  }

 private:
  static __device__ float4& vector(Sums& sums, int block) { return reinterpret_cast<float4*>(sums)[block]; }
  static __device__ int place(int block) {
    return block * kWarpgroupThreads + thread_index() % kWarpgroupThreads;
  }

  __device__ void add_the_rest(Sums& sums) {
    float4* const target = handoff.plans[warpgroup].sums;
    handoff.has_turn[warpgroup].wait(parity);
    if (target == nullptr) return;
    if (rows < 0) {
#pragma unroll
      for (int block = kStagedBlocks; block < kBlocks; ++block)
        __stcg(target + place(block), vector(sums, block));
    } else {
#pragma unroll
      for (int block = kStagedBlocks; block < kBlocks; ++block)
        add_atomically(target + place(block), vector(sums, block));
    }
  }

  __device__ void round(const FusedProblem& problem, const Sums& sums) {
    report_non_finite(problem.loads, sums);
    const int warp = thread_index() / kWarpThreads % 4, first_row = handoff.plans[warpgroup].first_row;
    const auto row = [&](int half) {
      const int in_tile = 16 * warp + 8 * half + lane_row();
      return in_tile < rows ? first_row + in_tile * problem.heads : -1;
    };
    auto& atom = reinterpret_cast<StagingAtom*>(handoff.pieces[warpgroup])[warp];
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

  Shared& handoff;
  const int warpgroup, parity;
  int rows = 0;
};

template <class Shape>
class Adder {
  using Shared = Handoff<Shape::kDim>;
  using Pipe = Pipeline<Shape>;
  using Counter = cuda::atomic_ref<int, cuda::thread_scope_device>;

 public:
  __device__ Adder(const FusedProblem& problem, Shared& handoff, int warpgroup)
      : problem(problem), handoff(handoff), warpgroup(warpgroup) {}

  __device__ void run(Pipe& pipe) {
    const Loads& loads = problem.loads;
    fill_gaps<false>(loads.schedule, problem.dq_fills, 2 * blockIdx.x + warpgroup, 2 * gridDim.x);
    handoff.has_room[0].arrive_if(warpgroup == 0 && lane_index() == 0);  // It has no last part.
    for (int item = 0;; ++item) {
      pipe.own_full.wait(item & 1);
      const Work& work = pipe.work(item);
      if (warp_uniform(work.tiles) == 0) return;
      const auto find_turn = [&](int first_row, TileClass) { return turn_at(work, first_row).code; };
      for_each_other_tile<Shape>(work, loads.group, find_turn, [&](int first_row, int head, int turn) {
        if (elect_one()) prepare(work, {turn}, first_row, head);
        __syncwarp();
      });
      if (elect_one()) {
        await_part();
        send_part();
        count_part();
        duty = Duty::kNoPart;
      }
      __syncwarp();
    }
  }

 private:
  enum class Duty { kNoPart, kNothing, kStore, kAdd };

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

  // The rest is run by one thread, whose waits add up to most of a tile's time. So it plans a tile's part
  // before it sends the one before, and one fence serves both that one's count and this one's turn.
  __device__ void prepare(const Work& work, Turn turn, int first_row, int head) {
    const int tile = SumTiles::first_tile(work.sequence, work.other.start) + unsigned(first_row) / kSumRows;
    const unsigned next = 2 * (unsigned(head) * problem.dq_sums.tiles + tile) + warpgroup;
    const bool resumes = turn.is_last() && turn.earlier() > 0;
    const int awaited = problem.in_order || resumes ? turn.earlier() : min(turn.earlier(), 1);
    const auto is_due = [&](cuda::memory_order order) { return counter_of(next).load(order) >= awaited; };
    // The warpgroup need not wait for its turn, unless it is to read the sums.
    const bool may_start = !resumes || is_due(cuda::memory_order_acquire);

    if (duty != Duty::kNoPart) await_part();
    handoff.plans[warpgroup] = {turn.adds() && (resumes || !turn.is_last()) ? sums_of(next) : nullptr,
                                (work.other.start + first_row) * problem.heads + head,
                                turn.is_last() ? work.other.length - first_row : -(turn.earlier() == 0)};
    handoff.planned[warpgroup].arrive_if(may_start);
    if (duty != Duty::kNoPart) send_part();

    const int seen = awaited > 0 && has_sent() ? counter_of(next).load(cuda::memory_order_relaxed) : 0;
    count_part();
    if (seen < awaited)
      while (!is_due(cuda::memory_order_acquire)) continue;
    handoff.planned[warpgroup].arrive_if(!may_start);
    handoff.has_turn[warpgroup].arrive_if(true);
    cuda::ptx::fence_proxy_async(cuda::ptx::space_global);
    part = next;
    duty = !turn.adds() || turn.is_last() ? Duty::kNothing : awaited == 0 ? Duty::kStore : Duty::kAdd;
  }

  __device__ bool has_sent() const { return duty == Duty::kStore || duty == Duty::kAdd; }

  __device__ void await_part() {
    handoff.staged[warpgroup].wait(parity);
    parity ^= 1;
  }

  __device__ void send_part() {
    handoff.has_room[warpgroup ^ 1].arrive_if(true);
    float *const target = &sums_of(part)->x, *const source = &handoff.pieces[warpgroup]->x;
    constexpr uint32_t kBytes = sizeof(handoff.pieces[0]);
    using namespace cuda::ptx;
    if (duty == Duty::kStore) cp_async_bulk(space_global, space_shared, target, source, kBytes);
    if (duty == Duty::kAdd) cp_reduce_async_bulk(space_global, space_shared, op_add, target, source, kBytes);
    cp_async_bulk_commit_group();
    cute::tma_store_wait<0>();
    handoff.has_room[warpgroup].arrive_if(true);
  }

  // Ends a turn, once its part has arrived.
  __device__ void count_part() {
    if (!has_sent()) return;
    cuda::ptx::cp_async_bulk_wait_group(cuda::ptx::n32_t<0>{});
    cuda::atomic_thread_fence(cuda::memory_order_acq_rel, cuda::thread_scope_device);
    asm volatile("red.relaxed.gpu.global.add.s32 [%0], 1;" ::"l"(address_of(part)) : "memory");
  }

  __device__ float4* sums_of(unsigned index) const {
    return problem.dq_sums.data + uint64_t{index} * (Shared::kPartPieces * Shared::kPieceVectors);
  }

  __device__ int* address_of(unsigned index) const {
    return problem.counters + uint64_t{2u * problem.loads.isolates} * problem.heads * problem.dq_sums.tiles +
           index;
  }

  __device__ Counter counter_of(unsigned index) const { return Counter(*address_of(index)); }

  const FusedProblem& problem;
  Shared& handoff;
  const int warpgroup;
  int parity = 0;
  // The part that is planned, and what to do with it.
  unsigned part = 0;
  Duty duty = Duty::kNoPart;
};

}  // namespace jax_mla::prefill::sm90
