// The handlers that work on a paged cache.
#include "ffi/handlers.h"
#include "latent/decode.h"

namespace jax_mla {
namespace {

latent::Cache cache_of(const Any& buffer, int32_t format, const Floats& scale) {
  if (buffer.dimensions().size() != 4) return {.page_size = 1};  // Absent.
  return {.data = static_cast<uint8_t*>(buffer.untyped_data()),
          .format = static_cast<latent::Format>(format),
          .pages = axis_size(buffer, 0),
          .page_size = axis_size(buffer, 1),
          .kv_heads = axis_size(buffer, 2),
          .row_bytes = axis_size(buffer, 3) * static_cast<int>(ffi::ByteWidth(buffer.element_type())),
          .scale = data_or_null<float>(scale)};
}

ffi::Error plan(cudaStream_t stream, Ints lengths, ffi::Result<Ints> cuts, ffi::Result<Ints> stamp,
                int32_t rows, int32_t kv_heads) {
  return report_errors([&] {
    latent::launch_plan({.batch = axis_size(lengths, 0),
                         .rows = rows,
                         .kv_heads = kv_heads,
                         .lengths = lengths.typed_data(),
                         .cuts = static_cast<latent::Cut*>(cuts->untyped_data()),
                         .stamp = static_cast<latent::PlanStamp*>(stamp->untyped_data())},
                        stream);
  });
}

// A table of rank 3 lists slots for each token, and makes the call sparse.
ffi::Error decode(cudaStream_t stream, Any q_nope, Any q_rope, Any cache, Ints table, Ints lengths,
                  Any extra_cache, Ints extra_table, Ints extra_lengths, Floats sink, Floats descale_q,
                  Floats descale_k, Ints cuts, Ints stamp, ffi::Result<Any> out, ffi::Result<Floats> lse,
                  ffi::Result<Floats> max_logits, ffi::Result<Any> scratch, int32_t dim, float softmax_scale,
                  bool causal, int32_t format, int32_t extra_format) {
  const bool sparse = table.dimensions().size() == 3;
  const int tokens = sparse ? axis_size(*out, 1) : 1;
  const auto keys = [&](const Any& cache, int32_t format, const Ints& table, const Ints& lengths) {
    return latent::KeyParams{cache_of(cache, format, descale_k), table.typed_data(),
                             static_cast<int>(table.dimensions().back()), data_or_null<int>(lengths)};
  };
  return report_errors([&] {
    latent::launch_decode({.element = element_type(q_nope),
                           .sparse = sparse,
                           .tokens = tokens,
                           .batch = axis_size(*out, 0) * tokens,
                           .q_len = axis_size(*out, 1) / tokens,
                           .heads = axis_size(*out, 2),
                           .kv_heads = axis_size(cache, 2),
                           .dim = dim,
                           .dim_v = axis_size(*out, 3),
                           .q_nope = q_nope.untyped_data(),
                           .q_rope = q_rope.untyped_data(),
                           .nope_dim = axis_size(q_nope, 3),
                           .key_params = {keys(cache, format, table, lengths),
                                          keys(extra_cache, extra_format, extra_table, extra_lengths)},
                           .descale_q = data_or_null<float>(descale_q),
                           .sink = data_or_null<float>(sink),
                           .softmax_scale = softmax_scale,
                           .causal = causal,
                           .cuts = data_or_null<latent::Cut>(cuts),
                           .stamp = data_or_null<latent::PlanStamp>(stamp),
                           .out = out->untyped_data(),
                           .lse = lse->typed_data(),
                           .max_logits = data_or_null<float>(*max_logits),
                           .scratch = scratch->untyped_data()},
                          stream);
  });
}

// The result is the cache that was passed in, or with no slots, a new one.
ffi::Error write_rows(cudaStream_t stream, Any, Any nope, Any rope, Ints slots, Floats scale,
                      ffi::Result<Any> cache, int32_t format) {
  return report_errors([&] {
    const int nope_dim = axis_size(nope, 1), rope_dim = rope.element_count() == 0 ? 0 : axis_size(rope, 1);
    latent::launch_write_rows(cache_of(*cache, format, scale),
                              {element_type(nope), nope.untyped_data(), rope.untyped_data(),
                               axis_size(nope, 0), nope_dim, nope_dim + rope_dim},
                              data_or_null<int>(slots), stream);
  });
}

ffi::Error read_rows(cudaStream_t stream, Any cache, Ints slots, Floats scale, ffi::Result<Any> rows,
                     int32_t format) {
  return report_errors([&] {
    latent::launch_read_rows(cache_of(cache, format, scale), data_or_null<int>(slots), axis_size(*rows, 0),
                             axis_size(*rows, 1), rows->untyped_data(), stream);
  });
}

}  // namespace

XLA_FFI_DEFINE_HANDLER_SYMBOL(PlanHandler, plan,
                              bind_stream()
                                  .Arg<Ints>()  // lengths
                                  .Ret<Ints>()  // cuts
                                  .Ret<Ints>()  // stamp
                                  .Attr<int32_t>("rows")
                                  .Attr<int32_t>("kv_heads"),
                              {ffi::Traits::kCmdBufferCompatible});

XLA_FFI_DEFINE_HANDLER_SYMBOL(DecodeHandler, decode,
                              bind_stream()
                                  .Arg<Any>()     // q_nope
                                  .Arg<Any>()     // q_rope
                                  .Arg<Any>()     // cache
                                  .Arg<Ints>()    // table
                                  .Arg<Ints>()    // lengths
                                  .Arg<Any>()     // extra_cache
                                  .Arg<Ints>()    // extra_table
                                  .Arg<Ints>()    // extra_lengths
                                  .Arg<Floats>()  // sink
                                  .Arg<Floats>()  // descale_q
                                  .Arg<Floats>()  // descale_k
                                  .Arg<Ints>()    // cuts
                                  .Arg<Ints>()    // stamp
                                  .Ret<Any>()     // out
                                  .Ret<Floats>()  // lse
                                  .Ret<Floats>()  // max_logits
                                  .Ret<Any>()     // scratch
                                  .Attr<int32_t>("dim")
                                  .Attr<float>("softmax_scale")
                                  .Attr<bool>("causal")
                                  .Attr<int32_t>("format")
                                  .Attr<int32_t>("extra_format"),
                              {ffi::Traits::kCmdBufferCompatible});

XLA_FFI_DEFINE_HANDLER_SYMBOL(WriteRowsHandler, write_rows,
                              bind_stream()
                                  .Arg<Any>()     // cache
                                  .Arg<Any>()     // nope
                                  .Arg<Any>()     // rope
                                  .Arg<Ints>()    // slots
                                  .Arg<Floats>()  // scale
                                  .Ret<Any>()     // cache
                                  .Attr<int32_t>("format"),
                              {ffi::Traits::kCmdBufferCompatible});

XLA_FFI_DEFINE_HANDLER_SYMBOL(ReadRowsHandler, read_rows,
                              bind_stream()
                                  .Arg<Any>()     // cache
                                  .Arg<Ints>()    // slots
                                  .Arg<Floats>()  // scale
                                  .Ret<Any>()     // rows
                                  .Attr<int32_t>("format"),
                              {ffi::Traits::kCmdBufferCompatible});

}  // namespace jax_mla
