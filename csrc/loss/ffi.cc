#include "common/ffi.h"

#include "loss/params.h"

namespace jax_mla::loss {
namespace {

Queries queries_of(Call& call, int kv_len) {
  require_hopper();
  const Array starts = call.operand("starts");
  return {starts.size(0), starts.size(1), kv_len, starts.ints(), call.operand("ends").ints()};
}

// If only one of `q` and `k` comes split, the other is read in the same two parts.
void read_parts(Part (&parts)[2], const Array& first, const Array& rope, int nope_width) {
  const int heads = first.size(2), width = first.size(3);
  parts[0] = {first.data, heads, nope_width, width};
  parts[1] = rope.is_present() ? Part{rope.data, rope.size(2), rope.size(3), rope.size(3)}
                               : Part{static_cast<const uint16_t*>(first.data) + nope_width, heads,
                                      width - nope_width, width};
}

void probabilities(Call& call) {
  const Array q = call.operand("q"), k = call.operand("k"), sums = call.result("sums");
  ProbabilityParams params = {queries_of(call, k.size(1))};
  params.element = q.element();
  const int nope_width = std::min(q.size(3), k.size(3));
  read_parts(params.q, q, call.optional_operand("q_rope"), nope_width);
  read_parts(params.k, k, call.optional_operand("k_rope"), nope_width);
  params.log2_sum_exp = call.operand("log2_sum_exp").floats();
  params.scale = call.attribute<float>("scale");
  params.sums = sums.floats();
  params.width = sums.size(2);
  const Array tiles = call.result("tiles");
  params.tiles = tiles.ints<Tile>();
  params.most_tiles = tiles.size(0);
  params.tile_count = call.result("tile_count").ints();
  launch_probabilities(params, call.stream());
}

void divergence(Call& call) {
  const Array probabilities = call.operand("probabilities"), scores = call.operand("scores");
  DivergenceParams params = {queries_of(call, probabilities.size(2))};
  params.probabilities = probabilities.floats();
  params.probability_width = probabilities.size(2);
  params.scores = scores.floats();
  params.width = scores.size(2);
  params.indices = call.optional_operand("indices").ints();
  const Array in_place = call.optional_result("scores");
  params.d_scores = (in_place.is_present() ? in_place : call.optional_result("d_scores")).floats();
  params.losses = call.result("losses").floats();
  launch_divergence(params, call.stream());
}

void gradients(Call& call) {
  const Array q = call.operand("index_q"), k = call.operand("index_k"), d_scores = call.operand("d_scores");
  GradientParams params = {queries_of(call, k.size(1))};
  params.element = q.element();
  params.heads = q.size(2);
  params.q = q.data;
  params.k = k.data;
  params.weights = call.operand("weights").floats();
  params.d_losses = call.operand("d_losses").floats();
  params.d_scores = d_scores.floats();
  params.indices = call.optional_operand("indices").ints();
  params.width = d_scores.size(2);
  const Array union_keys = call.optional_result("union_keys");
  if (union_keys.is_present() && union_keys.size(1) != union_capacity(2, params.width))
    throw std::invalid_argument("the unions have the wrong capacity");
  params.unions = {union_keys.ints(), call.optional_result("members").ints<uint8_t>(),
                   call.optional_result("counts").ints(), call.optional_result("middles").ints<UnionMiddle>(),
                   call.optional_result("origins").ints<uint16_t>()};
  params.dq = call.result("dq").data;
  params.d_weights = call.result("d_weights").floats();
  params.dk = call.result("dk").floats();
  params.query_sizes = call.optional_operand("query_sizes").floats();
  params.bounds = call.optional_result("bounds").ints<KeyBound>();
  params.fixed_sums = call.optional_result("fixed_sums").ints<int64_t>();
  launch_gradients(params, call.stream());
}

const Exports kExports([](nb::module_& module) {
  export_handler<probabilities>(module, "jax_mla_summed_probabilities");
  export_handler<divergence>(module, "jax_mla_divergence");
  export_handler<gradients>(module, "jax_mla_score_gradients");
  module.attr("limits")["loss_index_dim"] = kIndexDim;
  module.attr("limits")["loss_max_index_heads"] = kMaxIndexHeads;
  module.attr("limits")["loss_tile_queries"] = kProbabilityTileQueries;
  module.attr("limits")["loss_tile_keys"] = kProbabilityTileKeys;
});

}  // namespace
}  // namespace jax_mla::loss
