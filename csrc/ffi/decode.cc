#include "latent/decode.h"

#include "ffi/handlers.h"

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

ffi::Error decode(cudaStream_t stream, ffi::AnyBuffer q_nope, ffi::AnyBuffer q_rope, ffi::AnyBuffer cache,
                  Ints block_table, Ints lengths, Floats sink, Ints cuts, Ints stamp,
                  ffi::Result<ffi::AnyBuffer> out, ffi::Result<Floats> lse,
                  ffi::Result<ffi::AnyBuffer> scratch, int32_t dim, float softmax_scale, bool causal) {
  return report_errors([&] {
    latent::launch_decode({.element = element_type(q_nope),
                           .batch = axis_size(*out, 0),
                           .q_len = axis_size(*out, 1),
                           .heads = axis_size(*out, 2),
                           .kv_heads = axis_size(cache, 2),
                           .dim = dim,
                           .dim_v = axis_size(*out, 3),
                           .q_nope = q_nope.untyped_data(),
                           .q_rope = q_rope.untyped_data(),
                           .nope_dim = axis_size(q_nope, 3),
                           .cache = cache.untyped_data(),
                           .pages = axis_size(cache, 0),
                           .page_size = axis_size(cache, 1),
                           .row_width = axis_size(cache, 3),
                           .block_table = block_table.typed_data(),
                           .max_pages = axis_size(block_table, 1),
                           .lengths = lengths.typed_data(),
                           .sink = data_or_null<float>(sink),
                           .softmax_scale = softmax_scale,
                           .causal = causal,
                           .cuts = data_or_null<latent::Cut>(cuts),
                           .stamp = data_or_null<latent::PlanStamp>(stamp),
                           .out = out->untyped_data(),
                           .lse = lse->typed_data(),
                           .scratch = scratch->untyped_data()},
                          stream);
  });
}

}  // namespace

XLA_FFI_DEFINE_HANDLER_SYMBOL(PlanHandler, plan,
                              ffi::Ffi::Bind()
                                  .Ctx<ffi::PlatformStream<cudaStream_t>>()
                                  .Arg<Ints>()  // lengths
                                  .Ret<Ints>()  // cuts
                                  .Ret<Ints>()  // stamp
                                  .Attr<int32_t>("rows")
                                  .Attr<int32_t>("kv_heads"),
                              {ffi::Traits::kCmdBufferCompatible});

XLA_FFI_DEFINE_HANDLER_SYMBOL(DecodeHandler, decode,
                              ffi::Ffi::Bind()
                                  .Ctx<ffi::PlatformStream<cudaStream_t>>()
                                  .Arg<ffi::AnyBuffer>()  // q_nope
                                  .Arg<ffi::AnyBuffer>()  // q_rope
                                  .Arg<ffi::AnyBuffer>()  // cache
                                  .Arg<Ints>()            // block_table
                                  .Arg<Ints>()            // lengths
                                  .Arg<Floats>()          // sink
                                  .Arg<Ints>()            // cuts
                                  .Arg<Ints>()            // stamp
                                  .Ret<ffi::AnyBuffer>()  // out
                                  .Ret<Floats>()          // lse
                                  .Ret<ffi::AnyBuffer>()  // scratch
                                  .Attr<int32_t>("dim")
                                  .Attr<float>("softmax_scale")
                                  .Attr<bool>("causal"),
                              {ffi::Traits::kCmdBufferCompatible});

}  // namespace jax_mla
