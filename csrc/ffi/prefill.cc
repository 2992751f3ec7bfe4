#include "prefill/prefill.h"

#include "ffi/handlers.h"

namespace jax_mla {
namespace {

using prefill::Columns;
using prefill::Matrix;

// Columns [first, first + width) of an array [batch, tokens, heads, row], which is empty if it is absent.
Columns columns_of(const Any& buffer, int first = 0, int width = -1) {
  if (buffer.element_count() == 0) return {};
  const int row_width = axis_size(buffer, 3);
  return {static_cast<uint16_t*>(buffer.untyped_data()) + first, axis_size(buffer, 0) * axis_size(buffer, 1),
          axis_size(buffer, 2), row_width, width < 0 ? row_width : width};
}

// Both handlers start with these operands and attributes.
auto bind_inputs() {
  return bind_stream()
      .Arg<Any>()                 // q
      .Arg<Any>()                 // q_rope
      .Arg<Any>()                 // k
      .Arg<Any>()                 // k_rope
      .Arg<Any>()                 // v
      .Arg<Ints>()                // sequences
      .Arg<Ints>()                // own_tags
      .Arg<Ints>()                // other_tags
      .Arg<Any>()                 // classes
      .Ret<Ints>()                // claimed_items
      .Attr<Integers>("columns")  // First column and width of q, k and v, which may be one packed array.
      .Attr<Integers>("rule")
      .Attr<float>("softmax_scale");
}

// Makes a handler of a function that takes the inputs as one struct, and then `Rest`.
template <class... Rest>
auto with_inputs(void (*body)(cudaStream_t, const prefill::Inputs&, Rest...)) {
  return [body](cudaStream_t stream, Any q, Any q_rope, Any k, Any k_rope, Any v, Ints sequences,
                Ints own_tags, Ints other_tags, Any classes, ffi::Result<Ints> claimed_items,
                Integers columns, Integers rule, float softmax_scale, Rest... rest) {
    return report_errors([&] {
      const bool tagged = classes.element_count() > 0;
      body(stream,
           {.element = element_type(q),
            .q = {columns_of(q, columns[0], columns[1]), columns_of(q_rope)},
            .k = {columns_of(k, columns[2], columns[3]), columns_of(k_rope)},
            .v = {columns_of(v, columns[4], columns[5])},
            .softmax_scale = softmax_scale,
            .schedule = {.sequences = data_or_null<prefill::Sequence>(sequences),
                         .sequence_count = axis_size(sequences, 0) - 1,
                         .rule = {rule[0], rule[1], rule[2]},
                         .own_tags = data_or_null<prefill::Tag>(own_tags),
                         .other_tags = data_or_null<prefill::Tag>(other_tags),
                         .classes = data_or_null<prefill::TileClass>(classes),
                         .own_tiles = tagged ? axis_size(classes, 1) : 0,
                         .other_tiles = tagged ? axis_size(classes, 2) : 0,
                         .claimed_items = claimed_items->typed_data()}},
           rest...);
    });
  };
}

void forward(cudaStream_t stream, const prefill::Inputs& inputs, Floats sink, ffi::Result<Any> out,
             ffi::Result<Floats> lse, ffi::Result<Floats> max_logits) {
  prefill::launch_forward({inputs,
                           data_or_null<float>(sink),
                           {columns_of(*out)},
                           lse->typed_data(),
                           data_or_null<float>(*max_logits)},
                          stream);
}

// The gradients that are not empty choose the pass.
void backward(cudaStream_t stream, const prefill::Inputs& inputs, Any d_out, Floats log2_sum_exp,
              Floats delta, ffi::Result<Any> dq, ffi::Result<Any> dq_rope, ffi::Result<Any> dk,
              ffi::Result<Any> dk_rope, ffi::Result<Any> dv, ffi::Result<Floats> dq_sums) {
  using enum prefill::Pass;
  const prefill::Pass pass = dq->element_count() == 0 ? kKeys : dk->element_count() == 0 ? kQueries : kAll;
  prefill::launch_backward({inputs,
                            pass,
                            {columns_of(d_out)},
                            log2_sum_exp.typed_data(),
                            delta.typed_data(),
                            {columns_of(*dq), columns_of(*dq_rope)},
                            {columns_of(*dk), columns_of(*dk_rope)},
                            {columns_of(*dv)},
                            dq_sums->typed_data()},
                           stream);
}

}  // namespace

XLA_FFI_DEFINE_HANDLER_SYMBOL(PrefillForwardHandler, with_inputs(forward),
                              bind_inputs()
                                  .Arg<Floats>()   // sink
                                  .Ret<Any>()      // out
                                  .Ret<Floats>()   // lse
                                  .Ret<Floats>(),  // max_logits
                              {ffi::Traits::kCmdBufferCompatible});

XLA_FFI_DEFINE_HANDLER_SYMBOL(PrefillBackwardHandler, with_inputs(backward),
                              bind_inputs()
                                  .Arg<Any>()      // d_out
                                  .Arg<Floats>()   // log2_sum_exp
                                  .Arg<Floats>()   // delta
                                  .Ret<Any>()      // dq
                                  .Ret<Any>()      // dq_rope
                                  .Ret<Any>()      // dk
                                  .Ret<Any>()      // dk_rope
                                  .Ret<Any>()      // dv
                                  .Ret<Floats>(),  // dq_sums
                              {ffi::Traits::kCmdBufferCompatible});

}  // namespace jax_mla
