// The split-KV merge: joins the partial results of units that several workers share.
//
// Each of the n workers that hold a piece of a unit merges one n-th of its output, so every block reads
// about as much as it wrote, however the work was cut. Tasks are counted in lines: one slab of one row,
// which takes 8 lanes.
#pragma once

#include "decode/barriers.cuh"
#include "decode/core/epilogue.cuh"
#include "decode/schedule/plan.cuh"

namespace jax_mla::decode {

// Called by a warp, for the unit that this worker joins or for the one that it opens.
template <class Core>
__device__ inline MergeTask find_merge_task(const Problem& problem, const Cut* cuts, bool opened) {
  const Cut begin = cuts[problem.schedule.worker()], end = cuts[problem.schedule.worker() + 1];
  const bool joins = begin.tile > 0;
  if (opened ? end.tile == 0 || (joins && end.unit == begin.unit) : !joins) return {};
  const int unit = opened ? end.unit : begin.unit;

  int before = 0, inside = 0;
#pragma unroll 1
  for (int index = lane_index(); index < kPlanCuts; index += kWarpThreads) {
    const Cut cut = cuts[index];
    before += cut <= Cut{unit, 0};
    inside += cut.unit == unit && cut.tile > 0;
  }
  const int first_worker = __reduce_add_sync(kAllLanes, before) - 1;
  const int pieces = __reduce_add_sync(kAllLanes, inside) + 1;
  const int first_block = first_worker * problem.schedule.geometry.cluster_blocks + problem.schedule.rank();
  const RowBlock block = problem.row_block<Core::kMayBeRagged>(unit);
  const int lines =
      max(min(problem.queries.rows_of(block) - block.first_row, Core::kRows), 0) * Core::kValueSlabs;
  const int share = ceil_div<unsigned>(lines, pieces),
            first_line = (problem.schedule.worker() - first_worker) * share;
  return {.block = block,
          .pieces = pieces,
          .opener_buffer = partial_buffer(first_block, true),
          .first_buffer = partial_buffer(first_block, false),
          .buffer_step = partial_buffer(problem.schedule.geometry.cluster_blocks, false),
          .first_line = first_line,
          .lines = max(min(share, lines - first_line), 0)};
}

// Finishes one of a task's lines. If it `leads`, a thread also writes the row's lse.
template <class Core>
class OutputLine {
 public:
  __device__ OutputLine(const Problem& problem, const MergeTask& task, unsigned line, float log2_sum_exp,
                        float scale, bool leads) {
    constexpr int kSlabs = Core::kValueSlabs;
    line += task.first_line;
    const QueryRow row = problem.queries.row(task.block, line / kSlabs);
    pairs = static_cast<uint32_t*>(problem.results.out) +
            (int64_t{row.index} * kSlabs + line % kSlabs) * (kSlabColumns / 2);
    factor =
        scale * finish_row<Core>(problem, task.block.request, row, log2_sum_exp, leads && line % kSlabs == 0);
  }

  __device__ void store(int vector, int word, float2 values) const {
    pairs[pair_in_line(vector, word)] = pack<typename Core::Result>(values.x * factor, values.y * factor);
  }

 private:
  uint32_t* pairs;
  float factor;
};

template <class Core>
class Merger {
  // Loads that a thread has in flight. More pieces than this are summed in groups, then across groups.
  static constexpr int kBatch = 8;
  static constexpr int kUnitLines = Core::kRows * Core::kValueSlabs;
  static constexpr int kMaxGroups = ceil_div(kMaxBlocks, kBatch);
  static_assert(kMaxGroups <= kWarpThreads, "a lane takes one group");
  // Covers lines * groups, with both rounded up.
  static constexpr int kMaxSums = kUnitLines / 4 + kMaxGroups;

  // Eight columns of a weighted sum of pieces.
  struct Sum {
    RowTotal total;
    float values[8];
  };

  struct GroupSums {
    float4 values[kMaxSums][kSlabColumns / 4];
    RowTotal totals[kMaxSums];
  };

 public:
  using Scratch = GroupSums[kPartialsPerBlock];

  // Called by the whole block, once all partial results are in memory.
  static __device__ void run(const Problem& problem, const MergeTask joined, const MergeTask opened,
                             Scratch& scratch) {
    // With two units to merge, each gets half of the block.
    const bool both = joined.lines > 0 && opened.lines > 0;
    const unsigned threads = both ? Core::kThreads / 2 : Core::kThreads;
    const unsigned thread = thread_index();
    const bool upper = thread >= threads;
    const Merger merger{problem, upper || joined.lines == 0 ? opened : joined, thread - upper * threads,
                        threads};
    if (merger.task.pieces <= 2) {
      merger.template merge_few<2>();
    } else if (merger.task.pieces <= 4) {
      merger.template merge_few<4>();
    } else if (merger.task.pieces <= kBatch) {
      merger.template merge_few<kBatch>();
    } else {
      merger.sum_groups(scratch[upper]);
      sync_threads(kFirstMergeBarrier + upper, threads);
      merger.join_groups(scratch[upper]);
    }
  }

  const Problem& problem;
  const MergeTask task;
  const unsigned thread, threads;

 private:
  template <int kPieces>
  struct Pieces {
    PartialHeader headers[kPieces];
    Fragment values[kPieces];

    __device__ Sum sum() const {
      Sum sum = {{-FLT_MAX, 0.f}, {}};
#pragma unroll
      for (const PartialHeader& header : headers)
        sum.total.reference = fmaxf(sum.total.reference, header.log2_sum_exp);
#pragma unroll
      for (int i = 0; i < kPieces; ++i) {
        const float weight = fast_exp2(headers[i].log2_sum_exp - sum.total.reference);
        sum.total.sum += weight;
#pragma unroll
        for (int j = 0; j < 4; ++j) {
          const float2 pair = unpack<Fp16>(values[i].word[j]);
          sum.values[2 * j] += weight * headers[i].scale * pair.x;
          sum.values[2 * j + 1] += weight * headers[i].scale * pair.y;
        }
      }
      return sum;
    }
  };

  // This thread's vector of `line` in the pieces from `first` on. Those that do not exist get no weight.
  template <int kPieces>
  __device__ Pieces<kPieces> load(int line, int first) const {
    const int count = line < task.lines ? task.pieces - first : 0;
    Pieces<kPieces> pieces = {};
#pragma unroll
    for (int i = 0; i < kPieces; ++i) {
      const int buffer =
          i == 0 && first == 0 ? task.opener_buffer : task.first_buffer + (first + i) * task.buffer_step;
      const unsigned stored = buffer * kUnitLines + task.first_line + line;
      pieces.headers[i].log2_sum_exp = -INFINITY;
      if (i < count) {
        pieces.headers[i] = problem.partials.headers[stored];
        pieces.values[i] = problem.partials.values[stored_vector<Core>(stored, thread % kSlabVectors)];
      }
    }
    return pieces;
  }

  __device__ OutputLine<Core> finish_line(int line, RowTotal total, bool leads) const {
    return {problem, task, unsigned(line), total.log2_sum_exp(), total.normaliser(), leads};
  }

  template <int kPieces>
  __device__ void merge_few() const {
    constexpr int kLines = kBatch / kPieces;
    const int step = threads / kSlabVectors;
#pragma unroll 1
    for (int first = thread / kSlabVectors; first < task.lines; first += kLines * step) {
      Pieces<kPieces> loaded[kLines];
#pragma unroll
      for (int i = 0; i < kLines; ++i) loaded[i] = load<kPieces>(first + i * step, 0);
#pragma unroll
      for (int i = 0; i < kLines; ++i) {
        if (first + i * step >= task.lines) break;
        const Sum sum = loaded[i].sum();
        const auto output = finish_line(first + i * step, sum.total, thread % kSlabVectors == 0);
#pragma unroll
        for (int word = 0; word < 4; ++word)
          output.store(thread % kSlabVectors, word, {sum.values[2 * word], sum.values[2 * word + 1]});
      }
    }
  }

  __device__ int groups() const { return ceil_div<unsigned>(task.pieces, kBatch); }

  __device__ void sum_groups(GroupSums& scratch) const {
    const float per_group = fast_reciprocal(task.lines);
#pragma unroll 1
    for (int index = thread / kSlabVectors; index < task.lines * groups(); index += threads / kSlabVectors) {
      const int group = (index + 0.5f) * per_group;  // Exact at these sizes, and cheaper than a division.
      const Sum sum = load<kBatch>(index - group * task.lines, group * kBatch).sum();
      scratch.totals[index] = sum.total;
      float4* vector = &scratch.values[index][thread % kSlabVectors * 2];
      vector[0] = {sum.values[0], sum.values[1], sum.values[2], sum.values[3]};
      vector[1] = {sum.values[4], sum.values[5], sum.values[6], sum.values[7]};
    }
  }

  // A warp takes a line, and a lane two of its columns.
  __device__ void join_groups(const GroupSums& scratch) const {
    const int lane = lane_index();
#pragma unroll 1
    for (int line = thread / kWarpThreads; line < task.lines; line += threads / kWarpThreads) {
      const RowTotal own =
          lane < groups() ? scratch.totals[lane * task.lines + line] : RowTotal{-FLT_MAX, 0.f};
      RowTotal total = {warp_max(own.reference), 0.f};
      const float own_weight = fast_exp2(own.reference - total.reference);
      float2 sum = {};
#pragma unroll 1
      for (int first = 0; first < groups(); first += 6) {
#pragma unroll
        for (int group = first; group < first + 6; ++group) {
          // Past the last group the weight is zero, and the last is read again.
          const int index = min(group, groups() - 1) * task.lines + line;
          const float weight = __shfl_sync(kAllLanes, own_weight, group) * (group < groups());
          const float2 pair = reinterpret_cast<const float2*>(scratch.values[index])[lane];
          total.sum += weight * scratch.totals[index].sum;
          sum.x += weight * pair.x;
          sum.y += weight * pair.y;
        }
      }
      finish_line(line, total, lane == 0).store(lane / 4, lane % 4, sum);
    }
  }
};

}  // namespace jax_mla::decode
