#include <algorithm>
#include <set>
#include <string>

#include "core/arithmetic.h"
#include "cuda/linear/plan.h"
#include "harness/ternary.h"

namespace trine::test {
namespace {

struct Shape {
  std::string name;
  Dims x;
  int64_t rows;
  Dims scale{};
  bool bias = false;
};

struct LinearCase {
  Shape shape;
  LinearSetup setup;
};

std::ostream& operator<<(std::ostream& stream, const LinearCase& test) {
  return stream << test.shape.name << "_" << test.setup;
}

// Together they reach each GPU kernel. Shapes of real size are in test_ternary_sizes.py.
std::vector<Shape> kernel_shapes() {
  return {
      {"few_tokens", {3, 2600}, 70, {70}, true},
      {"one_token_deep", {1, 8100}, 4400},
      {"few_tokens_groups64", {9, 1344}, 33, {33, 21}},
      {"few_tokens_groups192", {1, 1920}, 33, {33, 10}, true},
      {"few_tokens_large_grid", {13, 300}, 4230},
      {"some_tokens", {45, 1300}, 70, {70}, true},
      {"some_tokens_groups128", {17, 1408}, 100, {100, 11}},
      {"some_tokens_large_grid", {17, 130}, 16900},
      {"tiled", {197, 130}, 4100, {4100}, true},
      {"tiled_groups64", {70, 192}, 5400, {5400, 3}, true},
      {"tiled_deep", {4170, 780}, 17},
      {"tiled_deep_groups256", {2090, 768}, 20, {20, 3}},
  };
}

std::vector<LinearCase> linear_cases() {
  std::vector<Shape> shapes = kernel_shapes();
  shapes.push_back({"vector", {100}, 17, {}, true});
  shapes.push_back({"model_width", {2, 8640}, 65});
  shapes.push_back({"filling_shared_memory", {2, 33000}, 40});
  shapes.push_back({"past_exact_sums", {2, (1 << 18) + 200}, 5, {5}});
  shapes.push_back({"no_columns", {3, 0}, 5, {}, true});
  std::vector<LinearCase> cases;
  for (const LinearSetup& setup : kOperands) {
    for (const Shape& shape : shapes) cases.push_back({shape, setup});
    const std::tuple<const char*, Layout, Layout> layouts[] = {
        {"rank3", {}, {}},
        {"misaligned", kMisaligned, kMisaligned},
        {"padded", kPadded, kPadded},
        {"scattered", kScattered, kScattered},
        {"reversed", kReversed, kReversed},
        {"permuted", {.order = {2, 0, 1}}, {.order = {1, 2, 0}}}};
    for (const auto& [name, x, out] : layouts) {
      LinearSetup placed = setup;
      placed.x = x;
      placed.out = out;
      placed.bias = {.shift = x.shift, .step = x.step, .reversed = x.reversed};
      cases.push_back({{concat(name, "_few"), {2, 3, 200}, 70, {70}, true}, placed});
      cases.push_back({{concat(name, "_many"), {3, 1400, 40}, 10, {10}, true}, placed});
    }
  }
  for (const Activations activations : {Activations::kFloat, Activations::kInt8}) {
    for (const DType x : kFloatTypes) {
      for (const DType out : kFloatTypes) {
        cases.push_back(
            {{"types", {19, 384}, 70, {70, 3}, true}, {x, activations, out, DType::kBF16}});
      }
    }
  }
  return cases;
}

LinearProblem random_problem(const Shape& shape, const LinearSetup& setup) {
  Random random;
  const int64_t columns = shape.x[shape.x.size() - 1];
  LinearProblem problem{random.normal(shape.x, setup.x_type),
                        random.integers({shape.rows, columns}, -1, 1),
                        random.normal(shape.scale, DType::kF32)};
  if (shape.bias) problem.bias = random.normal({shape.rows}, setup.bias_type, 8);
  return problem;
}

struct Solved {
  LinearProblem problem;
  Values expected;
};

Solved solve(const LinearCase& test) {
  const LinearProblem problem = random_problem(test.shape, test.setup);
  return {problem, problem.reference(test.setup.activations)};
}

using TernaryLinearCases = CaseTest<LinearCase>;
TRINE_CASES_ON_ALL_TARGETS(TernaryLinearCases, linear_cases());

TEST_P(TernaryLinearCases, MatchReference) {
  const LinearSetup& setup = test_case().setup;
  const Solved& solved = shared(solve);
  EXPECT_TRUE(
      near(solved.problem.run(context(), setup), solved.expected, tolerance(setup.out_type)));
}

TEST(TernaryLinearShapes, ReachEveryGpuKernel) {
  for (const LinearSetup& setup : kOperands) {
    std::set<std::pair<cuda::LinearKernel, bool>> reached;
    for (const Shape& shape : kernel_shapes()) {
      PackedLinearParams params;
      params.x = rows_of(Tensor(nullptr, setup.x_type, shape.x));
      params.weight = {.rows = shape.rows,
                       .columns = shape.x[1],
                       .padded_rows = round_up(shape.rows, kPackedRowMultiple),
                       .padded_columns = round_up(shape.x[1], kPackedColumnMultiple),
                       .groups = shape.scale.size() == 2 ? shape.scale[1] : 1};
      params.weight.group_columns = params.weight.padded_columns / params.weight.groups;
      params.int8 = setup.activations == Activations::kInt8;
      for (const auto target : {cuda::Target::kSm80, cuda::Target::kSm90}) {
        reached.emplace(cuda::plan_packed_linear(params, {132, target}).kernel,
                        params.weight.groups > 1);
      }
    }
    for (const auto kernel :
         {cuda::LinearKernel::kStream, cuda::LinearKernel::kSm80, cuda::LinearKernel::kSm90}) {
      for (const bool grouped : {false, true}) {
        EXPECT_TRUE(reached.contains({kernel, grouped}))
            << setup << ", kernel " << static_cast<int>(kernel) << ", grouped " << grouped;
      }
    }
  }
}

using TernaryLinear = TargetTest;
TRINE_ON_ALL_TARGETS(TernaryLinear);

TEST_P(TernaryLinear, ConstantRows) {
  const LinearProblem problem{Values::filled({1, 128}, 1), constant_rows({3, 128}, {1, 0, -1})};
  for (const LinearSetup& setup : kOperands) {
    EXPECT_TRUE(near(problem.run(context(), setup), {{1, 3}, {128, 0, -128}}, 1e-5, 1)) << setup;
  }
}

TEST_P(TernaryLinear, EveryTailOfTokens) {
  Values trits = Values::filled({33, 256}, 0);
  for (int row = 0; row < 33; ++row) std::fill_n(&trits.at(row), row + 1, 1);
  const TernaryWeight weight = make_weight(context(), trits);
  for (const int tokens : {1, 2, 3, 4, 5, 8, 17, 31, 32, 33, 129}) {
    Values x = Values::filled({tokens, 256}, 0);
    Values expected = Values::filled({tokens, 33}, 0);
    for (int token = 0; token < tokens; ++token) {
      std::fill_n(&x.at(token), 256, token + 1);
      for (int row = 0; row < 33; ++row) expected.at(token, row) = (token + 1) * (row + 1);
    }
    EXPECT_TRUE(identical(run_linear(context(), x, weight), expected));
    EXPECT_TRUE(near(run_linear(context(), x, weight, {DType::kF32, Activations::kInt8}), expected,
                     1e-5, 1));
  }
}

TEST_P(TernaryLinear, EveryTailOfRowsAndColumns) {
  for (const int64_t columns : {1, 16, 100, 129, 8640}) {
    for (const int64_t rows : {1, 3, 17}) {
      const LinearProblem problem{Values::filled({2, columns}, 1),
                                  Values::filled({rows, columns}, 1)};
      for (LinearSetup setup : kOperands) {
        setup.x = kPadded;  // NaN follows each row.
        setup.out_type = DType::kF32;
        EXPECT_TRUE(near(problem.run(context(), setup),
                         Values::filled({2, rows}, static_cast<double>(columns)), 1e-5))
            << setup;
      }
    }
  }
}

TEST_P(TernaryLinear, Int8RowsKeepTheirBitsInAnyBatch) {
  const LinearSetup setup{DType::kF32, Activations::kInt8};
  const LinearProblem problem = random_problem({"", {4200, 256}, 33, {33}, true}, setup);
  const TernaryWeight weight = make_weight(context(), problem.trits, problem.scale);
  const auto run = [&](int64_t begin, int64_t end) {
    return run_linear(context(), problem.x.rows(begin, end), weight, setup, problem.bias);
  };
  for (const int64_t tokens : {2, 3, 4, 5, 8, 17, 31, 32, 33, 129, 4200}) {
    const Values batch = run(0, tokens);
    for (const int64_t row : {int64_t{0}, tokens / 2, tokens - 1}) {
      EXPECT_TRUE(identical(batch.rows(row, row + 1), run(row, row + 1)))
          << row << " of " << tokens;
    }
  }
}

TEST_P(TernaryLinear, Int8RoundsHalfToEvenAndHasAFloor) {
  Values x = Values::filled({3, 7}, 0);
  std::ranges::copy(std::vector{127.0, 0.5, 1.5, 2.5, -0.5, -1.5, 0.9}, &x.at(1));
  x.at(2, 0) = 1e-6;  // 12.7 steps of 1e-5 / 127.
  const LinearProblem problem{x, Values::filled({1, 7}, 1)};
  EXPECT_TRUE(near(problem.run(context(), {DType::kF32, Activations::kInt8}),
                   {{3, 1}, {0, 130, 13e-5 / 127}}, 1e-5, 1));
}

TEST_P(TernaryLinear, ScaleMultiplies) {
  for (const double scale : {2.0, 0.5}) {
    const LinearProblem problem{Values::filled({4}, 1), Values::filled({1, 4}, 1),
                                Values::filled({}, scale)};
    for (const LinearSetup& setup : kOperands) {
      EXPECT_TRUE(near(problem.run(context(), setup), Values::list({4 * scale}), 1e-5)) << setup;
    }
  }
}

TEST_P(TernaryLinear, LargestInt8SumsDoNotOverflow) {
  for (const int64_t columns : {1 << 18, (1 << 18) + 64, (1 << 19) + 1}) {
    const LinearProblem problem{constant_rows({2, columns}, {1, -1}),
                                constant_rows({2, columns}, {1, -1})};
    const auto sum = static_cast<double>(columns);
    EXPECT_TRUE(near(problem.run(context(), {DType::kF32, Activations::kInt8}),
                     {{2, 2}, {sum, -sum, -sum, sum}}, 1e-5));
  }
}

// Each kernel's 16-bit sums at their largest, and on the GPU the longest row that it streams.
TEST_P(TernaryLinear, LargestInt8SumsFitAtEveryBatch) {
  const std::array<int64_t, 3> sizes[] = {{1, 49152, 1},  {1, 8192, 1},           {2, 8192, 1},
                                          {3, 8192, 1},   {4, 8192, 1},           {5, 8192, 1},
                                          {13, 8192, 1},  {50, 8192, 1},          {50, 8192, 2},
                                          {130, 1024, 1}, {1, (1 << 19) + 128, 2}};
  for (const auto& [tokens, columns, groups] : sizes) {
    std::vector<double> signs(tokens);
    Values expected = Values::filled({tokens, 2}, 0);
    for (int64_t token = 0; token < tokens; ++token) {
      signs[token] = token % 3 == 1 ? -1 : 1;
      expected.at(token, 0) = signs[token] * static_cast<double>(columns);
      expected.at(token, 1) = -expected.at(token, 0);
    }
    const LinearProblem problem{constant_rows({tokens, columns}, signs),
                                constant_rows({2, columns}, {1, -1}),
                                Values::filled({2, groups}, 1)};
    EXPECT_TRUE(near(problem.run(context(), {DType::kF32, Activations::kInt8}), expected, 1e-5))
        << tokens << " x " << columns << " in " << groups << " groups";
  }
}

TEST_P(TernaryLinear, F32KeepsAllItsBitsAndItsRange) {
  Values identity = Values::filled({64, 64}, 0);
  for (int i = 0; i < 64; ++i) identity.at(i, i) = 1;
  Values x = Random().normal({2, 64}, DType::kF32);
  x.at(1, 0) = std::numeric_limits<float>::max();
  x.at(1, 1) = 0x1.fffffep-80;
  // Each element against itself, to one unit in its last place.
  EXPECT_TRUE(near(LinearProblem{x, identity}.run(context(), {}), x, 0x1p-23, 1));
}

TEST_P(TernaryLinear, NanAndInfinityStayInTheirRows) {
  for (const LinearSetup& setup : kOperands) {
    for (const int64_t tokens : {6, 40}) {
      LinearProblem problem = random_problem({"", {tokens, 200}, 20, {20}, true}, setup);
      problem.x.at(1, 199) = kNan;
      problem.x.at(2, 0) = kInf;
      problem.x.at(4, 70) = -kInf;
      EXPECT_TRUE(near(problem.run(context(), setup), problem.reference(setup.activations),
                       tolerance(setup.out_type)))
          << setup;
    }
  }
}

TEST_P(TernaryLinear, SumsAreWiderThanF16) {
  const Values x{{1, 4}, {40000, 40000, -40000, -40000}};
  const LinearProblem problem{x, {{2, 4}, {1, 1, 1, 1, 1, 1, 0, 0}}};
  EXPECT_TRUE(near(problem.run(context(), {DType::kF16}), {{1, 2}, {0, kInf}}, 0));
  EXPECT_TRUE(near(problem.run(context(), {DType::kF16, Activations::kFloat, DType::kF32}),
                   {{1, 2}, {0, 80000}}, 0));
}

TEST_P(TernaryLinear, EmptyOutputSucceeds) {
  EXPECT_EQ(random_problem({"", {0, 64}, 5}, {}).run(context(), {}).shape, Dims({0, 5}));
  EXPECT_EQ(random_problem({"", {3, 64}, 0}, {}).run(context(), {}).shape, Dims({3, 0}));
}

TEST_P(TernaryLinear, ScratchCoversEverySmallerBatch) {
  const TernaryWeight weight = make_weight(context(), Values::filled({70, 300}, 0));
  for (const LinearSetup& setup : kOperands) {
    size_t previous = 0;
    for (int64_t tokens = 0; tokens <= 300; ++tokens) {
      const Tensor x(nullptr, setup.x_type, {tokens, 300}, context().device());
      const size_t bytes =
          ternary_linear_scratch(context(), x, weight, {.activations = setup.activations});
      ASSERT_GE(bytes, previous) << setup << ", " << tokens << " tokens";
      previous = bytes;
    }
  }
}

TEST_P(TernaryLinear, SameBitsOnEveryRun) {
  for (const LinearSetup& setup : kOperands) {
    for (const int64_t tokens : {1, 40}) {
      const LinearProblem problem = random_problem({"", {tokens, 1536}, 130, {130, 12}}, setup);
      EXPECT_TRUE(repeats([&](const Context& on) { return problem.run(on, setup); })) << setup;
    }
  }
}

}  // namespace
}  // namespace trine::test
