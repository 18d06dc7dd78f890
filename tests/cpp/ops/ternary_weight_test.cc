#include <algorithm>
#include <cmath>

#include "harness/ternary.h"

namespace trine::test {
namespace {

class Weight : public TargetTest {
 protected:
  TestTensor on_device(DType dtype, const Values& values, const Layout& layout = {}) const {
    return {context(), dtype, values, layout};
  }
  TestTensor on_cpu(DType dtype, const Values& values) const { return {host_, dtype, values}; }

  Values packed(const TernaryWeight& weight, PackedFormat format) const {
    const TestTensor out(host_, DType::kU8, weight.packed_shape(format), kScattered);
    weight.to_packed(format, out);
    return out.read();
  }

  // Both what the weight says that it holds and what it multiplies by.
  void expect_holds(const TernaryWeight& weight, const Values& trits,
                    const Values& scale = Values::filled({}, 1)) const {
    EXPECT_EQ(weight.device(), context().device());
    EXPECT_TRUE(identical(trits_of(weight), trits));
    EXPECT_TRUE(identical(scale_of(weight), scale));
    const Values x = Random(7).normal({5, trits.shape[1]}, DType::kF32);
    EXPECT_TRUE(near(run_linear(context(), x, weight), matmul(x, dense_of(trits, scale)), 1e-5));
  }

  Random random_;
  const Context host_;
};
TRINE_ON_ALL_TARGETS(Weight);

TEST_P(Weight, FromTritsOfAnyShapeAndLayout) {
  for (const Dims& shape : {Dims{1, 1}, Dims{17, 129}, Dims{64, 128}, Dims{130, 700}}) {
    const Values trits = random_.integers(shape, -1, 1);
    expect_holds(TernaryWeight::from_trits(context(), on_cpu(DType::kI8, trits)), trits);
    for (const Layout& layout : {Layout{}, Layout{.order = {1, 0}}, kScattered, kReversed}) {
      expect_holds(
          TernaryWeight::from_trits(context(), on_device(DType::kI8, trits, layout), -0.75F), trits,
          Values::filled({}, -0.75));
    }
  }
}

TEST_P(Weight, ScalesOfEveryKindAndType) {
  const Values trits = random_.integers({70, 384}, -1, 1);
  for (const Dims& shape :
       {Dims{}, Dims{1}, Dims{1, 1}, Dims{70}, Dims{70, 1}, Dims{70, 2}, Dims{70, 6}}) {
    for (const DType dtype : kFloatTypes) {
      Values scale = random_.normal(shape, dtype);
      const TernaryWeight weight = TernaryWeight::from_trits(
          context(), on_cpu(DType::kI8, trits), on_device(dtype, scale, kReversed).view());
      if (scale.size() == 1) scale.shape = {};
      expect_holds(weight, trits, scale);
    }
  }
}

TEST_P(Weight, LiteralHfBytes) {
  const Values bytes{{2, 2}, {0xA1, 0x18, 0x90, 0x0A}};
  const TernaryWeight weight =
      TernaryWeight::from_packed(context(), on_device(DType::kU8, bytes), PackedFormat::kHf);
  expect_holds(weight, {{8, 2}, {0, -1, -1, 1, -1, 1, -1, 1, 1, 0, 0, -1, 1, -1, 1, -1}});
  EXPECT_TRUE(identical(packed(weight, PackedFormat::kHf), bytes));
}

TEST_P(Weight, LiteralRow2Bytes) {
  const Values bytes{{2, 2}, {0b11'10'01'00, 0b00'00'10'10, 0b01'01'01'01, 0b11'11'11'11}};
  const TernaryWeight weight =
      TernaryWeight::from_packed(context(), on_device(DType::kU8, bytes), PackedFormat::kRow2);
  expect_holds(weight, {{2, 8}, {0, 1, -1, 0, -1, -1, 0, 0, 1, 1, 1, 1, 0, 0, 0, 0}});
  EXPECT_TRUE(identical(packed(weight, PackedFormat::kRow2),
                        {{2, 2}, {0b00'10'01'00, 0b00'00'10'10, 0b01'01'01'01, 0}}));
}

TEST_P(Weight, PackedRoundTrip) {
  const Values trits = random_.integers({76, 260}, -1, 1);
  const Values scale = random_.normal({76}, DType::kF32);
  for (const PackedFormat format : {PackedFormat::kRow2, PackedFormat::kHf}) {
    const Values bytes = packed(make_weight(context(), trits), format);
    EXPECT_EQ(bytes.shape, (format == PackedFormat::kRow2 ? Dims{76, 65} : Dims{19, 260}));
    expect_holds(TernaryWeight::from_packed(context(), on_device(DType::kU8, bytes, kScattered),
                                            format, on_cpu(DType::kF32, scale).view()),
                 trits, scale);
  }
}

TEST_P(Weight, FromDenseFindsTheFewestScales) {
  const Values trits = random_.integers({20, 384}, -1, 1);
  for (const Dims& shape : {Dims{}, Dims{20}, Dims{20, 2}, Dims{20, 3}, Dims{20, 6}}) {
    const Values scale = random_.integers(shape, 1, 200);
    for (const DType dtype : kFloatTypes) {
      const TestTensor matrix = on_device(dtype, dense_of(trits, scale), kPadded);
      expect_holds(TernaryWeight::from_dense(context(), matrix), trits, scale);
    }
  }
}

TEST_P(Weight, FromDenseTakesRowsOfZeros) {
  const Values trits = constant_rows({3, 100}, {1, 0, -1});
  expect_holds(TernaryWeight::from_dense(context(),
                                         on_cpu(DType::kF32, constant_rows({3, 100}, {3, 0, -3}))),
               trits, Values::filled({}, 3));
}

TEST_P(Weight, QuantizeFollowsTheAbsMeanRule) {
  for (const DType dtype : kFloatTypes) {
    const Values matrix = random_.normal({33, 200}, dtype, 0.02);
    double sum = 0;
    for (const double value : matrix.data) sum += std::abs(value);
    const auto mean = static_cast<float>(sum / (33 * 200));
    Values trits = matrix;
    for (double& value : trits.data) {
      value =
          static_cast<double>(std::clamp(std::lrint(static_cast<float>(value) / mean), -1L, 1L));
    }
    expect_holds(TernaryWeight::quantize(context(), on_device(dtype, matrix)), trits,
                 Values::filled({}, mean));
  }
}

TEST_P(Weight, QuantizeRoundsTiesToZeroAndHasAFloor) {
  expect_holds(
      TernaryWeight::quantize(context(), on_cpu(DType::kF32, {{1, 4}, {0.5, -0.5, 2.25, -0.75}})),
      {{1, 4}, {0, 0, 1, -1}});
  expect_holds(TernaryWeight::quantize(context(), on_cpu(DType::kF32, {{1, 3}, {4e-6, -6e-6, 0}})),
               {{1, 3}, {0, -1, 0}}, Values::filled({}, 1e-5F));
}

TEST_P(Weight, MovesBetweenDevices) {
  const Values trits = random_.integers({70, 256}, -1, 1);
  const Values scale = random_.normal({70, 2}, DType::kF32);
  const TernaryWeight there = make_weight(host_, trits, scale).to(context());
  expect_holds(there, trits, scale);
  const TernaryWeight back = there.to(host_);
  EXPECT_EQ(back.device(), Device::cpu());
  EXPECT_TRUE(identical(trits_of(back), trits));
  EXPECT_TRUE(identical(scale_of(back), scale));
}

TEST_P(Weight, TakesTwoBitsAWeight) {
  const TernaryWeight weight = make_weight(context(), Values::filled({256, 1024}, 1));
  EXPECT_EQ(weight.shape(), Dims({256, 1024}));
  EXPECT_GE(weight.nbytes(), 256U * 1024 / 4);
  EXPECT_LE(weight.nbytes(), 256U * 1024 / 4 + 256 * sizeof(float));
}

TEST_P(Weight, RefusesBadTrits) {
  const auto from = [&](DType dtype, const Values& trits) {
    return [=, this] { TernaryWeight::from_trits(context(), on_device(dtype, trits)); };
  };
  Values trits = Values::filled({40, 70}, 0);
  EXPECT_TRUE(
      throws(from(DType::kU8, trits), {"from_trits", "int8", "got uint8"}, Error::Kind::kType));
  EXPECT_TRUE(throws(from(DType::kI8, Values::list({1, 0})), {"[N, K]", "[2]"}));
  for (const int bad : {2, -2, 127, -128}) {
    trits.at(33, 69) = bad;
    EXPECT_TRUE(throws(from(DType::kI8, trits), {"from_trits", concat("got ", bad), "[33, 69]"}));
  }
  const TestTensor bytes = on_device(DType::kU8, {{1, 2}, {0x55, 0x75}});
  EXPECT_TRUE(throws([&] { TernaryWeight::from_packed(context(), bytes, PackedFormat::kHf); },
                     {"from_packed", "code 3", "[0, 1]"}));
}

TEST_P(Weight, RefusesBadScales) {
  const Values trits = Values::filled({4, 192}, 1);
  for (const Dims& shape :
       {Dims{0}, Dims{3}, Dims{192}, Dims{4, 0}, Dims{4, 2}, Dims{4, 6}, Dims{2, 3}}) {
    EXPECT_TRUE(throws([&] { make_weight(context(), trits, Values::filled(shape, 1)); },
                       {"scale must be", concat(shape), "[4, 192]"}));
  }
  for (const double bad : {kNan, kInf}) {
    EXPECT_TRUE(throws([&] { make_weight(context(), trits, Values::list({1, 1, bad, 1})); },
                       {"scale must be finite"}));
  }
}

TEST_P(Weight, RefusesFloatsThatAreNotTernary) {
  Values matrix = Values::filled({2, 100}, 1);
  const auto from_dense = [&] {
    TernaryWeight::from_dense(context(), on_device(DType::kF32, matrix));
  };
  std::fill_n(&matrix.at(1, 64), 36, 2);
  EXPECT_TRUE(throws(from_dense, {"from_dense", "not ternary", "100 columns"}));
  matrix.at(0, 5) = 0.5;
  EXPECT_TRUE(throws(from_dense, {"from_dense", "not ternary", "[0, 5]"}));
  matrix.at(0, 5) = kNan;
  EXPECT_TRUE(throws(from_dense, {"from_dense", "nan", "[0, 5]"}));
  EXPECT_TRUE(throws([&] { TernaryWeight::quantize(context(), on_device(DType::kF32, matrix)); },
                     {"quantize", "NaN"}));
}

TEST_P(Weight, RefusesBadExports) {
  const TernaryWeight weight = make_weight(context(), Values::filled({6, 10}, 1));
  EXPECT_TRUE(
      throws([&] { weight.packed_shape(PackedFormat::kRow2); }, {"K", "multiple of 4", "10"}));
  EXPECT_TRUE(throws([&] { weight.packed_shape(PackedFormat::kHf); }, {"N", "multiple of 4", "6"}));
  EXPECT_TRUE(throws([&] { weight.trits(on_cpu(DType::kI8, Values::filled({10, 6}, 0))); },
                     {"[6, 10]", "[10, 6]"}));
  EXPECT_TRUE(throws([&] { weight.scale(on_cpu(DType::kF16, Values::filled({}, 0))); },
                     {"f32", "got f16"}, Error::Kind::kType));
}

}  // namespace
}  // namespace trine::test
