#include "cache/ffi.h"

#include <algorithm>

#include "indexer/params.h"

namespace jax_mla::indexer {
namespace {

void top_k(Call& call) {
  const Array scores = call.operand("scores"), indices = call.result("indices");
  const TopKParams params = {.hopper = call.takes_hopper(),
                             .scores = scores.floats(),
                             .rows = scores.size(0),
                             .width = scores.size(1),
                             .k = indices.size(1),
                             .starts = call.optional_operand("starts").ints(),
                             .ends = call.optional_operand("ends").ints(),
                             .indices = indices.ints()};
  launch_top_k(params, call.stream());
}

// The scores, and then their top-k if there is a result for it.
void index_scores(Call& call) {
  const Array q = call.operand("q"), table = call.optional_operand("table"), scores = call.result("scores");
  const Array indices = call.optional_result("indices"),
              chosen_scores = call.optional_result("chosen_scores");
  const bool hopper = call.takes_hopper();
  const int requests = table.is_present() ? table.size(0) : 1;
  const int request_tokens =
      call.attribute<bool>("shares_keys") ? std::max(ceil_div(q.size(0), requests), 2) : 1;
  const ScoreParams params = {.element = q.element(),
                              .tokens = q.size(0),
                              .heads = q.size(1),
                              .request_tokens = request_tokens,
                              .q = q.data,
                              .weights = call.operand("weights").floats(),
                              .sources = call.operand("sources").ints(),
                              .ends = call.operand("ends").ints(),
                              .unscored_keys = chosen_scores.is_present() ? 0 : indices.size(1),
                              .keys = cache_of(call, call.operand("keys"), "format", nullptr),
                              .scales = call.optional_operand("scales").floats(),
                              .table = table.ints(),
                              .table_width = table.size(-1),
                              .scores = scores.floats(),
                              .width = scores.size(1)};
  const TopKParams top_k = {.hopper = hopper,
                            .scores = params.scores,
                            .rows = params.tokens,
                            .width = params.width,
                            .k = indices.size(1),
                            .ends = params.ends,
                            .indices = indices.ints(),
                            .follows_scores = true,
                            .chosen_scores = chosen_scores.floats(),
                            .slots = call.optional_result("slots").ints(),
                            .sources = params.sources,
                            .table = params.table,
                            .table_width = params.table_width,
                            .page_size = params.keys.page_size};
  (hopper ? launch_scores<true> : launch_scores<false>)(params, call.stream());
  if (indices.is_present()) launch_top_k(top_k, call.stream());
}

const Exports kExports([](nb::module_& module) {
  export_handler<top_k>(module, "jax_mla_top_k");
  export_handler<index_scores>(module, "jax_mla_index_scores");
  module.attr("limits")["top_k_max_width"] = kMaxRowScores;
  module.attr("limits")["top_k_max_width_sm80"] = kMaxRowScoresSm80;
  module.attr("limits")["indexer_dim"] = kDim;
  module.attr("limits")["indexer_max_heads"] = kMaxHeads;
  module.attr("limits")["indexer_tile_keys"] = kTileKeys;
});

}  // namespace
}  // namespace jax_mla::indexer
