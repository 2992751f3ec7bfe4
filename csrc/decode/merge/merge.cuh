// The split-KV merge: joins the partial results of units that several workers share.
//
// Of the n workers that hold a piece of a unit, one opens it, and the others each merge an equal part of its
// output. A worker joins at most one unit, so every block reads about as much as it wrote, however the work
// was cut. Tasks are counted in lines: one slab of one row, which takes 8 lanes.
#pragma once

#include "decode/barriers.cuh"
#include "decode/core/epilogue.cuh"
#include "decode/schedule/plan.cuh"

namespace jax_mla::decode {

// The pieces that a thread has in flight at most.
template <class Core>
constexpr int kMergeBatch = Core::kRows == kWideRows ? 12 : 8;

// The lines that a block takes at once.
template <class Core>
constexpr int kMergeLines = Core::kThreads / kSlabVectors;

// Called by a warp.
template <class Core>
__device__ inline MergeTask find_merge_task(const Problem& problem, const Cut* cuts) {
  const Share own(cuts + problem.schedule.worker());
  if (!own.leaves_partial(false)) return {};
  const int unit = own.begin.unit;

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
  const RowBlock block = problem.row_block<Core>(unit);
  const int lines =
      max(min(problem.queries.rows_of(block) - block.first_row, Core::kRows), 0) * Core::kValueSlabs;
  const int share = ceil_div<unsigned>(lines, pieces - 1),
            first_line = (problem.schedule.worker() - first_worker - 1) * share;
  const int most_groups = max(kMergeLines<Core> / unsigned(max(share, 1)), 1u);
  return {.block = block,
          .pieces = pieces,
          .opener_buffer = partial_buffer(first_block, true),
          .first_buffer = partial_buffer(first_block, false),
          .buffer_step = partial_buffer(problem.schedule.geometry.cluster_blocks, false),
          .first_line = first_line,
          .lines = max(min(share, lines - first_line), 0),
          .group_pieces = max(int(ceil_div<unsigned>(pieces, most_groups)), kMergeBatch<Core>)};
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
    factor = scale * finish_row(problem, row, log2_sum_exp, leads && line % kSlabs == 0);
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
  static constexpr int kUnitLines = Core::kRows * Core::kValueSlabs;

  // Eight columns of a weighted sum of pieces.
  struct Sum {
    RowTotal total = {-FLT_MAX, 0.f};
    float values[8] = {};
  };

 public:
  // For each group and line.
  struct Scratch {
    float4 values[kMergeLines<Core>][kSlabColumns / 4];
    RowTotal totals[kMergeLines<Core>];
  };

  // Called by the whole block. Unless it polls, all partial results must be in memory.
  static __device__ void run(const Problem& problem, const MergeTask task, Scratch& scratch) {
    const Merger merger{problem, task, unsigned(thread_index())};
    if (task.pieces <= 2) {
      merger.template merge_few<2>();
    } else if (task.pieces <= 4) {
      merger.template merge_few<4>();
    } else {
      merger.merge_many(scratch);
    }
  }

  const Problem& problem;
  const MergeTask task;
  const unsigned thread;

 private:
  static constexpr unsigned kThreads = Core::kThreads;

  template <int kPieces>
  struct Pieces {
    PartialHeader headers[kPieces];
    Fragment values[kPieces];

    __device__ bool is_incomplete() const {
      bool any = false;
#pragma unroll
      for (int i = 0; i < kPieces; ++i) any |= is_unwritten(headers[i], values[i]);
      return Core::kPollsPartials && any;
    }

    // Only the first `count` need be added, since the others have no weight.
    __device__ void add_to(Sum& sum, int count) const {
      const float before = sum.total.reference;
#pragma unroll
      for (const PartialHeader& header : headers)
        sum.total.reference = fmaxf(sum.total.reference, header.log2_sum_exp);
      if constexpr (kPieces == kMergeBatch<Core>) {
        const float rescale = fast_exp2(before - sum.total.reference);
        sum.total.sum *= rescale;
#pragma unroll
        for (float& value : sum.values) value *= rescale;
      }
#pragma unroll
      for (int i = 0; i < kPieces; ++i) {
        if (i >= 6 && i % 3 == 0 && i >= count) break;
        const float weight = fast_exp2(headers[i].log2_sum_exp - sum.total.reference);
        sum.total.sum += weight;
#pragma unroll
        for (int j = 0; j < 4; ++j) {
          const float2 pair = unpack<Fp16>(values[i].word[j]);
          sum.values[2 * j] += weight * headers[i].scale * pair.x;
          sum.values[2 * j + 1] += weight * headers[i].scale * pair.y;
        }
      }
    }
  };

  // This thread's vector of `line` in the pieces from `first` to `end`. Any others get no weight.
  template <int kPieces>
  __device__ Pieces<kPieces> load(int line, int first, int end) const {
    const int count = line < task.lines ? end - first : 0;
    Pieces<kPieces> pieces = {};
#pragma unroll
    for (int i = 0; i < kPieces; ++i) {
      const int buffer =
          i == 0 && first == 0 ? task.opener_buffer : task.first_buffer + (first + i) * task.buffer_step;
      const unsigned stored = buffer * kUnitLines + task.first_line + line;
      pieces.headers[i].log2_sum_exp = -INFINITY;
      if (i < count) {
        pieces.headers[i] = load_relaxed(problem.partials.headers + stored);
        pieces.values[i] =
            load_relaxed(problem.partials.values + stored_vector<Core>(stored, thread % kSlabVectors));
      }
    }
    return pieces;
  }

  // The same for lines that are `step` apart.
  template <int kPieces, int kLines>
  __device__ void load_when_written(Pieces<kPieces> (&loaded)[kLines], int line, int step, int first,
                                    int end) const {
    bool incomplete;
    do {
#pragma unroll
      for (int i = 0; i < kLines; ++i) loaded[i] = load<kPieces>(line + i * step, first, end);
      incomplete = false;
#pragma unroll
      for (int i = 0; i < kLines; ++i) incomplete |= loaded[i].is_incomplete();
    } while (incomplete);
  }

  __device__ OutputLine<Core> finish_line(int line, RowTotal total, bool leads) const {
    return {problem, task, unsigned(line), total.log2_sum_exp(), total.normaliser(), leads};
  }

  __device__ void store_line(int line, const Sum& sum) const {
    const auto output = finish_line(line, sum.total, thread % kSlabVectors == 0);
#pragma unroll
    for (int word = 0; word < 4; ++word)
      output.store(thread % kSlabVectors, word, {sum.values[2 * word], sum.values[2 * word + 1]});
  }

  template <int kPieces>
  __device__ void merge_few() const {
    constexpr int kLines = 8 / kPieces, kStep = kMergeLines<Core>;
#pragma unroll 1
    for (int first = thread / kSlabVectors; first < task.lines; first += kLines * kStep) {
      Pieces<kPieces> loaded[kLines];
      load_when_written(loaded, first, kStep, 0, task.pieces);
#pragma unroll
      for (int i = 0; i < kLines; ++i) {
        if (first + i * kStep >= task.lines) break;
        Sum sum;
        loaded[i].add_to(sum, kPieces);
        store_line(first + i * kStep, sum);
      }
    }
  }

  // Exact at these sizes, and cheaper than a division.
  static __device__ int quotient(int dividend, int divisor) {
    return (dividend + 0.5f) * fast_reciprocal(divisor);
  }

  __device__ void merge_many(Scratch& scratch) const {
    const int groups = quotient(task.pieces - 1, task.group_pieces) + 1;
#pragma unroll 1
    for (int index = thread / kSlabVectors; index < task.lines * groups; index += kMergeLines<Core>) {
      const int group = quotient(index, task.lines), line = index - group * task.lines;
      const int end = min((group + 1) * task.group_pieces, task.pieces);
      Sum sum;
#pragma unroll 1
      for (int first = group * task.group_pieces; first < end; first += kMergeBatch<Core>) {
        Pieces<kMergeBatch<Core>> loaded[1];
        load_when_written(loaded, line, 0, first, end);
        loaded[0].add_to(sum, end - first);
      }
      if (groups == 1) {
        store_line(line, sum);
        continue;
      }
      scratch.totals[index] = sum.total;
      float4* vector = &scratch.values[index][thread % kSlabVectors * 2];
      vector[0] = {sum.values[0], sum.values[1], sum.values[2], sum.values[3]};
      vector[1] = {sum.values[4], sum.values[5], sum.values[6], sum.values[7]};
    }
    if (groups == 1) return;
    __syncthreads();
    join_groups(scratch, groups);
  }

  // A warp takes a line, and a lane two of its columns.
  __device__ void join_groups(const Scratch& scratch, int groups) const {
    static_assert(kMaxBlocks <= kWarpThreads * kMergeBatch<Core>, "a lane takes one group");
    const int lane = lane_index();
#pragma unroll 1
    for (int line = thread / kWarpThreads; line < task.lines; line += kThreads / kWarpThreads) {
      const RowTotal own = lane < groups ? scratch.totals[lane * task.lines + line] : RowTotal{-FLT_MAX, 0.f};
      RowTotal total = {warp_max(own.reference), 0.f};
      const float own_weight = fast_exp2(own.reference - total.reference);
      float2 sum = {};
#pragma unroll 1
      for (int first = 0; first < groups; first += 6) {
#pragma unroll
        for (int group = first; group < first + 6; ++group) {
          // Past the last group the weight is zero, and the last is read again.
          const int index = min(group, groups - 1) * task.lines + line;
          const float weight = __shfl_sync(kAllLanes, own_weight, group) * (group < groups);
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
