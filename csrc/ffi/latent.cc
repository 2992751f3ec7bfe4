// The handlers that work on a paged cache.
#include "ffi/handlers.h"
#include "latent/decode.h"

namespace jax_mla {
namespace {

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

latent::UnitLists lists_of(const Ints& units, const Ints& counts) {
  return {data_or_null<latent::ListedUnit>(units), counts.typed_data(),
          units.element_count() == 0 ? 0 : axis_size(units, 1)};
}

latent::MaskParams mask_of(Integers rule, const Ints& starts, const Ints& bounds) {
  return {{rule[0], rule[1], rule[2]}, data_or_null<int>(starts), data_or_null<Interval>(bounds)};
}

ffi::Error list_units(cudaStream_t stream, Ints boundaries, Ints lengths, Ints starts, Ints bounds,
                      ffi::Result<Ints> units, ffi::Result<Ints> counts, Integers shape, Integers rule,
                      int32_t max_q_len) {
  return report_errors([&] {
    latent::ListParams params = {decode_shape(shape.begin())};
    params.max_q_len = max_q_len;
    params.boundaries = boundaries.typed_data();
    params.lengths = lengths.typed_data();
    params.mask = mask_of(rule, starts, bounds);
    params.lists = lists_of(*units, *counts);
    latent::launch_list_units(params, stream);
  });
}

ffi::Error decode(cudaStream_t stream, Any q_nope, Any q_rope, Any cache, Ints table, Ints lengths,
                  Any extra_cache, Ints extra_table, Ints extra_lengths, Ints starts, Ints bounds, Any tree,
                  Any unseen, Floats sink, Floats descale_q, Floats descale_k, Ints cuts, Ints stamp,
                  Ints units, Ints unit_counts, ffi::Result<Any> out, ffi::Result<Floats> lse,
                  ffi::Result<Floats> max_logits, ffi::Result<Any> scratch, Integers shape, Integers rule,
                  Integers formats, float softmax_scale) {
  const auto keys = [&](const Any& cache, int32_t format, const Ints& table, const Ints& lengths) {
    return latent::KeyParams{cache_of(cache, format, data_or_null<float>(descale_k)), table.typed_data(),
                             static_cast<int>(table.dimensions().back()), data_or_null<int>(lengths)};
  };
  return report_errors([&] {
    latent::DecodeParams params = {decode_shape(shape.begin())};
    params.q_nope = q_nope.untyped_data();
    params.q_rope = q_rope.untyped_data();
    params.nope_dim = axis_size(q_nope, 3);
    params.key_params[0] = keys(cache, formats.front(), table, lengths);
    params.key_params[1] = keys(extra_cache, formats.back(), extra_table, extra_lengths);
    params.descale_q = data_or_null<float>(descale_q);
    params.sink = data_or_null<float>(sink);
    params.softmax_scale = softmax_scale;
    params.mask = mask_of(rule, starts, bounds);
    params.mask.tree = data_or_null<bool>(tree);
    params.mask.unseen = data_or_null<bool>(unseen);
    params.mask.tree_width = static_cast<int>(tree.dimensions().back());
    params.lists = lists_of(units, unit_counts);
    params.cuts = data_or_null<latent::Cut>(cuts);
    params.stamp = data_or_null<latent::PlanStamp>(stamp);
    params.out = out->untyped_data();
    params.lse = lse->typed_data();
    params.max_logits = data_or_null<float>(*max_logits);
    params.scratch = scratch->untyped_data();
    latent::launch_decode(params, stream);
  });
}

// The result is the cache that was passed in, or with no slots, a new one.
ffi::Error write_rows(cudaStream_t stream, Any, Any nope, Any rope, Ints slots, Floats scale,
                      ffi::Result<Any> cache, int32_t format) {
  return report_errors([&] {
    const int nope_dim = axis_size(nope, 1), rope_dim = rope.element_count() == 0 ? 0 : axis_size(rope, 1);
    latent::launch_write_rows(cache_of(*cache, format, data_or_null<float>(scale)),
                              {element_type(nope), nope.untyped_data(), rope.untyped_data(),
                               axis_size(nope, 0), nope_dim, nope_dim + rope_dim},
                              data_or_null<int>(slots), stream);
  });
}

ffi::Error read_rows(cudaStream_t stream, Any cache, Ints slots, Floats scale, ffi::Result<Any> rows,
                     int32_t format) {
  return report_errors([&] {
    latent::launch_read_rows(cache_of(cache, format, data_or_null<float>(scale)), data_or_null<int>(slots),
                             axis_size(*rows, 0), axis_size(*rows, 1), rows->untyped_data(), stream);
  });
}

}  // namespace

latent::DecodeShape decode_shape(const int32_t* fields) {
  const auto next = [&] { return *fields++; };
  const auto flag = [&] { return next() != 0; };
  return {static_cast<ElementType>(next()),
          flag(),
          flag(),
          flag(),
          flag(),
          flag(),
          next(),
          next(),
          next(),
          next(),
          next(),
          next(),
          next(),
          next()};
}

XLA_FFI_DEFINE_HANDLER_SYMBOL(ListUnitsHandler, list_units,
                              bind_stream()
                                  .Arg<Ints>()  // boundaries
                                  .Arg<Ints>()  // lengths
                                  .Arg<Ints>()  // starts
                                  .Arg<Ints>()  // bounds
                                  .Ret<Ints>()  // units
                                  .Ret<Ints>()  // counts
                                  .Attr<Integers>("shape")
                                  .Attr<Integers>("rule")
                                  .Attr<int32_t>("max_q_len"),
                              {ffi::Traits::kCmdBufferCompatible});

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
                                  .Arg<Ints>()    // starts
                                  .Arg<Ints>()    // bounds
                                  .Arg<Any>()     // tree
                                  .Arg<Any>()     // unseen
                                  .Arg<Floats>()  // sink
                                  .Arg<Floats>()  // descale_q
                                  .Arg<Floats>()  // descale_k
                                  .Arg<Ints>()    // cuts
                                  .Arg<Ints>()    // stamp
                                  .Arg<Ints>()    // units
                                  .Arg<Ints>()    // unit_counts
                                  .Ret<Any>()     // out
                                  .Ret<Floats>()  // lse
                                  .Ret<Floats>()  // max_logits
                                  .Ret<Any>()     // scratch
                                  .Attr<Integers>("shape")
                                  .Attr<Integers>("rule")
                                  .Attr<Integers>("formats")
                                  .Attr<float>("softmax_scale"),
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
