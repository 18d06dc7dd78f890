#include "trine/ternary.h"

#include <nanobind/stl/vector.h>

#include <string_view>

#include "bindings.h"
#include "call.h"
#include "core/fail.h"
#include "ops/decoder_ops.h"
#include "ops/packed_weight.h"

namespace trine::python {
namespace {

PackedFormat format_named(std::string_view name) {
  if (name != "row2" && name != "hf") {
    fail("TernaryWeight: format must be \"row2\" or \"hf\", got \"", name, "\"");
  }
  return name == "hf" ? PackedFormat::kHf : PackedFormat::kRow2;
}

TernaryScale scale_of(Call& call, nb::handle scale) {
  if (nb::isinstance<nb::float_>(scale)) return nb::cast<float>(scale);
  return call.view("scale", scale);
}

std::vector<int64_t> listed(const Dims& dims) { return {dims.begin(), dims.end()}; }

TernaryWeight from_trits(nb::handle trits, nb::handle scale) {
  Call call("TernaryWeight.from_trits", "trits", trits);
  const TernaryScale factor = scale_of(call, scale);
  return call.run([&](const Context& context) {
    return TernaryWeight::from_trits(context, call.first(), factor);
  });
}

TernaryWeight from_packed(nb::handle data, const char* format, nb::handle scale) {
  Call call("TernaryWeight.from_packed", "data", data);
  const TernaryScale factor = scale_of(call, scale);
  return call.run([&](const Context& context) {
    return TernaryWeight::from_packed(context, call.first(), format_named(format), factor);
  });
}

TernaryWeight from_dense(nb::handle matrix) {
  const Call call("TernaryWeight.from_dense", "matrix", matrix);
  return call.run(
      [&](const Context& context) { return TernaryWeight::from_dense(context, call.first()); });
}

TernaryWeight quantize(nb::handle matrix) {
  const Call call("TernaryWeight.quantize", "matrix", matrix);
  return call.run(
      [&](const Context& context) { return TernaryWeight::quantize(context, call.first()); });
}

nb::object call_ternary_linear(nb::handle x, const TernaryWeight& weight, nb::handle bias,
                               bool int8, nb::handle out) {
  Call call("ternary_linear", "x", x);
  const TernaryLinearOptions options{call.optional_view("bias", bias),
                                     int8 ? Activations::kInt8 : Activations::kFloat};
  const size_t bytes = ternary_linear_scratch(call.context(), call.first(), weight, options);
  Dims shape = call.first().shape();
  shape[shape.size() - 1] = weight.shape()[0];
  const Call::Output result = call.output(out, call.first().dtype(), shape);
  const Scratch scratch = call.scratch(bytes);
  call.run([&](const Context& context) {
    ternary_linear(context, call.first(), weight, result.view, scratch, options);
  });
  return call.result(result);
}

// The caller keeps the tiles alive.
TernaryWeight borrow_tiles(nb::handle tiles, int64_t rows, int64_t columns,
                           const std::vector<int64_t>& scale_shape) {
  const Call call("TernaryWeight", "tiles", tiles);
  return detail::PackedWeight::borrow(call.first(), rows, columns, Dims(scale_shape));
}

void dequantize_rows(const TernaryWeight& weight, nb::handle rows, nb::handle out) {
  Call call("TernaryWeight", "rows", rows);
  const Tensor floats = call.view("out", out);
  call.run([&](const Context& context) { embedding(context, weight, call.first(), floats); });
}

}  // namespace

void bind_ternary(nb::module_& module) {
  const auto host = [](nb::handle out) { return from_numpy(out, "TernaryWeight", "out"); };
  nb::class_<TernaryWeight>(module, "Weight")
      .def("shape", [](const TernaryWeight& self) { return listed(self.shape()); })
      .def("scale_shape", [](const TernaryWeight& self) { return listed(self.scale_shape()); })
      .def("packed_shape",
           [](const TernaryWeight& self, const char* format) {
             return listed(self.packed_shape(format_named(format)));
           })
      .def("nbytes", &TernaryWeight::nbytes)
      .def("device", [](const TernaryWeight& self) { return index_of(self.device()); })
      .def("trits", [=](const TernaryWeight& self, nb::handle out) { self.trits(host(out)); })
      .def("scale", [=](const TernaryWeight& self, nb::handle out) { self.scale(host(out)); })
      .def("to_packed", [=](const TernaryWeight& self, const char* format,
                            nb::handle out) { self.to_packed(format_named(format), host(out)); })
      .def("tiles", [](const TernaryWeight& self) { return detail::PackedWeight::of(self).tiles; })
      .def("dequantize_rows", dequantize_rows)
      .def("to", [](const TernaryWeight& self, int device) {
        const Context& context = context_for(device_at(device));
        const WithoutGil unlocked;
        return self.to(context);
      });
  define(module, "from_trits", from_trits);
  define(module, "from_packed", from_packed);
  define(module, "from_dense", from_dense);
  define(module, "quantize", quantize);
  define(module, "borrow_tiles", borrow_tiles);
  define(module, "ternary_linear", call_ternary_linear);
}

}  // namespace trine::python
