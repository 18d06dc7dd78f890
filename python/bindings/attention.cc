#include "trine/attention.h"

#include <algorithm>
#include <string>

#include "bindings.h"
#include "call.h"
#include "core/fail.h"
#include "ops/cache_checks.h"

namespace trine::python {
namespace {

// A copy of a list, so that its arrays outlive the call whatever another thread does to it.
nb::tuple as_tuple(const char* op, const char* name, const char* expected, nb::handle arrays) {
  if (!nb::isinstance<nb::tuple>(arrays) && !nb::isinstance<nb::list>(arrays)) {
    refuse_type(op, name, expected, arrays);
  }
  return nb::tuple(arrays);
}

// A result like the call's first array, with the head size of `values`, and its LSE if that is
// wanted.
class Results {
 public:
  Results(Call& call, const Tensor& values, nb::handle given, bool with_lse) {
    const DType dtype = call.first().dtype();
    const Dims shape = with_dim_of(call.first(), values);
    if (!with_lse) {
      out_ = call.output(given, dtype, shape);
      return;
    }
    const nb::tuple pair = given.is_none()
                               ? nb::make_tuple(given, given)
                               : as_tuple(call.op(), "out", "a tuple (out, lse)", given);
    if (pair.size() != 2) {
      fail(call.op(), ": out must be a tuple (out, lse), got a length of ", pair.size());
    }
    const Dims rows(std::span(shape.begin(), std::max(shape.size() - 1, 0)));
    out_ = call.output(pair[0], dtype, shape);
    lse_ = call.output(pair[1], DType::kF32, rows);
  }

  const Tensor& out() const { return out_.view; }
  std::optional<Tensor> lse() const {
    return lse_.object.is_valid() ? std::optional(lse_.view) : std::nullopt;
  }

  nb::object to_python(const Call& call) const {
    if (!lse()) return call.result(out_);
    return nb::make_tuple(call.result(out_), call.result(lse_));
  }

 private:
  Call::Output out_;
  Call::Output lse_;
};

std::optional<WindowSize> window_size(const Call& call, nb::handle pair) {
  if (pair.is_none()) return std::nullopt;
  const auto side = [&](int index) {
    return call.optional_integer("window", pair[index]).value_or(-1);
  };
  return WindowSize{side(0), side(1)};
}

// The options that both kinds of attention have. `softmax` is a _Softmax of _core.pyi.
template <class Options>
Options shared_options(Call& call, const nb::tuple& softmax, const std::optional<Tensor>& lse) {
  Options options;
  options.causal = call.flag("causal", softmax[0]);
  options.scale = call.optional_number("scale", softmax[1]);
  options.window = call.optional_integer("window", softmax[2]);
  options.window_size = window_size(call, softmax[3]);
  options.softcap = call.optional_number("softcap", softmax[4]);
  options.alibi_slopes = call.optional_view("alibi_slopes", softmax[5]);
  options.sinks = call.optional_view("sinks", softmax[6]);
  options.batch_invariant = call.flag("batch_invariant", softmax[7]);
  options.lse = lse;
  return options;
}

void call_cache_write(nb::handle k, nb::handle v, nb::handle k_cache, nb::handle v_cache,
                      nb::handle slots, nb::handle k_scale, nb::handle v_scale, nb::handle padded) {
  Call call("cache_write", "k", k);
  const Tensor values = call.view("v", v);
  const Tensor keys_to = call.written("k_cache", k_cache);
  const Tensor values_to = call.written("v_cache", v_cache);
  const Tensor indices = call.view("slots", slots);
  const CacheWriteOptions options{.k_scale = call.number_or_view("k_scale", k_scale),
                                  .v_scale = call.number_or_view("v_scale", v_scale),
                                  .padded = call.flag("padded", padded)};
  call.run([&](const Context& context) {
    cache_write(context, call.first(), values, keys_to, values_to, indices, options);
  });
}

nb::object call_paged_attention(nb::handle q, nb::handle k_cache, nb::handle v_cache,
                                nb::handle page_table, nb::handle seq_lens, nb::handle q_starts,
                                nb::handle tree, nb::handle k_scale, nb::handle v_scale,
                                const nb::tuple& softmax, nb::handle return_lse, nb::handle out) {
  Call call("paged_attention", "q", q);
  const Tensor keys = call.view("k_cache", k_cache);
  const Tensor values = call.view("v_cache", v_cache);
  const Tensor table = call.view("page_table", page_table);
  const Tensor lengths = call.view("seq_lens", seq_lens);
  const Results results(call, values, out, call.flag("return_lse", return_lse));
  auto options = shared_options<PagedAttentionOptions>(call, softmax, results.lse());
  options.q_starts = call.optional_view("q_starts", q_starts);
  options.tree = call.optional_view("tree", tree);
  options.k_scale = call.number_or_view("k_scale", k_scale);
  options.v_scale = call.number_or_view("v_scale", v_scale);
  const Scratch scratch =
      call.scratch(paged_attention_scratch(call.context(), call.first(), values, options));
  call.run([&](const Context& context) {
    paged_attention(context, call.first(), keys, values, table, lengths, results.out(), scratch,
                    options);
  });
  return results.to_python(call);
}

nb::object call_attention(nb::handle q, nb::handle k, nb::handle v, nb::handle q_starts,
                          nb::handle kv_starts, const nb::tuple& softmax, nb::handle return_lse,
                          nb::handle out) {
  Call call("attention", "q", q);
  const Tensor keys = call.view("k", k);
  const Tensor values = call.view("v", v);
  const Results results(call, values, out, call.flag("return_lse", return_lse));
  auto options = shared_options<AttentionOptions>(call, softmax, results.lse());
  options.q_starts = call.optional_view("q_starts", q_starts);
  options.kv_starts = call.optional_view("kv_starts", kv_starts);
  const Scratch scratch =
      call.scratch(attention_scratch(call.context(), call.first(), values, options));
  call.run([&](const Context& context) {
    attention(context, call.first(), keys, values, results.out(), scratch, options);
  });
  return results.to_python(call);
}

// `forward` is (k, v, out, lse, q_starts, kv_starts). `gradients` is (out, q, k, v, lse, sinks), in
// the order of AttentionGradients.
void call_attention_backward(nb::handle q, const nb::tuple& forward, const nb::tuple& softmax,
                             const nb::tuple& gradients) {
  Call call("attention_backward", "q", q);
  const Tensor keys = call.view("k", forward[0]);
  const Tensor values = call.view("v", forward[1]);
  const Tensor out = call.view("out", forward[2]);
  auto options = shared_options<AttentionOptions>(call, softmax, call.view("lse", forward[3]));
  options.q_starts = call.optional_view("q_starts", forward[4]);
  options.kv_starts = call.optional_view("kv_starts", forward[5]);
  const AttentionGradients views{call.view("the gradient of out", gradients[0]),
                                 call.view("the gradient of q", gradients[1]),
                                 call.view("the gradient of k", gradients[2]),
                                 call.view("the gradient of v", gradients[3]),
                                 call.optional_view("the gradient of lse", gradients[4]),
                                 call.optional_view("the gradient of sinks", gradients[5])};
  const Scratch scratch = call.scratch(attention_backward_scratch(call.context(), call.first()));
  call.run([&](const Context& context) {
    attention_backward(context, call.first(), keys, values, out, views, scratch, options);
  });
}

std::vector<Tensor> view_each(Call& call, const std::string& name, const nb::tuple& arrays) {
  std::vector<Tensor> views;
  views.reserve(arrays.size());
  for (const nb::handle array : arrays) {
    views.push_back(call.view((name + '[' + std::to_string(views.size()) + ']').c_str(), array));
  }
  return views;
}

nb::object call_merge_attention(nb::handle outs, nb::handle lses, nb::handle out) {
  constexpr const char* kOp = "merge_attention";
  const nb::tuple out_arrays = as_tuple(kOp, "outs", "a list of arrays", outs);
  const nb::tuple lse_arrays = as_tuple(kOp, "lses", "a list of arrays", lses);
  if (nb::len(out_arrays) == 0) fail(kOp, ": outs must hold at least one result, got none");
  Call call(kOp, "outs[0]", out_arrays[0]);
  const std::vector<Tensor> out_parts = view_each(call, "outs", out_arrays);
  const std::vector<Tensor> lse_parts = view_each(call, "lses", lse_arrays);
  const Results results(call, call.first(), out, true);
  call.run([&](const Context& context) {
    merge_attention(context, out_parts, lse_parts, results.out(), results.lse().value_or(Tensor()));
  });
  return results.to_python(call);
}

}  // namespace

void bind_attention(nb::module_& module) {
  define(module, "cache_write", call_cache_write);
  define(module, "paged_attention", call_paged_attention);
  define(module, "attention", call_attention);
  define(module, "attention_backward", call_attention_backward);
  define(module, "merge_attention", call_merge_attention);
}

}  // namespace trine::python
