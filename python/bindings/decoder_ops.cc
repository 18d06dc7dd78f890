// The decoder's private ops, bound only so that the benchmarks can time them.
#include "ops/decoder_ops.h"

#include "bindings.h"
#include "call.h"
#include "ops/screen.h"

namespace trine::python {
namespace {

std::span<const SampleRow> sample_rows(const Tensor& bytes) {
  return {static_cast<const SampleRow*>(bytes.data()),
          bytes.elements() * size_of(bytes.dtype()) / sizeof(SampleRow)};
}

}  // namespace

void bind_decoder_ops(nb::module_& module) {
  module.def("embedding", [](nb::handle table, nb::handle ids, nb::handle out) {
    Call call("embedding", "table", table);
    embedding(call.context(), call.first(), call.view("ids", ids), call.view("out", out));
  });
  module.def("rms_norm", [](nb::handle x, nb::handle weight, float epsilon, nb::handle out) {
    Call call("rms_norm", "x", x);
    rms_norm(call.context(), call.first(), call.view("weight", weight), epsilon,
             call.view("out", out));
  });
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
  // The bytes of one row's options, which sample() takes as a tensor [count, bytes].
  module.def("sample_row", [](float temperature, int64_t top_k, float top_p, float uniform) {
    const SampleRow row{{.temperature = temperature, .top_k = top_k, .top_p = top_p}, uniform};
    return nb::bytes(&row, sizeof(row));
  });
  module.def("sample", [](nb::handle logits, nb::handle options, nb::handle tokens) {
    Call call("sample", "logits", logits);
    sample(call.context(), call.first(), sample_rows(call.view("options", options)),
           call.view("tokens", tokens), call.scratch(sample_scratch(call.first())));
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
