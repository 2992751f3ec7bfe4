// Packs a choice of keys into bits, and lays those out for a pass.
#include "common/divisor.h"
#include "common/launch.cuh"
#include "common/mask.cuh"
#include "prefill/params.h"

namespace jax_mla::prefill {
namespace {

constexpr int kThreads = 128;
constexpr int kWordBits = 32;
constexpr int kWindowWords = 2048;  // Of a row, that are built in shared memory at once.

// Calls body(row) for this block's rows.
template <class Body>
__device__ inline void for_own_rows(const PackParams& params, Body body) {
  for (int64_t row = blockIdx.x; row < params.rows; row += gridDim.x) body(row);
}

// A thread packs 16 bools at a time.
__global__ void __launch_bounds__(kThreads) pack_bools(const PackParams params) {
  for_own_rows(params, [&](int64_t row) {
    const uint8_t* const bools = static_cast<const uint8_t*>(params.choice) + row * params.keys;
    const bool is_aligned = reinterpret_cast<uintptr_t>(bools) % sizeof(uint4) == 0;
    const int end = params.ends == nullptr ? params.keys : params.ends[row % params.queries];
#pragma unroll 4
    for (int part = threadIdx.x; part < 2 * params.words; part += kThreads) {
      uint32_t bits = 0;
      if (is_aligned && 16 * part + 16 <= params.keys) {
        const uint4 flags = 16 * part < end ? __ldcs(reinterpret_cast<const uint4*>(bools) + part) : uint4{};
        // The product moves the lowest bit of each byte into the top byte.
        const auto four_bits = [](uint32_t bytes) { return (bytes & 0x01010101u) * 0x01020408u >> 24; };
        bits =
            four_bits(flags.x) | four_bits(flags.y) << 4 | four_bits(flags.z) << 8 | four_bits(flags.w) << 12;
      } else {
#pragma unroll
        for (int i = 0; i < 16; ++i)
          bits |= (16 * part + i < params.keys ? bools[16 * part + i] & 1u : 0) << i;
      }
      reinterpret_cast<uint16_t*>(params.bits + row * params.words)[part] = bits;
    }
  });
}

__global__ void __launch_bounds__(kThreads) pack_indices(const PackParams params) {
  __shared__ uint32_t window[kWindowWords];
  for_own_rows(params, [&](int64_t row) {
    const int* const indices = static_cast<const int*>(params.choice) + row * params.entries;
    const int vectors = reinterpret_cast<uintptr_t>(indices) % sizeof(int4) == 0 ? params.entries / 4 : 0;
    for (int first_word = 0; first_word < params.words; first_word += kWindowWords) {
      const int words = min(params.words - first_word, kWindowWords);
      for (int word = threadIdx.x; word < words; word += kThreads) window[word] = 0;
      __syncthreads();
      const auto choose = [&](unsigned key) {
        const unsigned word = key / kWordBits - first_word;
        if (key < params.keys && word < words) atomicOr(window + word, 1u << key % kWordBits);
      };
#pragma unroll 4
      for (int i = threadIdx.x; i < vectors; i += kThreads) {
        const int4 four = __ldg(reinterpret_cast<const int4*>(indices) + i);
        for (const int key : {four.x, four.y, four.z, four.w}) choose(key);
      }
      for (int i = 4 * vectors + threadIdx.x; i < params.entries; i += kThreads) choose(indices[i]);
      __syncthreads();
      for (int word = threadIdx.x; word < words; word += kThreads)
        params.bits[row * params.words + first_word + word] = window[word];
    }
  });
}

// What a query sees of all the keys whose tags the lanes hold, as far as their ranges tell.
template <int kCount>
__device__ inline TileClass class_for(Tag query, const VisiblePositions& seen, const Tag (&keys)[kCount]) {
  Tag low = keys[0], high = keys[0];
#pragma unroll
  for (const Tag& key : keys) {
    low = {min(low.segment, key.segment), min(low.position, key.position)};
    high = {max(high.segment, key.segment), max(high.position, key.position)};
  }
  low = {__reduce_min_sync(kAllLanes, low.segment), __reduce_min_sync(kAllLanes, low.position)};
  high = {__reduce_max_sync(kAllLanes, high.segment), __reduce_max_sync(kAllLanes, high.position)};
  // The visible positions are an interval around the query's own.
  const bool sees_none = query.segment<low.segment | query.segment> high.segment |
                         !seen.has(min(max(query.position, low.position), high.position));
  const bool sees_all = low.segment == high.segment & seen.has(low.position) & seen.has(high.position);
  return sees_none ? kSkipped : sees_all ? kUnmasked : kMasked;
}

// Of the 32 keys whose tags the lanes hold, keeps in `chosen` those that this lane's query sees.
__device__ inline uint32_t keep_visible(uint32_t chosen, Tag query, const VisiblePositions& seen, Tag key) {
  const TileClass visible = class_for(query, seen, {key});
  if (visible == kSkipped) chosen = 0;
  if (__all_sync(kAllLanes, chosen == 0 || visible == kUnmasked)) return chosen;
#pragma unroll 4
  for (int lane = 0; lane < kWarpThreads; ++lane) {
    const Tag other = {__shfl_sync(kAllLanes, key.segment, lane), __shfl_sync(kAllLanes, key.position, lane)};
    if (other.segment != query.segment || !seen.has(other.position)) chosen &= ~(1u << lane);
  }
  return chosen;
}

// Transposes the square of bits whose rows the lanes hold, by swapping ever smaller blocks.
__device__ inline uint32_t transpose_bits(uint32_t row) {
#pragma unroll
  for (int size = kWordBits / 2; size > 0; size /= 2) {
    const uint32_t lower = ~0u / ((1u << size) + 1), other = __shfl_xor_sync(kAllLanes, row, size);
    row = lane_index() & size ? row & ~lower | other >> size & lower : row & lower | other << size & ~lower;
  }
  return row;
}

// A square of the mask, with own rows down.
struct Square {
  static constexpr int kWords = kMaskSquare / kWordBits;
  uint32_t rows[kMaskSquare][kWords];
  TileClass classes[kWords][kWords];  // Of each part of 32 x 32.

  // A lane's 16 bits for the 16 rows from `first_row`, and the 32 columns of `word`.
  __device__ uint32_t in_accumulator_order(int first_row, int word) const {
    const auto pairs = [&](int row) { return rows[first_row + row][word] >> lane_column() & 0x03030303u; };
    const uint32_t fours = pairs(lane_row()) | pairs(lane_row() + 8) << 2;
    return __byte_perm(fours | fours >> 4, 0, 0x4420);
  }
};

// Joins the classes of a square's parts, which class_of_part(down, across) gives, into those of its tiles.
template <class ClassOfPart>
__device__ inline void write_classes(const ArrangeParams& params, int64_t sequence, int own, int other,
                                     ClassOfPart class_of_part) {
  const int height = params.own_rows / kWordBits, width = params.other_rows / kWordBits;
  const int row = threadIdx.x / Square::kWords, column = threadIdx.x % Square::kWords;
  if (row * height >= Square::kWords || column * width >= Square::kWords) return;
  TileClass joined = class_of_part(row * height, column * width);
  for (int down = row * height; down < (row + 1) * height; ++down) {
    for (int across = column * width; across < (column + 1) * width; ++across)
      joined = class_of_part(down, across) == joined ? joined : kMasked;
  }
  const int own_tile = own * Square::kWords / height + row,
            other_tile = other * Square::kWords / width + column;
  params.classes[(sequence * params.own_tiles + own_tile) * params.other_tiles + other_tile] = joined;
}

// A block takes one square, and a thread one of its queries.
__global__ void __launch_bounds__(kMaskSquare)
    arrange_mask(const ArrangeParams params, const Divisor own_squares, const Divisor other_squares) {
  __shared__ Square square;
  const MaskWords& mask = params.mask;
  const auto [row_of_squares, other] = other_squares.divide(blockIdx.x);
  const auto [sequence, own] = own_squares.divide(row_of_squares);
  const int query = (params.owns_queries ? own : other) * kMaskSquare + threadIdx.x;
  const int first_key = (params.owns_queries ? other : own) * kMaskSquare, warp = warp_index();

  const Tag tag = params.query_tags[sequence * params.queries + min(query, params.queries - 1)];
  const VisiblePositions seen(tag.position, params.rule);
  Tag key_tags[Square::kWords];
#pragma unroll
  for (int word = 0; word < Square::kWords; ++word) {
    const int key = min(first_key + word * kWordBits + lane_index(), params.keys - 1);
    key_tags[word] = params.key_tags[sequence * params.keys + key];
  }
  const TileClass visible = class_for(tag, seen, key_tags);
  Fragment chosen = {};
  if (query < params.queries && first_key < params.keys && visible != kSkipped) {
    const int64_t row = (params.batch_shares_bits ? 0 : sequence * params.queries) + query;
    chosen = *reinterpret_cast<const Fragment*>(params.bits + row * params.words + first_key / kWordBits);
  }
  // A pass may visit a hidden tile in the first row or column, so that every result is written.
  if (own > 0 && other > 0 && __syncthreads_and(visible == kSkipped))
    return write_classes(params, sequence, own, other, [](int, int) { return kSkipped; });

  const bool is_mixed = __any_sync(kAllLanes, visible == kMasked);
#pragma unroll
  for (int word = 0; word < Square::kWords; ++word) {
    const uint32_t kept =
        is_mixed ? keep_visible(chosen.word[word], tag, seen, key_tags[word]) : chosen.word[word];
    const int down = params.owns_queries ? warp : word, across = params.owns_queries ? word : warp;
    const TileClass part = __all_sync(kAllLanes, kept == ~0u) ? kUnmasked
                           : __any_sync(kAllLanes, kept != 0) ? kMasked
                                                              : kSkipped;
    square.rows[down * kWordBits + lane_index()][across] =
        params.owns_queries || part != kMasked ? kept : transpose_bits(kept);
    if (lane_index() == 0) square.classes[down][across] = part;
  }
  __syncthreads();

#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const int down = 2 * warp + i % 2, across = i / 2;
    const int64_t block =
        (int64_t{sequence} * mask.other_blocks + 2 * other + across) * mask.own_blocks + 8 * own + down;
    mask.data[block * kWarpThreads + lane_index()] = square.in_accumulator_order(16 * down, 2 * across) |
                                                     square.in_accumulator_order(16 * down, 2 * across + 1)
                                                         << 16;
  }
  write_classes(params, sequence, own, other,
                [&](int down, int across) { return square.classes[down][across]; });
}

}  // namespace

void launch_pack_mask(const PackParams& params, Stream stream) {
  const int blocks = std::min<int64_t>(params.rows, 1 << 20);
  launch(params.from_indices ? pack_indices : pack_bools, {blocks, kThreads, stream}, ordinary(), params);
}

void launch_arrange_mask(const ArrangeParams& params, Stream stream) {
  const int own = params.mask.own_blocks / (kMaskSquare / 16), other = params.mask.other_blocks / 2;
  launch(arrange_mask, {params.batch * own * other, kMaskSquare, stream}, ordinary(), params, Divisor(own),
         Divisor(other));
}

}  // namespace jax_mla::prefill
