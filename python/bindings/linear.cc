#include "trine/linear.h"

#include <nanobind/stl/vector.h>

#include <optional>
#include <span>
#include <string_view>

#include "bindings.h"
#include "call.h"
#include "core/fail.h"
#include "ops/decoder_ops.h"
#include "ops/linear_checks.h"
#include "ops/packing.h"
#include "ops/rounded_linear.h"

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

// Both kinds of weight reach Python as one type, which its two classes wrap.
template <class Make>
PackedWeight packed(const Call& call, const Make& make) {
  return PackedWeight::of(call.run(make));
}

PackedWeight from_trits(nb::handle trits, nb::handle scale) {
  Call call("TernaryWeight.from_trits", "trits", trits);
  const TernaryScale factor = scale_of(call, scale);
  return packed(call, [&](const Context& context) {
    return TernaryWeight::from_trits(context, call.first(), factor);
  });
}

PackedWeight from_packed(nb::handle data, const char* format, nb::handle scale) {
  Call call("TernaryWeight.from_packed", "data", data);
  const TernaryScale factor = scale_of(call, scale);
  return packed(call, [&](const Context& context) {
    return TernaryWeight::from_packed(context, call.first(), format_named(format), factor);
  });
}

PackedWeight from_dense(nb::handle matrix) {
  const Call call("TernaryWeight.from_dense", "matrix", matrix);
  return packed(call, [&](const Context& context) {
    return TernaryWeight::from_dense(context, call.first());
  });
}

PackedWeight quantize(nb::handle matrix) {
  const Call call("TernaryWeight.quantize", "matrix", matrix);
  return packed(
      call, [&](const Context& context) { return TernaryWeight::quantize(context, call.first()); });
}

int bits_of(const Call& call, nb::handle bits) {
  int value = 0;
  if (!nb::try_cast(bits, value)) refuse_type(call.op(), "bits", "4 or 8", bits);
  return value;
}

PackedWeight from_codes(nb::handle codes, nb::handle scale, nb::handle bits, nb::handle offset) {
  Call call("IntWeight.from_codes", "codes", codes);
  const Tensor scales = call.view("scale", scale);
  const int width = bits_of(call, bits);
  const std::optional<Tensor> offsets = call.optional_view("offset", offset);
  return packed(call, [&](const Context& context) {
    return IntWeight::from_codes(context, call.first(), scales, width, offsets);
  });
}

PackedWeight quantize_to_integers(nb::handle matrix, nb::handle bits, nb::handle group) {
  const Call call("IntWeight.quantize", "matrix", matrix);
  const int width = bits_of(call, bits);
  const std::optional<int64_t> columns = call.optional_integer("group", group);
  return packed(call, [&](const Context& context) {
    return IntWeight::quantize(context, call.first(), width, columns);
  });
}

LinearOptions options_of(Call& call, nb::handle bias, bool int8) {
  return {call.optional_view("bias", bias), int8 ? Activations::kInt8 : Activations::kFloat};
}

// Calls multiply(context, out, scratch). The query for `bytes` has checked the shapes.
template <class Multiply>
nb::object product(Call& call, const Dims& weight, nb::handle out, size_t bytes,
                   const Multiply& multiply) {
  const Tensor& x = call.first();
  const Call::Output result = call.output(out, x.dtype(), linear_result_shape(x, weight));
  const Scratch scratch = call.scratch(bytes);
  call.run([&](const Context& context) { multiply(context, result.view, scratch); });
  return call.result(result);
}

nb::object multiply_packed(const char* op, nb::handle x, const PackedWeight& weight,
                           nb::handle bias, bool int8, nb::handle out) {
  Call call(op, "x", x);
  const LinearOptions options = options_of(call, bias, int8);
  const size_t bytes = packed_linear_scratch(op, call.context(), call.first(), weight, options);
  return product(call, weight.shape(), out, bytes,
                 [&](const Context& context, const Tensor& result, Scratch scratch) {
                   packed_linear(op, context, call.first(), weight, result, scratch, options);
                 });
}

nb::object multiply_dense(nb::handle x, nb::handle w, nb::handle bias, bool int8, nb::handle out) {
  Call call("linear", "x", x);
  const Tensor weight = call.view("w", w);
  const LinearOptions options = options_of(call, bias, int8);
  const size_t bytes = linear_scratch(call.context(), call.first(), weight, options);
  return product(call, weight.shape(), out, bytes,
                 [&](const Context& context, const Tensor& result, Scratch scratch) {
                   linear(context, call.first(), weight, result, scratch, options);
                 });
}

void call_quantize_rows(nb::handle x, nb::handle codes, nb::handle units) {
  Call call("BitLinear", "x", x);
  const QuantizedRows rows{call.view("codes", codes), call.view("units", units)};
  call.run([&](const Context& context) { quantize_rows(context, call.first(), rows); });
}

void call_rounded_linear(nb::handle codes, nb::handle units, nb::handle w, nb::handle bias,
                         nb::handle out, nb::handle scale) {
  Call call("BitLinear", "codes", codes);
  const QuantizedRows rows{call.first(), call.view("units", units)};
  const Tensor weight = call.view("weight", w);
  const std::optional<Tensor> added = call.optional_view("bias", bias);
  const Tensor result = call.view("out", out);
  const Tensor found = call.view("scale", scale);
  const Scratch scratch = call.scratch(rounded_linear_scratch(call.context(), weight));
  call.run([&](const Context& context) {
    rounded_linear(context, rows, weight, added, result, found, scratch);
  });
}

// All that a weight is besides its tiles, as numbers that a PyTorch op can take. The fields below
// are followed by the shape of the scales.
enum LayoutField { kRows, kColumns, kBits, kHasOffsets, kHalfScales, kExactInBf16, kLayoutFields };

std::vector<int64_t> layout_of(const PackedWeight& weight) {
  const WeightPanels& panels = weight.panels;
  std::vector<int64_t> layout{panels.rows,        panels.columns,     panels.bits,
                              panels.has_offsets, panels.half_scales, panels.exact_in_bf16};
  layout.insert(layout.end(), weight.scale_shape.begin(), weight.scale_shape.end());
  return layout;
}

// The caller keeps the tiles alive.
PackedWeight borrow_tiles(nb::handle tiles, const std::vector<int64_t>& layout) {
  const Call call("linear", "tiles", tiles);
  if (layout.size() < kLayoutFields) fail("linear: the weight's layout is incomplete");
  return PackedWeight::borrow(call.first(),
                              {.rows = layout[kRows],
                               .columns = layout[kColumns],
                               .bits = static_cast<int>(layout[kBits]),
                               .has_offsets = layout[kHasOffsets] != 0,
                               .half_scales = layout[kHalfScales] != 0,
                               .exact_in_bf16 = layout[kExactInBf16] != 0},
                              Dims(std::span(layout).subspan(kLayoutFields)));
}

void dequantize_rows(const PackedWeight& weight, nb::handle rows, nb::handle out) {
  Call call("linear", "rows", rows);
  const Tensor floats = call.view("out", out);
  call.run([&](const Context& context) { embedding(context, weight, call.first(), floats); });
}

Tensor on_cpu(nb::handle out) { return from_numpy(out, "Weight", "out"); }

template <auto kExport>
void export_to(const PackedWeight& weight, nb::handle out) {
  (weight.*kExport)("Weight", on_cpu(out));
}

}  // namespace

void bind_linear(nb::module_& module) {
  nb::class_<PackedWeight>(module, "Weight")
      .def("shape", [](const PackedWeight& self) { return listed(self.shape()); })
      .def("scale_shape", [](const PackedWeight& self) { return listed(self.scale_shape); })
      .def("bits", [](const PackedWeight& self) { return self.panels.bits; })
      .def("has_offsets", [](const PackedWeight& self) { return self.panels.has_offsets; })
      .def("half_scales", [](const PackedWeight& self) { return self.panels.half_scales; })
      .def("layout", layout_of)
      .def("nbytes", &PackedWeight::nbytes)
      .def("device", [](const PackedWeight& self) { return index_of(self.device()); })
      .def("codes", export_to<&PackedWeight::export_codes>)
      .def("scales", export_to<&PackedWeight::export_scales>)
      .def("offsets", export_to<&PackedWeight::export_offsets>)
      .def("packed_shape",
           [](const PackedWeight& self, const char* format) {
             return listed(self.as<TernaryWeight>().packed_shape(format_named(format)));
           })
      .def("to_packed",
           [](const PackedWeight& self, const char* format, nb::handle out) {
             self.as<TernaryWeight>().to_packed(format_named(format), on_cpu(out));
           })
      .def("tiles", [](const PackedWeight& self) { return self.tiles; })
      .def("dequantize_rows", dequantize_rows)
      .def("to", [](const PackedWeight& self, int device) {
        const Context& context = context_for(device_at(device));
        const WithoutGil unlocked;
        return move_weight(context, self);
      });
  define(module, "from_trits", from_trits);
  define(module, "from_packed", from_packed);
  define(module, "from_dense", from_dense);
  define(module, "quantize", quantize);
  define(module, "from_codes", from_codes);
  define(module, "quantize_to_integers", quantize_to_integers);
  define(module, "borrow_tiles", borrow_tiles);
  define(module, "multiply_packed", multiply_packed);
  define(module, "multiply_dense", multiply_dense);
  define(module, "quantize_rows", call_quantize_rows);
  define(module, "rounded_linear", call_rounded_linear);
}

}  // namespace trine::python
