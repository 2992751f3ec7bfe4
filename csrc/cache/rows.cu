// Writes rows into a quantised cache, and reads them back. A thread takes 16 columns.
#include "cache/encode.cuh"
#include "common/launch.cuh"

namespace jax_mla {
namespace {

constexpr int kThreads = 128;  // One warp for each scheduler, where a step writes few rows.

// A row is padded to a multiple of 8 threads, so that a scale's threads never straddle two warps.
struct Place {
  int row, column;

  static constexpr __host__ __device__ int threads_per_row(int dim) {
    return ceil_div(dim, 8 * kRunColumns) * 8;
  }

  __device__ Place(int dim) {
    const unsigned octets = threads_per_row(dim) / 8, octet = blockIdx.x * (kThreads / 8) + threadIdx.x / 8;
    row = octet / octets;
    column = (octet % octets * 8 + threadIdx.x % 8) * kRunColumns;
  }

  static int blocks(int rows, int dim) {
    return ceil_div<int64_t>(int64_t{rows} * threads_per_row(dim), kThreads);
  }
};

template <Format kFormat, class Element>
__global__ void __launch_bounds__(kThreads)
    write_rows(const PagedCache cache, const SplitRows rows, const int* const slots) {
  const auto [row, column] = Place(rows.dim);
  const bool exists = row < rows.count && column < rows.dim;
  const int slot = !exists ? -1 : slots == nullptr ? row : slots[row];
  float values[kRunColumns] = {};
  if (exists) {
    const bool in_rope = column >= rows.nope_dim;
    const Element* source = in_rope ? static_cast<const Element*>(rows.rope) +
                                          int64_t{row} * (rows.dim - rows.nope_dim) - rows.nope_dim
                                    : static_cast<const Element*>(rows.nope) + int64_t{row} * rows.nope_dim;
    const Fragment halves[2] = {reinterpret_cast<const Fragment*>(source + column)[0],
                                reinterpret_cast<const Fragment*>(source + column)[1]};
#pragma unroll
    for (int i = 0; i < kRunColumns / 2; ++i)
      reinterpret_cast<float2*>(values)[i] = unpack<Element>(halves[i / 4].word[i % 4]);
  }
  write_run<kFormat>(cache, slot, column, values);
}

template <Format kFormat>
__global__ void __launch_bounds__(kThreads) read_rows(const PagedCache cache, const int* const slots,
                                                      const int count, const int dim, Bf16* const rows) {
  constexpr RowLayout kLayout = layout_of(kFormat);
  const auto [row, column] = Place(dim);
  if (row >= count || column >= dim) return;
  const int slot = slots == nullptr ? row : slots[row];
  Fragment halves[2];
  if (static_cast<unsigned>(slot) >= cache.slots) {
    const uint32_t fill = slot == -1 ? 0 : pack<Bf16>(NAN, NAN);
    halves[0] = halves[1] = {{fill, fill, fill, fill}};
  } else if (kLayout.coded_columns > 0 && column >= kLayout.coded_columns) {
    load_tail<kFormat>(halves, cache.body<kFormat>(slot, 0), column - kLayout.coded_columns);
  } else {
    const auto run = CodedRun<kFormat>::template load<AlignedWord<kFormat>>(
        cache.body<kFormat>(slot, 0), cache.scales<kFormat>(slot), column, cache.single_scale());
    halves[0] = run.decode(0);
    halves[1] = run.decode(1);
  }
  Fragment* target = reinterpret_cast<Fragment*>(rows + int64_t{row} * dim + column);
  target[0] = halves[0];
  target[1] = halves[1];
}

}  // namespace

void launch_write_rows(const Cache& cache, const SplitRows& rows, const int* slots, Stream stream) {
  with_any_format(cache.format, [&](auto format) {
    launch(
        rows.element == ElementType::kBf16 ? write_rows<format.value, Bf16> : write_rows<format.value, Fp16>,
        {Place::blocks(rows.count, rows.dim), kThreads, stream}, ordinary(), PagedCache(cache), rows, slots);
  });
}

void launch_read_rows(const Cache& cache, const int* slots, int count, int dim, void* rows, Stream stream) {
  with_any_format(cache.format, [&](auto format) {
    launch(read_rows<format.value>, {Place::blocks(count, dim), kThreads, stream}, ordinary(),
           PagedCache(cache), slots, count, dim, static_cast<Bf16*>(rows));
  });
}

}  // namespace jax_mla
