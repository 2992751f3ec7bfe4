// The merge of a batch-invariant call: it finishes the trees that the workers have begun.
#pragma once

#include "common/copy.cuh"
#include "latent/merge.cuh"

namespace jax_mla::latent {

// Called by a warp, after find_portion.
template <class Core>
__device__ inline void find_subtrees(const Problem& problem, const Cut* cuts, bool opened,
                                     const Portion& portion, Subtrees& subtrees) {
  const int unit = cuts[problem.worker() + opened].unit;
  const Segments segments(problem, Unit<Core>(problem, unit));
  const int cluster_shift = problem.geometry.cluster_blocks - 1;
  const int first_worker = portion.opener_slot / kPartialsPerBlock >> cluster_shift;
  int found = 0;
#pragma unroll 1
  for (int base = 0; base < warp_uniform(segments.count); base += kWarpThreads) {
    const int segment = base + lane_index();
    int member = 0;
#pragma unroll 1
    for (int step = 1 << 31 - __clz(warp_uniform(portion.pieces) - 1); step > 0; step /= 2) {
      if (member + step < portion.pieces &&
          cuts[first_worker + member + step].tile <= segment * segments.tiles)
        member += step;
    }
    const auto start_of = [&](int member) {
      return int(cuts[first_worker + member].tile / unsigned(segments.tiles));
    };
    const SegmentRun run = {member == 0 ? 0 : start_of(member),
                            member + 1 == portion.pieces ? segments.count : start_of(member + 1),
                            segments.count};
    const bool stored = segment < segments.count && !run.joins_sibling(segment);
    const unsigned all_stored = __ballot_sync(kAllLanes, stored);
    const int index = found + __popc(all_stored & (1u << lane_index()) - 1);
    subtrees.starting_at[segment] = stored ? index : -1;
    if (stored)
      subtrees.slots[index] =
          run.slot(problem, (first_worker + member << cluster_shift) + problem.rank(), segment);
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
    Fragment values[kRoom][kSlabChunks];
    PartialHeader headers[kRoom];
  };

  // Called by the whole block, once all partial results are in memory.
  static __device__ void run(const Problem& problem, Portion rest, const Subtrees& subtrees,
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
  static __device__ void merge_lines(const Problem& problem, const Portion& portion, int lines,
                                     const Subtrees& subtrees, int count, int segments, Scratch& scratch) {
    const int chunk = thread_index() % kSlabChunks;
    // Groups of 8 lanes go across the lines first. Any groups left over take other subtrees.
    constexpr int kGroups = kThreads / kSlabChunks;
    const int shift = 32 - __clz(min(lines, kGroups) - 1), group = thread_index() / kSlabChunks;
    const int first_line = group & (1 << shift) - 1,
              first_item = group < kGroups ? group >> shift : kMaxSegments;
    const auto for_lines = [&](auto body) {
#pragma unroll 1
      for (int line = first_line; line < lines; line += kGroups) body(line);
    };

#pragma unroll 1
    for (int subtree = first_item; subtree < count; subtree += kGroups >> shift) {
      const unsigned first = subtrees.slots[subtree] * Core::kRows * Core::kValueSlabs + portion.first_line;
      for_lines([&](int line) {
        const int own = subtree * lines + line;
        copy_chunk_async(shared_address(&scratch.values[own][chunk]),
                         problem.partial_values + stored_chunk<Core>(first + line, chunk));
        if (chunk == 0) copy_value_async(scratch.headers[own], problem.partial_headers + first + line, true);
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
          Fragment& values = scratch.values[left + line][chunk];
          values = join(values, scratch.values[right + line][chunk]);
          __syncwarp(0xffu << lane_index() / kSlabChunks * kSlabChunks);
          scratch.headers[left + line] = join.header;
        });
      }
      __syncthreads();
    }
    if (first_item == 0)
      for_lines([&](int line) {
        const PartialHeader header = scratch.headers[line];
        const OutputLine<Core> output(problem, portion, line, header.log2_sum_exp, header.scale, chunk == 0);
#pragma unroll
        for (int word = 0; word < 4; ++word)
          output.store(chunk, word, unpack<Fp16>(scratch.values[line][chunk].word[word]));
      });
    __syncthreads();
  }
};

}  // namespace jax_mla::latent
