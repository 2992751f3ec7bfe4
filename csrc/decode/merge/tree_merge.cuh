// The merge of a batch-invariant call: it finishes the trees that the workers have begun.
#pragma once

#include "common/copy.cuh"
#include "decode/merge/merge.cuh"

namespace jax_mla::decode {

// Called by a warp, after find_merge_task.
template <class Core>
__device__ inline void find_subtrees(const Problem& problem, const Cut* cuts, bool opened,
                                     const MergeTask& task, Subtrees& subtrees) {
  const int unit = cuts[problem.schedule.worker() + opened].unit;
  const Segments segments(problem, Unit<Core>(problem, unit));
  const int cluster_shift = problem.schedule.geometry.cluster_blocks - 1;
  const int first_worker = task.opener_buffer / kPartialsPerBlock >> cluster_shift;
  int found = 0;
#pragma unroll 1
  for (int base = 0; base < warp_uniform(segments.count); base += kWarpThreads) {
    const int segment = base + lane_index();
    int member = 0;
#pragma unroll 1
    for (int step = 1 << 31 - __clz(warp_uniform(task.pieces) - 1); step > 0; step /= 2) {
      if (member + step < task.pieces && cuts[first_worker + member + step].tile <= segment * segments.tiles)
        member += step;
    }
    const auto start_of = [&](int member) {
      return int(cuts[first_worker + member].tile / unsigned(segments.tiles));
    };
    const SegmentRun run = {member == 0 ? 0 : start_of(member),
                            member + 1 == task.pieces ? segments.count : start_of(member + 1),
                            segments.count};
    const bool stored = segment < segments.count && !run.joins_sibling(segment);
    const unsigned all_stored = __ballot_sync(kAllLanes, stored);
    const int index = found + __popc(all_stored & (1u << lane_index()) - 1);
    subtrees.starting_at[segment] = stored ? index : -1;
    if (stored)
      subtrees.buffers[index] =
          run.buffer(problem, (first_worker + member << cluster_shift) + problem.schedule.rank(), segment);
    found += __popc(all_stored);
  }
  subtrees.count = found;
  subtrees.segments = segments.count;
}

// `kThreads` is a power of two, and any further threads only wait.
template <class Core, int kThreads, int kRoomBytes>
class TreeMerger {
  static constexpr int kRoom = kRoomBytes / (kSlabBytes + sizeof(PartialHeader));
  static_assert(kRoom >= kMaxSegments, "one line of every segment must fit");

 public:
  // For some lines of each subtree.
  struct Scratch {
    Fragment values[kRoom][kSlabVectors];
    PartialHeader headers[kRoom];
  };

  // Called by the whole block, once all partial results are in memory.
  static __device__ void run(const Problem& problem, MergeTask rest, const Subtrees& subtrees,
                             Scratch& scratch) {
    const int count = subtrees.count, segments = subtrees.segments;
#pragma unroll 1
    while (rest.lines > 0) {
      const int lines = rest.lines * count <= kRoom ? rest.lines : 1 << 31 - __clz(kRoom / unsigned(count));
      merge_lines(problem, rest, lines, subtrees, count, segments, scratch);
      rest.first_line += lines;
      rest.lines -= lines;
    }
  }

 private:
  static __device__ void merge_lines(const Problem& problem, const MergeTask& task, int lines,
                                     const Subtrees& subtrees, int count, int segments, Scratch& scratch) {
    const int vector = thread_index() % kSlabVectors;
    // Groups of 8 lanes go across the lines first. Any groups left over take other subtrees.
    constexpr int kGroups = kThreads / kSlabVectors;
    const int shift = 32 - __clz(min(lines, kGroups) - 1), group = thread_index() / kSlabVectors;
    const int first_line = group & (1 << shift) - 1,
              first_item = group < kGroups ? group >> shift : kMaxSegments;
    const auto for_lines = [&](auto body) {
#pragma unroll 1
      for (int line = first_line; line < lines; line += kGroups) body(line);
    };

#pragma unroll 1
    for (int subtree = first_item; subtree < count; subtree += kGroups >> shift) {
      const unsigned first = subtrees.buffers[subtree] * Core::kRows * Core::kValueSlabs + task.first_line;
      for_lines([&](int line) {
        const int own = subtree * lines + line;
        copy_vector_async(shared_address(&scratch.values[own][vector]),
                          problem.partials.values + stored_vector<Core>(first + line, vector));
        if (vector == 0)
          copy_value_async(scratch.headers[own], problem.partials.headers + first + line, true);
      });
    }
    wait_for_all_copies();
    __syncthreads();
#pragma unroll 1
    for (int size = 1; size < segments; size *= 2) {
#pragma unroll 1
      for (int start = (2 * first_item + 1) * size; start < segments;
           start += 2 * size * (kGroups >> shift)) {
        const int left = subtrees.starting_at[start - size] * lines,
                  right = subtrees.starting_at[start] * lines;
        if (right < 0) continue;  // A worker has joined them.
        for_lines([&](int line) {
          const Join<typename Core::Result> join(scratch.headers[left + line], scratch.headers[right + line]);
          Fragment& values = scratch.values[left + line][vector];
          values = join(values, scratch.values[right + line][vector]);
          __syncwarp(0xffu << lane_index() / kSlabVectors * kSlabVectors);
          scratch.headers[left + line] = join.header;
        });
      }
      __syncthreads();
    }
    if (first_item == 0)
      for_lines([&](int line) {
        const PartialHeader header = scratch.headers[line];
        const OutputLine<Core> output(problem, task, line, header.log2_sum_exp, header.scale, vector == 0);
#pragma unroll
        for (int word = 0; word < 4; ++word)
          output.store(vector, word, unpack<Fp16>(scratch.values[line][vector].word[word]));
      });
    __syncthreads();
  }
};

}  // namespace jax_mla::decode
