#include "ops/decoder_ops.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "harness/ternary.h"

namespace trine::test {
namespace {

struct RowCase {
  Dims shape;  // [count, width]
  DType in;
  DType out;
  const char* layout_name = "dense";
  Layout layout{};
};

std::ostream& operator<<(std::ostream& stream, const RowCase& test) {
  return stream << test.shape[0] << "x" << test.shape[1] << "_" << test.layout_name << "_"
                << test.in << "_to_" << test.out;
}

std::vector<RowCase> row_cases() {
  std::vector<RowCase> cases;
  for (const DType in : kFloatTypes) {
    for (const DType out : kFloatTypes) cases.push_back({{3, 2563}, in, out});
    cases.push_back({{1, 1}, in, in});
    cases.push_back({{5, 67}, in, in, "scattered", kScattered});
    cases.push_back({{5, 1100}, in, in, "reversed", kReversed});
  }
  cases.push_back({{1030, 520}, DType::kBF16, DType::kF32, "padded", kPadded});
  return cases;
}

class RowOps : public CaseTest<RowCase> {
 protected:
  const Dims& shape() const { return test_case().shape; }
  Values normal(const Dims& dims, double deviation = 1) {
    return random_.normal(dims, test_case().in, deviation);
  }
  TestTensor input(const Values& values) const {
    return {context(), test_case().in, values, test_case().layout};
  }
  TestTensor output() const { return {context(), test_case().out, shape(), test_case().layout}; }
  testing::AssertionResult holds(const TestTensor& out, const Values& expected) const {
    return near(out.read(), expected, tolerance(test_case().out), shape()[1]);
  }

  Random random_;
};
TRINE_CASES_ON_ALL_TARGETS(RowOps, row_cases());

TEST_P(RowOps, Embedding) {
  const Values table = normal({11, shape()[1]});
  const Values ids = random_.integers({shape()[0]}, 0, 10);
  Values expected = Values::filled(shape(), 0);
  for (int64_t row = 0; row < shape()[0]; ++row) {
    std::copy_n(&table.at(static_cast<int64_t>(ids.at(row))), shape()[1], &expected.at(row));
  }
  for (const DType dtype : {DType::kI32, DType::kI64}) {
    const TestTensor out = output();
    embedding(context(), input(table), TestTensor(context(), dtype, ids, test_case().layout), out);
    EXPECT_TRUE(identical(out.read(), expected.rounded(test_case().out))) << dtype;
  }
}

TEST_P(RowOps, RmsNorm) {
  // Large enough to matter in the result.
  constexpr float kEpsilon = 0.25F;
  const int64_t width = shape()[1];
  const Values x = normal(shape());
  const Values weight = normal({width});
  Values expected = x;
  for (int64_t row = 0; row < shape()[0]; ++row) {
    const double squares = std::inner_product(&x.at(row), &x.at(row) + width, &x.at(row), 0.0);
    const double root = std::sqrt(squares / static_cast<double>(width) + kEpsilon);
    for (int64_t column = 0; column < width; ++column)
      expected.at(row, column) *= weight.at(column) / root;
  }
  const TestTensor out = output();
  rms_norm(context(), input(x), input(weight), out, {kEpsilon});
  EXPECT_TRUE(holds(out, expected));
}

TEST_P(RowOps, Accumulate) {
  for (const Dims& addend_shape : {shape(), Dims{shape()[1]}}) {
    const Values addend = normal(addend_shape);
    Values expected = random_.normal(shape(), test_case().out);
    const TestTensor sum = output();
    sum.write(expected);
    for (int64_t i = 0; i < expected.size(); ++i)
      expected.data[i] += addend.data[i % addend.size()];
    accumulate(context(), input(addend), sum);
    EXPECT_TRUE(holds(sum, expected)) << addend_shape;
  }
}

TEST_P(RowOps, ScaleColumns) {
  const Values x = normal(shape(), 100);
  const Values scales = normal({shape()[1]}, 0.01);
  Values expected = x;
  for (int64_t i = 0; i < expected.size(); ++i) expected.data[i] *= scales.data[i % scales.size()];
  const TestTensor out = output();
  scale_columns(context(), input(x), input(scales), out);
  EXPECT_TRUE(holds(out, expected));
}

TEST_P(RowOps, GatedActivation) {
  const Values gate = normal(shape(), 3);
  const Values up = normal(shape());
  for (const Gate kind : {Gate::kSilu, Gate::kRelu2}) {
    Values expected = up;
    for (int64_t i = 0; i < expected.size(); ++i) {
      const double x = gate.data[i];
      expected.data[i] *= kind == Gate::kSilu ? x / (1 + std::exp(-x)) : x * std::max(x, 0.0);
    }
    const TestTensor out = output();
    gated_activation(context(), kind, input(gate), input(up), out);
    EXPECT_TRUE(holds(out, expected)) << "gate " << static_cast<int>(kind);
  }
}

class DecoderOps : public TargetTest {
 protected:
  TestTensor f32(const Values& values, const Layout& layout = {}) const {
    return {context(), DType::kF32, values, layout};
  }
  TestTensor gated(Gate kind, DType dtype, const Values& gate, const Values& up) const {
    TestTensor out(context(), DType::kF32, gate.shape);
    gated_activation(context(), kind, TestTensor(context(), dtype, gate),
                     TestTensor(context(), dtype, up), out);
    return out;
  }
  Values dense(const Context& on, const Values& x, const Values& weight, const LinearSetup& setup,
               DType weight_type) const {
    const TestTensor input(on, setup.x_type, x, setup.x);
    const TestTensor matrix(on, weight_type, weight, {.shift = setup.x.shift, .gap = setup.x.gap});
    const TestTensor out(on, setup.out_type, Dims{x.shape[0], weight.shape[0]}, setup.out);
    with_scratch(on, dense_linear_scratch(on, input),
                 [&](Scratch scratch) { dense_linear(on, input, {matrix}, out, scratch); });
    return out.read();
  }

  Random random_;
};
TRINE_ON_ALL_TARGETS(DecoderOps);

TEST_P(DecoderOps, EmbeddingCatchesBadIds) {
  const TestTensor table = f32(constant_rows({3, 40}, {1, 2, 3}));
  for (const double bad : {-1.0, 3.0, 0x1p32}) {
    const TestTensor ids(context(), DType::kI64, Values::list({2, bad, 0}));
    const TestTensor out(context(), DType::kF32, Dims{3, 40});
    EXPECT_TRUE(reports([&] { embedding(context(), table, ids, out); }, {"embedding", "ids"}));
    EXPECT_TRUE(identical(out.read(), on_gpu() ? constant_rows({3, 40}, {3, kNan, 1})
                                               : Values::filled({3, 40}, kNan)));
  }
}

TEST_P(DecoderOps, Relu2StaysF32UntilAfterItsNorm) {
  EXPECT_TRUE(
      identical(gated(Gate::kRelu2, DType::kF32, {{1, 2}, {-1, 2}}, {{1, 2}, {3, 3}}).read(),
                {{1, 2}, {0, 12}}));
  const TestTensor large =
      gated(Gate::kRelu2, DType::kF16, {{1, 4}, {300, 300, 0, 0}}, Values::filled({1, 4}, 2));
  const TestTensor out(context(), DType::kF16, Dims{1, 4});
  rms_norm(context(), large, f32(Values::filled({4}, 1)), out, {1e-5F});
  EXPECT_TRUE(near(out.read(), {{1, 4}, {1.41421, 1.41421, 0, 0}}, tolerance(DType::kF16)));
}

TEST_P(DecoderOps, GatesSaturateAndKeepNan) {
  const Values gate = constant_rows({5, 19}, {1000, -1000, 100, kInf, kNan});
  const Values up = Values::filled(gate.shape, 1);
  EXPECT_TRUE(near(gated(Gate::kSilu, DType::kF32, gate, up).read(),
                   constant_rows(gate.shape, {1000, 0, 100, kInf, kNan}), 1e-5));
  EXPECT_TRUE(identical(gated(Gate::kRelu2, DType::kF32, gate, up).read(),
                        constant_rows(gate.shape, {1e6, 0, 1e4, kInf, kNan})));
}

TEST_P(DecoderOps, RmsNormOfZerosAndOfLargeF16) {
  const TestTensor x(context(), DType::kF16, constant_rows({3, 70}, {0, 60000, kNan}));
  const TestTensor out(context(), DType::kF16, Dims{3, 70});
  rms_norm(context(), x, f32(Values::filled({70}, 2)), out, {1e-5F});
  EXPECT_TRUE(identical(out.read(), constant_rows({3, 70}, {0, 2, kNan})));
}

// The angle itself is an f32 product, as in transformers.
TEST_P(DecoderOps, RopeAngles) {
  const Values positions = Values::list({0, 1, 4095, 131071, 1 << 22});
  const Values frequencies = Values::list({1, 0.3, 1e-6}).rounded(DType::kF32);
  Values expected = Values::filled({5, 6}, 0);
  for (int i = 0; i < 15; ++i) {
    const double angle = static_cast<float>(positions.at(i / 3) * frequencies.at(i % 3));
    expected.at(i / 3, i % 3) = 2 * std::cos(angle);
    expected.at(i / 3, 3 + i % 3) = 2 * std::sin(angle);
  }
  const TestTensor out(context(), DType::kF32, expected.shape);
  rope_angles(context(), TestTensor(context(), DType::kI32, positions), f32(frequencies), out, 2);
  EXPECT_TRUE(near(out.read(), expected, 1e-5));
}

// On the GPU this takes trine's own kernel, and does not load cuBLASLt.
TEST_P(DecoderOps, DenseLinearOfOneRow) {
  const Values x = random_.normal({1, 1032}, DType::kBF16);
  const Values weight = random_.normal({19, 1032}, DType::kBF16);
  const LinearSetup setup{.x_type = DType::kBF16, .out_type = DType::kF32};
  EXPECT_TRUE(near(dense(context(), x, weight, setup, DType::kBF16), matmul(x, weight), 1e-5));
}

TEST_P(DecoderOps, DenseLinear) {
  const std::array<int64_t, 3> shapes[] = {{1, 1, 1},     {1, 130, 576}, {3, 33, 101},
                                           {9, 70, 2560}, {70, 64, 128}, {200, 17, 300}};
  for (const auto& [tokens, rows, columns] : shapes) {
    for (const DType dtype : kFloatTypes) {
      const Values x = random_.normal({tokens, columns}, dtype);
      const Values weight = random_.normal({rows, columns}, dtype);
      const Values expected = matmul(x, weight);
      std::vector<LinearSetup> setups{{.x_type = dtype},
                                      {.x_type = dtype, .out_type = DType::kF32},
                                      {.x_type = dtype, .x = kPadded, .out = kPadded},
                                      {.x_type = dtype, .x = kMisaligned, .out = kMisaligned}};
      // cuBLASLt takes neither mixed inputs nor strided rows.
      if (!on_gpu()) setups.push_back({.x_type = DType::kF32, .x = kScattered, .out = kReversed});
      for (const LinearSetup& setup : setups) {
        EXPECT_TRUE(
            near(dense(context(), x, weight, setup, dtype), expected, tolerance(setup.out_type)))
            << setup << ", K = " << columns << ", shift " << setup.x.shift;
      }
    }
  }
}

TEST_P(DecoderOps, DenseLinearOnTheCpuIgnoresTheRestOfTheBatch) {
  if (on_gpu()) return;
  const Values weight = random_.normal({100, 500}, DType::kBF16);
  const Values x = random_.normal({35, 500}, DType::kBF16);
  const LinearSetup setup{.x_type = DType::kBF16, .out_type = DType::kF32};
  const Values all = dense(context(), x, weight, setup, DType::kBF16);
  const auto last_row = [](const Values& rows) {
    return Values{{1, rows.shape[1]}, {rows.data.end() - rows.shape[1], rows.data.end()}};
  };
  EXPECT_TRUE(identical(dense(context(), last_row(x), weight, setup, DType::kBF16), last_row(all)));
}

TEST_P(DecoderOps, DenseLinearGivesTheSameBitsOnEveryRun) {
  const Values weight = random_.normal({300, 500}, DType::kBF16);
  for (const int64_t tokens : {1, 30}) {
    const Values x = random_.normal({tokens, 500}, DType::kBF16);
    const LinearSetup setup{.x_type = DType::kBF16, .out_type = DType::kF32};
    EXPECT_TRUE(
        repeats([&](const Context& on) { return dense(on, x, weight, setup, DType::kBF16); }));
  }
}

}  // namespace
}  // namespace trine::test
