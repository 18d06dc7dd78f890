// Fused expressions on every target. The Python tests cover tracing and errors.
#include <cfloat>
#include <cmath>
#include <locale>

#include "harness/fused.h"
#include "harness/golden.h"
#include "harness/targets.h"
#include "trine/expr.h"

namespace trine::test {
namespace {

const Expr kX = Expr::argument(0);
const Expr kY = Expr::argument(1);

Fused softmax() {
  const ReduceOptions rows{.axes = {-1}, .keepdims = true};
  const Expr weights = exp(kX - kX.max(rows));
  return Fused("softmax", 1, {weights / weights.sum(rows)});
}

Fused column_sums() { return Fused("column_sums", 1, {kX.sum({.axes = {0}})}); }

class FusedTest : public TargetTest {
 protected:
  TestTensor f32(const Values& values) const { return {context(), DType::kF32, values}; }
  TestTensor poisoned(const Dims& shape) const { return {context(), DType::kF32, shape}; }
};
TRINE_ON_ALL_TARGETS(FusedTest);

TEST_P(FusedTest, GoldenAdd) {
  const TestTensor a = f32(golden("add.a")), b = f32(golden("add.b"));
  with_scratch(context(), add_scratch(context(), a, b),
               [&](Scratch scratch) { add(context(), a, b, b, scratch); });
  EXPECT_TRUE(identical(b.read(), golden("add.out")));
}

TEST_P(FusedTest, TheProgramsLocaleChangesNoKernelOrMessage) {
  struct Grouping : std::numpunct<char> {
    std::string do_grouping() const override { return "\3"; }
  };
  struct Restorer {
    std::locale before;
    ~Restorer() { std::locale::global(before); }
  };
  const Restorer restorer{std::locale::global(std::locale(std::locale(), new Grouping))};
  const Fused shifted("shifted", 1, {kX + 12345.0F});
  const TestTensor x = f32(golden("add.a"));
  Values expected = x.read();
  for (double& value : expected.data) value = static_cast<float>(value + 12345);
  EXPECT_TRUE(identical(run_fused(context(), shifted, {x}), expected));
  EXPECT_TRUE(throws([&] { call_fused(context(), shifted, {x}, {poisoned({54321})}); }, {"54321"}));
}

TEST_P(FusedTest, GoldenTanhL1) {
  const TestTensor x = f32(golden("tanh_l1.x")), target = f32(golden("tanh_l1.target"));
  const TestTensor y = poisoned(x.view().shape()), diff = poisoned(x.view().shape());
  const TestTensor loss = poisoned({1});
  with_scratch(context(), tanh_l1_scratch(context(), x, target), [&](Scratch scratch) {
    tanh_l1(context(), x, target, {y, diff, loss.view().select(0, 0)}, scratch);
  });
  EXPECT_TRUE(near(y.read(), golden("tanh_l1.y"), 1e-5));
  EXPECT_TRUE(near(diff.read(), golden("tanh_l1.diff"), 1e-5));
  EXPECT_TRUE(near(loss.read(), golden("tanh_l1.loss"), 1e-5));
}

TEST_P(FusedTest, GoldenLsgan) {
  const TestTensor a = f32(golden("lsgan.a")), b = f32(golden("lsgan.b"));
  const TestTensor g = f32(golden("lsgan.g"));
  const TestTensor out[] = {poisoned({900}), poisoned({900}), poisoned({900}), poisoned({900})};
  with_scratch(context(), lsgan_scratch(context(), a, b, g), [&](Scratch scratch) {
    lsgan(context(), a, b, g, {out[0], out[1], out[2], out[3]}, scratch);
  });
  for (int i = 0; const char* name : {"lsgan.sq_a", "lsgan.sq_b", "lsgan.grad_a", "lsgan.grad_b"}) {
    EXPECT_TRUE(near(out[i++].read(), golden(name), 1e-5)) << name;
  }
}

struct Function {
  const char* name;
  Expr formula;
  double (*reference)(double, double);
  // It may flush a result that is below the normal range.
  bool flushes = false;
};

std::vector<Function> all_functions() {
  using D = double;
  return {
      {"exp", exp(kX), [](D x, D) { return std::exp(x); }, true},
      {"log", log(kX), [](D x, D) { return std::log(x); }},
      {"sqrt", sqrt(kX), [](D x, D) { return std::sqrt(x); }},
      {"rsqrt", rsqrt(kX), [](D x, D) { return 1 / std::sqrt(x); }},
      {"tanh", tanh(kX), [](D x, D) { return std::tanh(x); }},
      {"sigmoid", sigmoid(kX), [](D x, D) { return 1 / (1 + std::exp(-x)); }, true},
      {"erf", erf(kX), [](D x, D) { return std::erf(x); }},
      {"expm1", expm1(kX), [](D x, D) { return std::expm1(x); }},
      {"log1p", log1p(kX), [](D x, D) { return std::log1p(x); }},
      {"sin", sin(kX), [](D x, D) { return std::sin(x); }},
      {"cos", cos(kX), [](D x, D) { return std::cos(x); }},
      {"floor", floor(kX), [](D x, D) { return std::floor(x); }},
      {"ceil", ceil(kX), [](D x, D) { return std::ceil(x); }},
      {"round", round(kX), [](D x, D) { return std::nearbyint(x); }},
      {"sign", sign(kX), [](D x, D) { return x == 0 || std::isnan(x) ? x
                                             : x > 0                 ? 1
                                                                     : -1; }},
      {"~, &, |", ~kX + 2 * (kX & kY) + 4 * (kX | kY),
       [](D x, D y) { return (x == 0) + 2.0 * (x != 0 && y != 0) + 4.0 * (x != 0 || y != 0); }},
      {"-abs", -abs(kX), [](D x, D) { return -std::abs(x); }},
      {"+", kX + kY, [](D x, D y) { return x + y; }},
      {"-", kX - kY, [](D x, D y) { return x - y; }},
      {"*", kX * kY, [](D x, D y) { return x * y; }},
      {"/", kX / kY, [](D x, D y) { return x / y; }},
      {"pow", pow(kX, kY), [](D x, D y) { return std::pow(x, y); }, true},
      {"maximum", maximum(kX, kY), [](D x, D y) { return x > y || std::isnan(x) ? x : y; }},
      {"minimum", minimum(kX, kY), [](D x, D y) { return x < y || std::isnan(x) ? x : y; }},
      {"where", where(kX, kY, 7), [](D x, D y) { return x != 0 ? y : 7; }},
      {"<, <=, ==", (kX < kY) + 2 * (kX <= kY) + 4 * (kX == kY),
       [](D x, D y) { return (x < y) + 2.0 * (x <= y) + 4.0 * (x == y); }},
      {">, >=, !=", (kX > kY) + 2 * (kX >= kY) + 4 * (kX != kY),
       [](D x, D y) { return (x > y) + 2.0 * (x >= y) + 4.0 * (x != y); }},
  };
}

TEST_P(FusedTest, EachFunctionOnEveryPairOfSpecialValues) {
  std::vector<double> special{kNan};
  for (const double magnitude : {0.0, 1e-40, 1e-20, 1e-4, 0.5, 1.0, 2.0, 2.5, 3.0, 45.0, 88.5,
                                 100.0, 1000.0, 0x1p31, 1e20, double{FLT_MAX}, kInf}) {
    special.insert(special.end(), {static_cast<float>(magnitude), -static_cast<float>(magnitude)});
  }
  const int64_t count = std::ssize(special);
  const Values ys = constant_rows({count, count}, special);
  Values xs = ys;
  for (int64_t i = 0; i < xs.size(); ++i) xs.data[i] = special[i % count];
  const TestTensor x = f32(xs), y = f32(ys);

  for (const Function& function : all_functions()) {
    Values actual = run_fused(context(), Fused(function.name, 2, {function.formula}), {x, y});
    Values expected = ys;
    const double floor = function.flushes ? FLT_MIN : FLT_TRUE_MIN;
    for (int64_t i = 0; i < expected.size(); ++i) {
      expected.data[i] = static_cast<float>(function.reference(xs.data[i], ys.data[i]));
      if (std::abs(actual.data[i] - expected.data[i]) <= floor) actual.data[i] = expected.data[i];
    }
    EXPECT_TRUE(near(actual, expected, 1e-5, 1)) << function.name;
  }
}

TEST_P(FusedTest, EachFunctionIsWithinAFewUlp) {
  constexpr int64_t kCount = 4001;
  Values xs = Values::filled({kCount, 1}, 0), ys = xs;
  for (int64_t i = 0; i < kCount; ++i) {
    const double place = static_cast<double>(i) / kCount;
    xs.data[i] = static_cast<float>((i % 2 == 0 ? 1 : -1) *
                                    (i % 4 < 2 ? 20 * place : std::exp(50 * place - 35)));
    ys.data[i] = static_cast<double>(i % 11) / 2 - 2.5;
  }
  const TestTensor x = f32(xs), y = f32(ys);
  for (const Function& function : all_functions()) {
    const Values actual = run_fused(context(), Fused(function.name, 2, {function.formula}), {x, y});
    for (int64_t i = 0; i < kCount; ++i) {
      const double exact = function.reference(xs.data[i], ys.data[i]);
      if (!std::isnormal(static_cast<float>(exact))) continue;
      ASSERT_NEAR(actual.data[i] / exact, 1, 4 * FLT_EPSILON)
          << function.name << " of " << xs.data[i];
    }
  }
}

TEST_P(FusedTest, TanhNeverExceedsOne) {
  Values xs = Values::filled({1 << 18}, 0);  // Every f32 where an approximation might.
  for (int64_t i = 0; i < xs.size(); ++i) xs.data[i] = 8 + static_cast<double>(i) * 0x1p-20;
  const TestTensor x = f32(xs);
  EXPECT_LE(run_fused(context(), Fused("most", 1, {tanh(kX).max()}), {x}).data.at(0), 1);
}

TEST_P(FusedTest, ArgmaxOfIntegers) {
  const Values values = constant_rows({3, 40}, {5, -7, 9});
  const Fused largest("largest", 1, {kX.argmax({.axes = {0}})});
  for (const DType dtype : {DType::kI8, DType::kI32, DType::kI64}) {
    const TestTensor x(context(), dtype, values);
    EXPECT_EQ(largest.results({x}).at(0).dtype(), DType::kI32);
    EXPECT_TRUE(identical(run_fused(context(), largest, {x}), Values::filled({40}, 2)));
  }
}

TEST_P(FusedTest, SixteenBitTypesRoundToNearestEven) {
  const Values values = Values::list({kNan, kInf, -kInf, -0.0, 0x1p-24, 0x1p-25, 0x3p-25, 0x1.002p0,
                                      0x1.006p0, 0x1.01p0, 0x1.03p0, 65519, 65520, FLT_MAX});
  for (const DType dtype : {DType::kF16, DType::kBF16}) {
    const Values expected = values.rounded(dtype);
    const Fused narrow("narrow", 1, {kX.astype(dtype)});
    const Fused widen("widen", 1, {kX.astype(dtype).astype(DType::kF32)});
    const TestTensor wide = f32(values), stored(context(), dtype, values);
    EXPECT_TRUE(identical(run_fused(context(), narrow, {wide}), expected)) << dtype;
    EXPECT_TRUE(identical(run_fused(context(), widen, {wide}), expected)) << dtype;
    EXPECT_TRUE(identical(run_fused(context(), widen, {stored}), expected)) << dtype;
  }
}

TEST_P(FusedTest, SoftmaxAndColumnSumsInEachTypeAndLayout) {
  const Fused rowwise = softmax(), columnwise = column_sums();
  for (const DType dtype : kFloatTypes) {
    for (const Dims& shape : {Dims{7, 67}, Dims{130, 1024}}) {
      const Values values = Random().normal(shape, dtype, 2);
      Values weights = values, sums = Values::filled({shape[1]}, 0);
      for (int64_t row = 0; row < shape[0]; ++row) {
        double total = 0;
        for (int64_t i = 0; i < shape[1]; ++i) total += std::exp(values.at(row, i));
        for (int64_t i = 0; i < shape[1]; ++i) {
          weights.at(row, i) = std::exp(values.at(row, i)) / total;
          sums.at(i) += values.at(row, i);
        }
      }
      for (const Layout& layout : {Layout{}, kMisaligned, kScattered, kReversed}) {
        SCOPED_TRACE(concat(dtype, " ", shape));
        const TestTensor x(context(), dtype, values, layout);
        EXPECT_TRUE(near(run_fused(context(), rowwise, {x}, layout), weights, 1e-5, shape[1]));
        EXPECT_TRUE(near(run_fused(context(), columnwise, {x}, layout), sums, 1e-5));
      }
    }
  }
}

TEST_P(FusedTest, SixteenBitTermsAreSummedInF32) {
  const std::tuple<DType, Values, bool, double> cases[] = {
      {DType::kF16, Values::list({40000, 40000, -40000, -40000}), false, 0},
      {DType::kF16, Values::filled({70000}, 1), true, 1},
      {DType::kBF16, Values::filled({1024}, 1), false, 1024}};
  for (const auto& [dtype, terms, mean, expected] : cases) {
    const Fused total("total", 1, {mean ? kX.mean({.axes = {0}}) : kX.sum({.axes = {0}})});
    for (const Dims& order : {Dims{0, 1}, Dims{1, 0}}) {
      const TestTensor x(context(), dtype, constant_rows({terms.size(), 3}, terms.data), {order});
      EXPECT_TRUE(identical(run_fused(context(), total, {x}), Values::filled({3}, expected)))
          << terms.size() << " terms, with the axes in order " << order;
    }
  }
}

TEST_P(FusedTest, TanhAndSigmoidSaturateAtEveryPosition) {
  const std::tuple<Expr, std::vector<double>, double> cases[] = {
      {tanh(kX), {45, -45, 100, -100}, -1}, {sigmoid(kX), {1000, -1000}, 0}};
  for (const auto& [formula, pattern, low] : cases) {
    const Fused fused("saturating", 1, {formula});
    for (const int64_t length : {3, 8, 17, 67}) {
      for (size_t turn = 0; turn < pattern.size(); ++turn) {
        Values x = Values::filled({length}, 0), expected = x;
        for (int64_t i = 0; i < length; ++i) {
          x.at(i) = pattern[(i + turn) % pattern.size()];
          expected.at(i) = x.at(i) > 0 ? 1 : low;
        }
        EXPECT_TRUE(identical(run_fused(context(), fused, {f32(x)}), expected));
      }
    }
  }
}

TEST_P(FusedTest, AxesOfOneElementOrNone) {
  const Fused row_sums("row_sums", 1, {kX.sum({.axes = {1}})});
  EXPECT_TRUE(
      identical(run_fused(context(), row_sums, {f32({{2, 1}, {3, 5}})}), Values::list({3, 5})));
  const TestTensor empty = poisoned({0, 4});
  EXPECT_EQ(run_fused(context(), row_sums, {empty}).shape, Dims{0});
  EXPECT_TRUE(identical(run_fused(context(), column_sums(), {empty}), Values::filled({4}, 0)));
  const Fused peaks("peaks", 1, {kX.max({.axes = {0}})});
  EXPECT_TRUE(throws([&] { run_fused(context(), peaks, {empty}); }, {"peaks", "empty axis 0"}));
}

TEST_P(FusedTest, OneArrayInPlaceReversedAndOverlapping) {
  const TestTensor x = f32(Values::list({1, 2, 3, 4}));
  const Tensor head = x.view().slice(0, 0, 3), tail = x.view().slice(0, 1, 4);
  EXPECT_TRUE(
      throws([&] { call_fused(context(), Fused("pairs", 2, {kX + kY}), {tail, head}, {tail}); },
             {"pairs", "overlap"}));
  const Tensor reversed(x.view().select(0, 3).data(), DType::kF32, {4}, {-1}, target().device);
  EXPECT_TRUE(identical(run_fused(context(), Fused("less", 1, {kX - 1}), {reversed}),
                        Values::list({3, 2, 1, 0})));
  call_fused(context(), Fused("thrice", 1, {2 * kX + kX}), {x}, {x});
  EXPECT_TRUE(identical(x.read(), Values::list({3, 6, 9, 12})));
}

TEST_P(FusedTest, SumsRepeatTheirBits) {
  const Values values = Random().normal({3001, 129}, DType::kF32);
  for (const Fused& fused : {column_sums(), Fused("share", 1, {kX / kX.sum()})}) {
    EXPECT_TRUE(repeats([&](const Context& context) {
      return run_fused(context, fused, {TestTensor(context, DType::kF32, values)});
    }));
  }
}

TEST_P(FusedTest, ScratchCoversEverySmallerBatch) {
  const Fused share("share", 1, {kX / kX.sum()});
  const Fused centre("centre", 1, {kX - kX.mean({.axes = {0}})});
  Expr balanced = kX;
  for (int step = 0; step < 10; ++step) balanced = balanced / balanced.sum({{step % 2}, true});
  for (const Fused& fused :
       {softmax(), column_sums(), share, centre, Fused("chain", 1, {balanced})}) {
    for (const int64_t columns : {1, 3, 64, 5000, 300'000}) {
      size_t most = 0;
      for (int64_t rows = 1; rows < 100'000; rows += 1 + rows / 8) {
        const Tensor x(nullptr, DType::kF32, {rows, columns}, target().device);
        const size_t bytes = fused.scratch(context(), {x});
        ASSERT_GE(bytes, most) << x.shape();
        most = bytes;
      }
    }
  }
}

}  // namespace
}  // namespace trine::test
