// The handlers that choose keys for sparse attention, and that train it.
#include "ffi/handlers.h"
#include "gathered/gathered.h"
#include "indexer/indexer.h"

namespace jax_mla {
namespace {

gathered::Heads heads_of(const Any& first, const Any* second = nullptr) {
  gathered::Heads heads = {};
  int part = 0;
  for (const Any* buffer : {&first, second}) {
    if (buffer == nullptr || buffer->element_count() == 0) break;
    heads.parts[part] = buffer->untyped_data();
    heads.widths[part++] = axis_size(*buffer, 2);
  }
  return heads;
}

ffi::Error gathered_product(cudaStream_t stream, Any q, Any q_rope, Any second, Any rows, Ints indices,
                            Ints lengths, Floats per_head, Floats delta, Floats per_key,
                            ffi::Result<Floats> sums, ffi::Result<Any> dq, ffi::Result<Any> dq_rope,
                            ffi::Result<Any> scratch, int32_t product, float scale) {
  return report_errors([&] {
    gathered::launch_product(
        {{static_cast<gathered::Product>(product), axis_size(q, 0), axis_size(q, 1), axis_size(indices, 1)},
         element_type(q),
         heads_of(q, &q_rope),
         heads_of(second),
         rows.untyped_data(),
         axis_size(rows, 0),
         axis_size(rows, 1),
         indices.typed_data(),
         data_or_null<int>(lengths),
         per_head.typed_data(),
         delta.typed_data(),
         per_key.typed_data(),
         scale,
         sums->typed_data(),
         heads_of(*dq, &*dq_rope),
         static_cast<uint8_t*>(scratch->untyped_data())},
        stream);
  });
}

ffi::Error top_k(cudaStream_t stream, Floats scores, Ints starts, Ints ends, ffi::Result<Ints> indices) {
  return report_errors([&] {
    indexer::launch_top_k({.scores = scores.typed_data(),
                           .rows = axis_size(scores, 0),
                           .width = axis_size(scores, 1),
                           .k = axis_size(*indices, 1),
                           .starts = data_or_null<int>(starts),
                           .ends = data_or_null<int>(ends),
                           .indices = indices->typed_data()},
                          stream);
  });
}

ffi::Error index_scores(cudaStream_t stream, Any q, Floats weights, Ints sources, Ints ends, Any keys,
                        Floats scales, Ints table, ffi::Result<Floats> scores, int32_t format,
                        bool shares_keys) {
  return report_errors([&] {
    indexer::launch_scores({.element = element_type(q),
                            .tokens = axis_size(q, 0),
                            .heads = axis_size(q, 1),
                            .shares_keys = shares_keys,
                            .q = q.untyped_data(),
                            .weights = weights.typed_data(),
                            .sources = sources.typed_data(),
                            .ends = ends.typed_data(),
                            .keys = cache_of(keys, format, nullptr),
                            .scales = data_or_null<float>(scales),
                            .table = data_or_null<int>(table),
                            .table_width = static_cast<int>(table.dimensions().back()),
                            .scores = scores->typed_data(),
                            .width = axis_size(*scores, 1)},
                           stream);
  });
}

}  // namespace

XLA_FFI_DEFINE_HANDLER_SYMBOL(GatheredHandler, gathered_product,
                              bind_stream()
                                  .Arg<Any>()     // q
                                  .Arg<Any>()     // q_rope
                                  .Arg<Any>()     // second
                                  .Arg<Any>()     // rows
                                  .Arg<Ints>()    // indices
                                  .Arg<Ints>()    // lengths
                                  .Arg<Floats>()  // per_head
                                  .Arg<Floats>()  // delta
                                  .Arg<Floats>()  // per_key
                                  .Ret<Floats>()  // sums
                                  .Ret<Any>()     // dq
                                  .Ret<Any>()     // dq_rope
                                  .Ret<Any>()     // scratch
                                  .Attr<int32_t>("product")
                                  .Attr<float>("scale"),
                              {ffi::Traits::kCmdBufferCompatible});

XLA_FFI_DEFINE_HANDLER_SYMBOL(TopKHandler, top_k,
                              bind_stream()
                                  .Arg<Floats>()  // scores
                                  .Arg<Ints>()    // starts
                                  .Arg<Ints>()    // ends
                                  .Ret<Ints>(),   // indices
                              {ffi::Traits::kCmdBufferCompatible});

XLA_FFI_DEFINE_HANDLER_SYMBOL(IndexScoresHandler, index_scores,
                              bind_stream()
                                  .Arg<Any>()     // q
                                  .Arg<Floats>()  // weights
                                  .Arg<Ints>()    // sources
                                  .Arg<Ints>()    // ends
                                  .Arg<Any>()     // keys
                                  .Arg<Floats>()  // scales
                                  .Arg<Ints>()    // table
                                  .Ret<Floats>()  // scores
                                  .Attr<int32_t>("format")
                                  .Attr<bool>("shares_keys"),
                              {ffi::Traits::kCmdBufferCompatible});

}  // namespace jax_mla
