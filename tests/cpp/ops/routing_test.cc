// Routing tokens to experts and mixing their results, against float64.
#include <algorithm>
#include <cmath>
#include <numeric>

#include "harness/targets.h"
#include "ops/expert_ops.h"

namespace trine::test {
namespace {

struct Routed {
  Routed(const Context& context, const Values& logits, int64_t chosen, bool normalised)
      : shares(context, DType::kF32, Dims{logits.shape[0], chosen}),
        rows(context, DType::kI32, Dims{logits.shape[0], chosen}),
        row_tokens(context, DType::kI32, Dims{logits.shape[0] * chosen}),
        starts(context, DType::kI32, Dims{logits.shape[1] + 1}) {
    route(context, TestTensor(context, DType::kF32, logits), normalised, routes());
  }

  Routes routes() const { return {shares, rows, row_tokens, starts}; }

  // The expert of each choice. It also checks that each has a row of its own, which names its
  // token.
  Values experts() const {
    const Values ends = starts.read();
    const Values tokens = row_tokens.read();
    Values found = rows.read();
    std::vector<int> uses(found.size());
    for (int64_t i = 0; i < found.size(); ++i) {
      const auto row = static_cast<size_t>(found.data[i]);
      EXPECT_EQ(++uses.at(row), 1);
      EXPECT_EQ(tokens.data[row], i / found.shape[1]);
      found.data[i] = static_cast<double>(std::ranges::upper_bound(ends.data, found.data[i]) -
                                          ends.data.begin() - 1);
    }
    EXPECT_EQ(ends.data.front(), 0);
    EXPECT_EQ(ends.data.back(), found.size());
    return found;
  }

  TestTensor shares, rows, row_tokens, starts;
};

using Routing = TargetTest;
TRINE_ON_ALL_TARGETS(Routing);

TEST_P(Routing, ChoosesTheLargestLogitsAndOfEqualOnesTheFirst) {
  for (const Dims& sizes :
       {Dims{1, 128, 8}, {300, 128, 8}, {17, 5, 5}, {3, 1, 1}, {20, 4096, 40}}) {
    const int64_t chosen = sizes[2];
    // bf16 has so few values that ties are common.
    const Values logits = Random().normal({sizes[0], sizes[1]}, DType::kBF16, 3);
    for (const bool normalised : {false, true}) {
      Values experts = Values::filled({sizes[0], chosen}, 0);
      Values shares = experts;
      for (int64_t token = 0; token < sizes[0]; ++token) {
        std::vector<int> order(sizes[1]);
        std::iota(order.begin(), order.end(), 0);
        const auto weight = [&](int expert) { return std::exp(logits.at(token, expert)); };
        std::ranges::stable_sort(order, std::greater(), weight);
        double total = 0;
        for (int64_t i = 0; i < (normalised ? chosen : sizes[1]); ++i) total += weight(order[i]);
        for (int64_t i = 0; i < chosen; ++i) {
          experts.at(token, i) = order[i];
          shares.at(token, i) = weight(order[i]) / total;
        }
      }
      const Routed routed(context(), logits, chosen, normalised);
      EXPECT_TRUE(identical(routed.experts(), experts)) << sizes;
      EXPECT_TRUE(near(routed.shares.read(), shares, tolerance(DType::kF32))) << sizes;
    }
  }
}

TEST_P(Routing, LogitsThatAreNotFiniteStillChooseDistinctExperts) {
  const Values logits{{3, 3}, {kNan, kNan, kNan, -kInf, -kInf, -kInf, -0.0, kInf, 0}};
  EXPECT_TRUE(
      identical(Routed(context(), logits, 2, true).experts(), {{3, 2}, {0, 1, 0, 1, 1, 0}}));
}

TEST_P(Routing, MixingAddsEachTokensResults) {
  constexpr int64_t kChosen = 3;
  Random random;
  const Routed routed(context(), random.normal({20, 7}, DType::kF32), kChosen, false);
  const Values rows = routed.rows.read();
  const Values shares = routed.shares.read();
  for (const DType dtype : kFloatTypes) {
    const Values results = random.normal({rows.size(), 603}, dtype);
    Values expected = random.normal({20, 603}, DType::kF32);
    const TestTensor sum(context(), DType::kF32, expected, kPadded);
    mix(context(), TestTensor(context(), dtype, results, kMisaligned), routed.routes(), sum);
    for (int64_t i = 0; i < rows.size(); ++i) {
      for (int64_t column = 0; column < results.shape[1]; ++column) {
        expected.at(i / kChosen, column) +=
            shares.data[i] * results.at(static_cast<int64_t>(rows.data[i]), column);
      }
    }
    EXPECT_TRUE(near(sum.read(), expected, tolerance(DType::kF32)));
  }
}

}  // namespace
}  // namespace trine::test
