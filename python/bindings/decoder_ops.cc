// The decoder's public ops, and some private ones that are bound so that benchmarks can time them.
#include "ops/decoder_ops.h"

#include <nanobind/stl/string.h>

#include "bindings.h"
#include "call.h"
#include "ops/screen.h"

namespace trine::python {
namespace {

std::span<const SampleRow> sample_rows(const Tensor& bytes) {
  return {static_cast<const SampleRow*>(bytes.data()),
          bytes.elements() * size_of(bytes.dtype()) / sizeof(SampleRow)};
}

template <class Weight>
nb::object look_up(Call& call, const Weight& weight, int64_t width, const std::string& dtype) {
  const Tensor& ids = call.first();
  const Call::Output out =
      call.output(nb::none(), dtype_named(dtype).value_or(DType::kF32), {ids.elements(), width});
  call.run([&](const Context& context) { embedding(Launcher(context), weight, ids, out.view); });
  return call.result(out);
}

nb::object packed_embedding(const PackedWeight& weight, nb::handle ids, const std::string& dtype) {
  Call call("embedding", "ids", ids);
  return look_up(call, weight, weight.shape()[1], dtype);
}

nb::object dense_embedding(nb::handle w, nb::handle ids, const std::string& dtype) {
  Call call("embedding", "ids", ids);
  const Tensor weight = call.view("w", w);
  return look_up(call, weight, weight.rank() == 2 ? weight.size(1) : 0, dtype);
}

nb::object call_rms_norm(nb::handle x, nb::handle weight, nb::handle eps, nb::handle residual) {
  Call call("rms_norm", "x", x);
  const Tensor weights = call.view("weight", weight);
  RmsNormOptions options{.residual = call.optional_view("residual", residual)};
  options.eps = call.optional_number("eps", eps).value_or(options.eps);
  const Call::Output out = call.output(nb::none(), call.first().dtype(), call.first().shape());
  Call::Output sum;
  if (options.residual) {
    sum = call.output(nb::none(), options.residual->dtype(), call.first().shape());
    options.sum = sum.view;
  }
  call.run(
      [&](const Context& context) { rms_norm(context, call.first(), weights, out.view, options); });
  return options.sum ? nb::make_tuple(call.result(out), call.result(sum)) : call.result(out);
}

void call_rope(nb::handle q, nb::handle k, nb::handle positions, nb::handle frequencies,
               nb::handle interleaved) {
  Call call("rope", "q", q);
  const Tensor queries = call.written("q", q);
  const Tensor keys = call.written("k", k);
  const Tensor places = call.view("positions", positions);
  const Tensor turns = call.view("frequencies", frequencies);
  const RopeOptions options{call.flag("interleaved", interleaved)};
  call.run([&](const Context& context) { rope(context, queries, keys, places, turns, options); });
}

std::variant<int64_t, Tensor> integer_or_view(Call& call, const char* name, nb::handle value) {
  if (nb::hasattr(value, "__dlpack__")) return call.view(name, value);
  if (const std::optional<int64_t> number = call.optional_integer(name, value)) return *number;
  refuse_type(call.op(), name, "an integer or an array", value);
}

nb::object call_sample(nb::handle logits, nb::handle temperature, nb::handle top_k,
                       nb::handle top_p, nb::handle min_p, nb::handle seed) {
  Call call("sample", "logits", logits);
  const SampleOptions options{
      call.number_or_view("temperature", temperature), integer_or_view(call, "top_k", top_k),
      call.number_or_view("top_p", top_p), call.number_or_view("min_p", min_p),
      integer_or_view(call, "seed", seed)};
  const Scratch scratch = call.scratch(sample_scratch(call.context(), call.first()));
  const Call::Output tokens = call.output(nb::none(), DType::kI32, {call.first().size(0)});
  call.run([&](const Context& context) {
    sample(context, call.first(), tokens.view, scratch, options);
  });
  return call.result(tokens);
}

}  // namespace

void bind_decoder_ops(nb::module_& module) {
  define(module, "packed_embedding", packed_embedding);
  define(module, "dense_embedding", dense_embedding);
  define(module, "rms_norm", call_rms_norm);
  define(module, "rope", call_rope);
  define(module, "sample", call_sample);

  module.def("silu_gate", [](nb::handle gate, nb::handle up, nb::handle out) {
    Call call("gated_activation", "gate", gate);
    gated_activation(call.context(), Gate::kSilu, call.first(), call.view("up", up),
                     call.view("out", out));
  });
  module.def("dense_linear", [](nb::handle x, nb::handle weight, nb::handle out) {
    Call call("dense_linear", "x", x);
    dense_linear(call.context(), call.first(), {call.view("weight", weight)}, call.view("out", out),
                 call.scratch(dense_linear_scratch(call.context(), call.first())));
  });
  // The bytes of one row's options, which screened_logits takes as a tensor [count, bytes].
  module.def("sample_row", [](float temperature, int64_t top_k, float top_p, float uniform) {
    const SampleRow row{{.temperature = temperature, .top_k = top_k, .top_p = top_p}, uniform};
    return nb::bytes(&row, sizeof(row));
  });
  // Builds the screen of a head on the CPU, and uses it once.
  module.def("screened_logits",
             [](nb::handle x, nb::handle head, nb::handle options, nb::handle out) {
               Call call("screen", "x", x);
               const Tensor exact = call.view("head", head);
               const Screen screen(call.context(), exact, exact);
               const std::span rows = sample_rows(call.view("options", options));
               screen.logits(call.context(), call.first(), rows, call.view("out", out),
                             call.scratch(screen.scratch_bytes(call.context(), std::ssize(rows))));
             });
}

}  // namespace trine::python
