#include "trine/attention.h"

#include <nanobind/stl/optional.h>

#include "bindings.h"
#include "call.h"

namespace trine::python {
namespace {

void call_cache_write(nb::handle k, nb::handle v, nb::handle k_cache, nb::handle v_cache,
                      nb::handle slots) {
  Call call("cache_write", "k", k);
  const Tensor values = call.view("v", v);
  const Tensor keys_to = call.view("k_cache", k_cache);
  const Tensor values_to = call.view("v_cache", v_cache);
  const Tensor indices = call.view("slots", slots);
  call.run([&](const Context& context) {
    cache_write(context, call.first(), values, keys_to, values_to, indices);
  });
}

nb::object call_paged_attention(nb::handle q, nb::handle k_cache, nb::handle v_cache,
                                nb::handle page_table, nb::handle seq_lens, nb::handle q_starts,
                                bool causal, std::optional<float> scale, nb::handle out) {
  Call call("paged_attention", "q", q);
  const Tensor keys = call.view("k_cache", k_cache);
  const Tensor values = call.view("v_cache", v_cache);
  const Tensor table = call.view("page_table", page_table);
  const Tensor lengths = call.view("seq_lens", seq_lens);
  const PagedAttentionOptions options{call.optional_view("q_starts", q_starts), causal, scale};
  const Call::Output result = call.output(out, call.first().dtype(), call.first().shape());
  const Scratch scratch = call.scratch(paged_attention_scratch(call.context(), call.first()));
  call.run([&](const Context& context) {
    paged_attention(context, call.first(), keys, values, table, lengths, result.view, scratch,
                    options);
  });
  return call.result(result);
}

nb::object call_attention(nb::handle q, nb::handle k, nb::handle v, bool causal,
                          std::optional<float> scale, nb::handle out) {
  Call call("attention", "q", q);
  const Tensor keys = call.view("k", k);
  const Tensor values = call.view("v", v);
  const Call::Output result = call.output(out, call.first().dtype(), call.first().shape());
  const Scratch scratch = call.scratch(attention_scratch(call.context(), call.first()));
  call.run([&](const Context& context) {
    attention(context, call.first(), keys, values, result.view, scratch, {causal, scale});
  });
  return call.result(result);
}

}  // namespace

void bind_attention(nb::module_& module) {
  define(module, "cache_write", call_cache_write);
  define(module, "paged_attention", call_paged_attention);
  define(module, "attention", call_attention);
}

}  // namespace trine::python
