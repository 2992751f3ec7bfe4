// Every tuning choice of the gathered products.
#pragma once

#include <cstdint>

namespace jax_mla::sparse {

// The most that stored weights may take. More tokens go in several spans.
constexpr int64_t kScratchBytes = 1 << 30;

// While the rows' f32 sums fit in this much of the L2, a cluster reads a token's weights once for all slices
// of the columns. Larger sums may still fit one slice at a time, so all tokens then go through each slice in
// turn.
constexpr int64_t kL2Budget = 28 << 20;

}  // namespace jax_mla::sparse
