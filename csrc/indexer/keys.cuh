// Copies keys to shared memory, one tile after another. A warp takes 16 keys of each, and a lane finds one.
#pragma once

#include "common/copy.cuh"
#include "common/divisor.h"
#include "common/fragment.cuh"
#include "indexer/params.h"

namespace jax_mla::indexer {

constexpr int kKeySlabBytes = kTileKeys * kSlabBytes;

// Where the keys and their scales lie, in the same terms for caches and for packed keys.
struct KeyLayout {
  Divisor by_page_size;
  int64_t page_bytes, scale_page_bytes;
  int row_bytes;
  const uint8_t* scales;  // Or null.
  CachePolicy policy;

  // Keys that are read once leave the L2 first, so that the scores, the table and the code stay there.
  KeyLayout(const ScoreParams& params, bool are_read_once)
      : by_page_size(params.keys.page_size),
        page_bytes(int64_t{params.keys.page_size} * params.keys.row_bytes),
        scale_page_bytes(sizeof(float)),
        row_bytes(params.keys.row_bytes),
        scales(reinterpret_cast<const uint8_t*>(params.scales)),
        policy(are_read_once ? CachePolicy::EVICT_FIRST : CachePolicy::EVICT_NORMAL) {
    if (params.keys.format != Format::kIndexFp8) return;
    row_bytes = layout_of(Format::kIndexFp8).body_bytes;
    scales = params.keys.data + int64_t{params.keys.page_size} * row_bytes;
    scale_page_bytes = page_bytes;
  }
};

template <class Key>
class KeyReader {
 public:
  // The warp's keys start at `first`, and again in each tile up to `end`.
  __device__ KeyReader(const ScoreParams& params, const KeyLayout& layout, int source, int first, int end)
      : params(params), layout(layout), source(source), end(end), key(first + lane % 16) {
    look_up();
  }

  // Starts to fill the warp's `rows` of a tile, and their `scales`, as one group of copies.
  __device__ void fetch(SharedAddress rows, float* scales) {
    const bool valid = static_cast<unsigned>(page) < params.keys.pages;
    const uint64_t own_page = static_cast<unsigned>(page);
    if (kIsFp8 && layout.scales != nullptr && lane < 16) {
      copy_value_async(
          scales[lane],
          reinterpret_cast<const float*>(layout.scales + own_page * layout.scale_page_bytes) + offset, valid);
    }
    const uint8_t* own =
        valid ? params.keys.data + own_page * layout.page_bytes + int64_t{offset} * layout.row_bytes
              : nullptr;
    const auto copy_four_rows = [&](int pass, auto copy) {
      const int row = 4 * pass + lane / kSlabVectors, vector = lane % kSlabVectors;
      const uintptr_t start = __shfl_sync(kAllLanes, reinterpret_cast<uintptr_t>(own), row);
      const SharedAddress target =
          rows + pass / 2 * kAtomBytes + swizzled_offset(pass % 2 * 4 + lane / kSlabVectors, vector);
#pragma unroll
      for (int slab = 0; slab < sizeof(Key); ++slab) {
        copy(target + slab * kKeySlabBytes,
             reinterpret_cast<const uint8_t*>(start) + slab * kSlabBytes + vector * kVectorBytes, start != 0);
      }
    };
    if (kIsFp8 && layout.page_bytes % kVectorBytes != 0) [[unlikely]] {
      // Such pages are only 4-byte aligned.
#pragma unroll 1
      for (int pass = 0; pass < 4; ++pass) {
        copy_four_rows(pass, [](SharedAddress target, const uint8_t* source, bool valid) {
#pragma unroll
          for (int byte = 0; byte < kVectorBytes; byte += 4)
            copy_bytes_async<4>(target + byte, source + byte, valid);
        });
      }
    } else {
#pragma unroll
      for (int pass = 0; pass < 4; ++pass) {
        copy_four_rows(pass, [&](SharedAddress target, const uint8_t* source, bool valid) {
          copy_key_vector(target, source, valid);
        });
      }
    }
    commit_copy_group();
    key += kTileKeys;
    look_up();
  }

 private:
  static constexpr bool kIsFp8 = std::is_same_v<Key, E4m3>;

  // See copy_vector_async for why it has no policy. Here no part of `target` is uniform, as the tests
  // confirm.
  __device__ void copy_key_vector(SharedAddress target, const void* source, bool valid) const {
    if constexpr (!kCompilesForHopper) return copy_vector_async(target, source, valid);
    asm volatile("" : "+r"(target));
    asm volatile(
        "{ .reg .pred skip; setp.eq.u32 skip, %2, 0;"
        "  cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, skip, %3; }" ::"r"(target),
        "l"(source), "r"(int{valid}), "l"(static_cast<uint64_t>(layout.policy))
        : "memory");
  }

  // The next page is always on its way.
  __device__ void look_up() {
    const auto [column, remainder] = layout.by_page_size.divide(key);
    offset = remainder;
    page = key < end ? source + key : -1;
    if (key < end && params.table != nullptr)
      page = __ldg(params.table + int64_t{source} * params.table_width + column);
  }

  const ScoreParams& params;
  const KeyLayout& layout;
  const int lane = lane_index(), source, end;
  int key, page, offset;
};

}  // namespace jax_mla::indexer
