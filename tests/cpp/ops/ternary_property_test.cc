// Drawn weights, from every source, and drawn products with them.
#include <algorithm>
#include <cmath>

#include "harness/property.h"
#include "harness/ternary.h"

namespace trine::test {
namespace {

int64_t draw_columns(Draw& draw, int64_t most) {
  const int64_t columns = draw.size(most);
  return draw.one_in(2) ? columns : (columns / 64 + 1) * 64;
}

Dims draw_scale_shape(Draw& draw, int64_t rows, int64_t columns) {
  if (columns == 0 || columns % 64 != 0 || draw.one_in(2)) return draw.one_of<Dims>({{}, {rows}});
  int64_t groups = draw.integer(1, columns / 64);
  while (columns / 64 % groups != 0) ++groups;
  return {rows, groups};
}

// The formats as docs/ternary.md states them.
Values unpacked(const Values& bytes, PackedFormat format) {
  const bool row2 = format == PackedFormat::kRow2;
  const int64_t rows = bytes.shape[0], columns = bytes.shape[1];
  Values trits = Values::filled(row2 ? Dims{rows, 4 * columns} : Dims{4 * rows, columns}, 0);
  for (int64_t i = 0; i < bytes.size(); ++i) {
    for (int field = 0; field < 4; ++field) {
      const int code = static_cast<int>(bytes.data[i]) >> (2 * field) & 3;
      trits.data[row2 ? 4 * i + field : field * bytes.size() + i] =
          row2 ? (code == 1) - (code == 2) : code - 1;
    }
  }
  return trits;
}

struct Made {
  TernaryWeight weight;
  Values dense;
};

// `source` is the context of the constructor's tensors.
Made from_integers(Draw& draw, const Context& source, const Dims& shape) {
  const auto format =
      draw.one_of<std::optional<PackedFormat>>({{}, PackedFormat::kRow2, PackedFormat::kHf});
  Dims stored = shape;
  if (format) stored[format == PackedFormat::kRow2 ? 1 : 0] /= 4;
  Values numbers = format ? draw.integers(stored, 0, 255) : draw.integers(stored, -1, 1);
  for (double& byte : numbers.data) {
    if (format != PackedFormat::kHf) break;
    const auto codes = static_cast<unsigned>(byte);
    byte = codes & ~(codes & codes >> 1U & 0x55U);  // That format has no code 3.
  }
  const Input data = draw.input(!format                         ? "trits"
                                : format == PackedFormat::kRow2 ? "row2"
                                                                : "hf",
                                numbers);
  const Values trits = format ? unpacked(data.values, *format) : data.values;
  const DType scale_type = draw.float_type();
  const Dims scale_shape = draw_scale_shape(draw, trits.shape[0], trits.shape[1]);
  const Input scale =
      draw.input(concat(scale_type, " scale ", scale_shape), draw.normal(scale_shape, scale_type));
  const TestTensor tensor(source, format ? DType::kU8 : DType::kI8, data.values, data.layout);
  const TestTensor scales(source, scale_type, scale.values, scale.layout);
  return {format ? TernaryWeight::from_packed(draw.context, tensor, *format, scales.view())
                 : TernaryWeight::from_trits(draw.context, tensor, scales.view()),
          dense_of(trits, scale.values)};
}

Made from_ternary_floats(Draw& draw, const Context& source, const Dims& shape) {
  const DType dtype = draw.float_type();
  const Values scale = draw.normal(draw_scale_shape(draw, shape[0], shape[1]), dtype);
  const Input matrix = draw.input(concat("ternary ", dtype, " with scales ", scale.shape),
                                  dense_of(draw.integers(shape, -1, 1), scale));
  return {TernaryWeight::from_dense(draw.context,
                                    TestTensor(source, dtype, matrix.values, matrix.layout)),
          matrix.values};
}

Made from_any_floats(Draw& draw, const Context& source, const Dims& shape) {
  const DType dtype = draw.float_type();
  const Input matrix = draw.input(concat(dtype, " to quantize"),
                                  draw.normal(shape, dtype, draw.one_of({1e-5, 0.02, 300.0})));
  const TernaryWeight weight = TernaryWeight::quantize(
      draw.context, TestTensor(source, dtype, matrix.values, matrix.layout));
  double mean = 0;
  for (const double value : matrix.values.data) mean += std::abs(value);
  mean /= static_cast<double>(std::max<int64_t>(matrix.values.size(), 1));
  const Values scale = scale_of(weight);
  EXPECT_TRUE(near(scale, Values::filled({}, std::max(mean, 1e-5)), 1e-6));
  // The last bit of the scale decides ties, so the trits follow the weight's own.
  const auto step = static_cast<float>(scale.data[0]);
  Values dense = matrix.values;
  for (double& value : dense.data) {
    value = step * std::clamp(std::nearbyint(static_cast<float>(value) / step), -1.0F, 1.0F);
  }
  return {weight, dense};
}

testing::AssertionResult drawn_weight(Draw& draw) {
  const Context host;
  const Dims shape{draw.size(300), draw_columns(draw, 700)};
  const bool from_host = draw.one_in(2);
  draw.note(shape, from_host ? " from the CPU" : "");
  const auto make =
      draw.one_of({from_integers, from_integers, from_ternary_floats, from_any_floats});
  auto [weight, dense] = make(draw, from_host ? host : draw.context, shape);
  if (draw.one_in(3)) weight = weight.to(host).to(draw.context);

  const Values trits = trits_of(weight);
  if (auto held = near(dense_of(trits, scale_of(weight)), dense, 0); !held) return held;
  for (const PackedFormat format : {PackedFormat::kRow2, PackedFormat::kHf}) {
    if (trits.shape[format == PackedFormat::kRow2 ? 1 : 0] % 4 != 0) continue;
    const TestTensor bytes(host, DType::kU8, weight.packed_shape(format), draw.layout("packed", 2));
    weight.to_packed(format, bytes);
    if (auto same = identical(unpacked(bytes.read(), format), trits); !same) {
      return same << " in a packing";
    }
  }
  const Values x = draw.normal({2, trits.shape[1]}, DType::kF32);
  const Values expected = matmul(x, dense);
  return near(forgiven(run_linear(draw.context, x, weight), expected, DType::kF32,
                       peak(dense) * std::sqrt(trits.shape[1])),
              expected, tolerance(DType::kF32));
}

testing::AssertionResult drawn_linear(Draw& draw) {
  // Only an output of a million elements gets the GPU's large tiles. Its x has few distinct rows,
  // which keeps the reference quick.
  const bool wide = draw.one_in(25);
  const int64_t tokens = wide ? draw.integer(100, 700) : draw.size(draw.one_of({6, 40, 400}));
  const int64_t columns = draw_columns(draw, wide ? 200 : tokens < 10 ? 9000 : 1500);
  const int64_t rows =
      wide ? draw.integer(1500, 5000)
           : draw.size(std::min<int64_t>(4'000'000 / (tokens + 8) / (columns + 16), 5000));
  LinearSetup setup{draw.float_type(), draw.one_of({Activations::kFloat, Activations::kInt8})};
  if (draw.one_in(4)) setup.out_type = draw.float_type();
  setup.bias_type = draw.float_type();

  Dims shape = wide ? Dims{13} : draw.split(tokens, draw.one_of({1, 1, 1, 1, 0, 2, 3, 7}));
  shape.push_back(columns);
  const double deviation = draw.one_of({1.0, 1.0, 1e-3, 10.0});
  const Input x = draw.input("x", draw.normal(shape, setup.x_type, deviation), wide ? 0 : ~0U);
  setup.x = x.layout;
  setup.out = draw.layout("out", shape.size());
  LinearProblem problem{x.values, draw.integers({rows, columns}, -1, 1),
                        draw.normal(draw_scale_shape(draw, rows, columns), DType::kF32)};
  if (draw.one_in(2)) {
    const Input bias =
        draw.input(concat(setup.bias_type, " bias"), draw.normal({rows}, setup.bias_type));
    problem.bias = bias.values;
    setup.bias = bias.layout;
  }
  Values expected = problem.reference(setup.activations);
  if (wide) {
    problem.x = cycled(problem.x, tokens);
    expected = cycled(expected, tokens);
  }
  draw.note(setup, ", x ", problem.x.shape, ", N ", rows, ", scale ", problem.scale.shape);
  const double typical = deviation * peak(problem.scale) * std::sqrt(columns);
  return near(forgiven(problem.run(draw.context, setup), expected, setup.out_type, typical),
              expected, tolerance(setup.out_type));
}

const bool kWeightsDrawn = add_property({"ternary_weight", 8, drawn_weight});
const bool kProductsDrawn = add_property({"ternary_linear", 22, drawn_linear});

}  // namespace
}  // namespace trine::test
