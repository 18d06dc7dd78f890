// The grouped linear layer on every format of weight, against float64.
#include <algorithm>
#include <set>

#include "cuda/linear/grouped_plan.h"
#include "harness/errors.h"
#include "harness/ternary.h"
#include "ops/expert_ops.h"

namespace trine::test {
namespace {

// A batch repeats so many distinct tokens, which keeps the reference quick.
constexpr int64_t kDistinctTokens = 13;

struct Format {
  int bits = 2;       // 0 for dense floats.
  int64_t group = 0;  // 0 for whole rows.
  bool offsets = false;
  DType type = DType::kF32;  // Of dense floats. Scales and offsets are exact in it.
};

std::ostream& operator<<(std::ostream& stream, const Format& format) {
  return stream << "bits" << format.bits << "_group" << format.group
                << (format.offsets ? "_offsets_" : "_") << format.type;
}

constexpr Format kTrits{};
constexpr Format kInt4{4, 128, false, DType::kF16};
constexpr Format kInt8{8, 32, true, DType::kBF16};
constexpr Format kDense{.bits = 0, .type = DType::kBF16};
constexpr Format kFormats[] = {
    kTrits, {2, 64}, {2, 128, false, DType::kF16}, kInt4, {4}, {4, 16, true}, kInt8, {8},
    {0},    kDense,  {0, 0, false, DType::kF16}};

const LinearSetup kBf16{DType::kBF16};
const LinearSetup kQuantised{DType::kBF16, Activations::kInt8};

// `dense` has the values of its weights.
struct Expert {
  Expert(Random& random, const Format& format, int64_t rows, int64_t columns) {
    if (format.bits == 0) {
      codes = dense = random.normal({rows, columns}, format.type);
      return;
    }
    const int64_t largest = (1 << (format.bits - 1)) - 1;
    const Dims groups{rows, format.group == 0 ? 1 : columns / format.group};
    codes = random.integers({rows, columns}, format.bits == 2 ? -1 : -largest - 1, largest);
    scale = random.normal(groups, format.type, 0.5 / static_cast<double>(largest));
    if (format.bits > 2 && format.group > 0) make_exact(random, format);
    dense = dense_of(codes, scale);
    for (int64_t i = 0; format.offsets && i < dense.size(); ++i) {
      dense.data[i] += offset.data[i / format.group];
    }
  }

  // The GPU rounds an integer weight with groups to the 16-bit type of x. That changes nothing if
  // a scale is a power of two, and an offset a few times it.
  void make_exact(Random& random, const Format& format) {
    for (double& value : scale.data) {
      value = std::ldexp(value < 0 ? -1 : 1, static_cast<int>(random.integer(-2, 2)) - format.bits);
    }
    // One that f16 cannot hold keeps them all in f32.
    if (format.type == DType::kF32) scale.data.front() = 0x1p-40;
    if (!format.offsets) return;
    offset = random.integers(scale.shape, -8, 8);
    for (int64_t i = 0; i < offset.size(); ++i) offset.data[i] *= scale.data[i];
  }

  IntWeight integers(const Context& context, int bits) const {
    const TestTensor parts[] = {{context, DType::kI8, codes}, {context, DType::kF32, scale}};
    if (offset.data.empty()) return IntWeight::from_codes(context, parts[0], parts[1], bits);
    const TestTensor offsets(context, DType::kF32, offset);
    return IntWeight::from_codes(context, parts[0], parts[1], bits, offsets.view());
  }

  Values codes, scale, offset, dense;
};

WeightStack stack_of(const Context& context, const Format& format,
                     const std::vector<Expert>& experts) {
  std::vector<TernaryWeight> trits;
  std::vector<IntWeight> integers;
  std::deque<TestTensor> kept;
  std::vector<Tensor> floats;
  for (const Expert& expert : experts) {
    if (format.bits == 2) trits.push_back(make_weight(context, expert.codes, expert.scale));
    if (format.bits > 2) integers.push_back(expert.integers(context, format.bits));
    if (format.bits > 0) continue;
    floats.push_back(kept.emplace_back(context, format.type, expert.dense, kScattered));
  }
  if (format.bits == 0) return WeightStack::of(context, floats);
  return format.bits == 2 ? WeightStack::of(context, trits) : WeightStack::of(context, integers);
}

std::vector<Expert> random_experts(const Format& format, int count, int64_t rows, int64_t columns) {
  Random random;
  std::vector<Expert> experts;
  experts.reserve(count);
  for (int i = 0; i < count; ++i) experts.emplace_back(random, format, rows, columns);
  return experts;
}

// The rows of x, and how many of them each expert takes.
struct Groups {
  Values starts() const {
    std::vector<double> sums{0};
    for (const int64_t size : sizes) sums.push_back(sums.back() + static_cast<double>(size));
    return Values::list(sums);
  }

  int64_t rows = 0;
  std::vector<int64_t> sizes;
};

Values multiply(const Launcher& to, const WeightStack& stack, const Values& x, const Values& starts,
                const LinearSetup& setup) {
  const Context& context = to.context();
  const TestTensor input(context, setup.x_type, x, setup.x);
  const TestTensor indices(context, setup.x.step > 1 ? DType::kI64 : DType::kI32, starts, setup.x);
  const TestTensor out(context, setup.out_type, Dims{x.shape[0], stack.shape()[1]}, setup.out);
  const GroupedLinearOptions options{setup.activations};
  with_scratch(context, grouped_linear_scratch(context, input, stack, options), [&](Scratch bytes) {
    grouped_linear(to, input, StackedWeight::of(stack), indices, out, bytes, options);
  });
  return out.read();
}

void check(const Context& context, const Format& format, const std::vector<Expert>& experts,
           const std::vector<LinearSetup>& setups, const std::vector<Groups>& routings) {
  const WeightStack stack = stack_of(context, format, experts);
  const Dims shape = experts.front().dense.shape;
  ASSERT_EQ(stack.shape(), (Dims{std::ssize(experts), shape[0], shape[1]}));
  for (const LinearSetup& setup : setups) {
    if (setup.activations == Activations::kInt8 && format.bits == 0) continue;
    const Values x = Random(2).normal({kDistinctTokens, shape[1]}, setup.x_type);
    std::vector<Values> products;
    products.reserve(experts.size());
    for (const Expert& expert : experts) {
      products.push_back(LinearProblem{.x = x, .trits = expert.dense}.reference(setup.activations));
    }
    for (const Groups& groups : routings) {
      Values expected = Values::filled({groups.rows, shape[0]}, 0);
      for (int64_t expert = 0, row = 0; expert < std::ssize(experts); ++expert) {
        for (int64_t i = 0; i < groups.sizes[expert]; ++i, ++row) {
          std::copy_n(&products[expert].at(row % kDistinctTokens), shape[0], &expected.at(row));
        }
      }
      const Values out = multiply(context, stack, cycled(x, groups.rows), groups.starts(), setup);
      EXPECT_TRUE(near(out, expected, tolerance(setup.out_type), shape[0]))
          << format << " " << shape << ", " << setup << ", M = " << groups.rows;
    }
  }
}

const std::vector<Groups> kSmallRoutings = {{1, {0, 0, 1, 0}},
                                            {3, {0, 0, 0, 0}},
                                            {4, {1, 1, 1, 1}},
                                            {55, {17, 0, 33, 2}},
                                            {203, {0, 0, 0, 203}}};

using GroupedFormats = CaseTest<Format>;
TRINE_CASES_ON_ALL_TARGETS(GroupedFormats, kFormats);

TEST_P(GroupedFormats, MatchFloat64) {
  check(context(), test_case(), random_experts(test_case(), 4, 70, 384),
        {{DType::kF32}, {DType::kF16}, kBf16, kQuantised}, kSmallRoutings);
}

TEST_P(GroupedFormats, TakeAnyWidthAndStrides) {
  const int64_t group = test_case().group;
  const std::vector<LinearSetup> setups = {
      {.x_type = DType::kBF16, .out_type = DType::kF32, .x = kScattered, .out = kReversed},
      {.x_type = DType::kBF16, .x = kPadded, .out = kScattered},
      {.activations = Activations::kInt8, .out_type = DType::kF16, .x = kReversed}};
  for (const int64_t columns : {group > 0 ? group : 75, group > 0 ? 5 * group : 88}) {
    check(context(), test_case(), random_experts(test_case(), 4, 9, columns), setups,
          {kSmallRoutings[3]});
  }
}

using GroupedLinear = TargetTest;
TRINE_ON_TARGETS(GroupedLinear, fast_targets());

// Among them, these reach each of Hopper's tiles, and give a block several.
constexpr int kLargeExperts = 70;
constexpr int64_t kLargeRows = 200;
constexpr int64_t kLargeColumns = 1152;
constexpr int64_t kLargeBatches[] = {20, 200, 2000, 5000, 9000, 12000};

TEST_P(GroupedLinear, ManyUnevenGroups) {
  Random random;
  std::vector<Groups> routings;
  for (const int64_t rows : kLargeBatches) {
    if (!on_gpu() && rows > 2000) break;
    Groups& groups = routings.emplace_back(Groups{rows, std::vector<int64_t>(kLargeExperts)});
    for (int64_t row = 0; row < rows * 9 / 10; ++row) {
      ++groups.sizes[random.integer(0, random.integer(0, kLargeExperts - 1))];
    }
  }
  for (const Format& format : {kTrits, kInt4, kInt8, kDense}) {
    if (!on_gpu() && format.bits > 2) continue;
    check(context(), format,
          random_experts(format, kLargeExperts, kLargeRows, on_gpu() ? kLargeColumns : 128),
          format.bits == 2 ? std::vector{kBf16, kQuantised} : std::vector{kBf16}, routings);
  }
}

TEST(GroupedPlans, TheLargeBatchesReachEveryTileOfHopper) {
  std::set<int> reached;
  for (const int64_t rows : kLargeBatches) {
    GroupedLinearParams params{.layer = {}, .starts = {}, .experts = kLargeExperts};
    params.layer.x = rows_of(Tensor(nullptr, DType::kBF16, {rows, kLargeColumns}));
    params.layer.weight = {.rows = kLargeRows, .padded_columns = kLargeColumns};
    params.layer.int8 = true;
    const cuda::LinearPlan plan =
        cuda::plan_grouped_linear(params, {132, cuda::Target::kSm90}).linear;
    EXPECT_EQ(plan.kernel, cuda::LinearKernel::kSm90);
    reached.insert(plan.tile);
  }
  for (const cuda::LinearTile& tile : cuda::kSm90Tiles) {
    EXPECT_EQ(reached.contains(static_cast<int>(&tile - cuda::kSm90Tiles)),
              cuda::has_grouped_kernel(tile.rows, tile.tokens, {}))
        << tile.rows << " x " << tile.tokens;
  }
}

TEST_P(GroupedLinear, ScalesMayDifferInForm) {
  Random random;
  const auto mixed = [&](std::initializer_list<Format> formats) {
    std::vector<Expert> experts;
    for (const Format& format : formats) experts.emplace_back(random, format, 33, 384);
    check(context(), *formats.begin(), experts, {{DType::kF32}}, {{8, {2, 3, 3}}});
  };
  mixed({kTrits, {2, 192}, {2, 128, false, DType::kF16}});
  mixed({kInt4, {4}, {4, 32, true}});
}

TEST_P(GroupedLinear, ARowDependsOnNothingButItsExpert) {
  for (const Format& format : {kTrits, kInt4, kDense}) {
    const WeightStack stack = stack_of(context(), format, random_experts(format, 2, 130, 640));
    const Values token = Random().normal({1, 640}, DType::kBF16);
    Values batch = Values::filled({900, 640}, kNan);
    std::ranges::copy(token.data, &batch.at(333));
    const LinearSetup setup{.x_type = DType::kBF16, .out_type = DType::kF32};
    const auto among_others = [&](const Context& on) {
      return multiply({on, SumOrder::kDecode}, stack, batch, Values::list({0, 333, 900}), setup)
          .rows(333, 334);
    };
    EXPECT_TRUE(identical(
        among_others(context()),
        multiply({context(), SumOrder::kDecode}, stack, token, Values::list({0, 0, 1}), setup)));
    EXPECT_TRUE(repeats(among_others));
  }
}

using GroupedErrors = ErrorTest;
TRINE_ON_TARGETS(GroupedErrors, fast_targets());

TEST_P(GroupedErrors, BadStartsAreReported) {
  const WeightStack stack = stack_of(context(), kTrits, random_experts(kTrits, 2, 8, 64));
  const TestTensor x(context(), DType::kF32, Values::filled({5, 64}, 1));
  for (const std::vector<double>& bad : std::vector<std::vector<double>>{
           {1, 2, 5}, {0, 7, 5}, {0, 2, 6}, {0, -1, 5}, {0, 2, -7}, {0, 0x1p32 + 1, 5}}) {
    const TestTensor starts(context(), DType::kI64, Values::list(bad));
    const TestTensor out(context(), DType::kF32, Dims{5, 8});
    with_scratch(context(), grouped_linear_scratch(context(), x, stack), [&](Scratch bytes) {
      EXPECT_TRUE(reports([&] { grouped_linear(context(), x, stack, starts, out, bytes); },
                          {"grouped_linear: starts"}));
    });
    EXPECT_TRUE(identical(out.read(), Values::filled({5, 8}, kNan)));
  }
}

TEST_P(GroupedErrors, BadArgumentsAreNamed) {
  const WeightStack stack = stack_of(context(), kDense, random_experts(kDense, 2, 8, 16));
  const Tensor x = make({5, 16});
  const Tensor starts = indices({3});
  const Tensor out = make({5, 8});
  const auto call = [&](const Tensor& input, const Tensor& groups, const Tensor& result,
                        Activations activations = Activations::kFloat) {
    return
        [=, this] { grouped_linear(context(), input, stack, groups, result, {}, {activations}); };
  };
  EXPECT_TRUE(throws(call(make({1, 5, 16}), starts, out), {"x must", "[M, K]"}));
  EXPECT_TRUE(throws(call(make({5, 15}), starts, out), {"K = 16"}));
  EXPECT_TRUE(throws(call(x, indices({2}), out), {"starts must", "[E + 1]"}));
  EXPECT_TRUE(throws(call(x, make({3}), out), {"starts must"}, kType));
  EXPECT_TRUE(throws(call(x, elsewhere(starts), out), {"starts must be on"}));
  EXPECT_TRUE(throws(call(x, starts, make({5, 9})), {"out must", "[M, N]"}));
  EXPECT_TRUE(throws(call(x, starts, x.slice(1, 0, 8)), {"out must not overlap x"}));
  EXPECT_TRUE(throws(call(x, starts, out, Activations::kInt8), {"int8 activations need"}));
  EXPECT_TRUE(throws(call(x, starts, out), {"scratch"}));

  const auto stacking = [&](const std::vector<Tensor>& weights) {
    return [=, this] { WeightStack::of(context(), weights); };
  };
  EXPECT_TRUE(throws(stacking({}), {"at least one weight"}));
  EXPECT_TRUE(throws(stacking({make({0, 4})}), {"not empty"}));
  EXPECT_TRUE(throws(stacking({x, out}), {"one shape", "index 1"}));
  EXPECT_TRUE(throws(stacking({x, elsewhere(x)}), {"weight 1 must be on"}));
  EXPECT_TRUE(throws(stacking({x, make({5, 16}, DType::kF16)}), {"one kind"}, kType));
}

}  // namespace
}  // namespace trine::test
