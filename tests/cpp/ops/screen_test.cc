// The screened head against float64. A logit that is right to within f32's rounding has been
// rescored, since an estimate is thousands of times further off.
#include "ops/screen.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <numeric>

#include "core/screen_rule.h"
#include "harness/sample_rows.h"
#include "harness/targets.h"

namespace trine::test {
namespace {

constexpr int64_t kVocab = 6003;
constexpr int64_t kWidth = 136;

const SampleRow kGreedy{};
const SampleRow kTop40{{.temperature = 1, .top_k = 40}, 0.9F};
const SampleRow kTopP{{.temperature = 1, .top_p = 0.95F}, 0.5F};
// More than a block of the GPU takes, and a top-k that is more than there are leaders.
const std::vector<SampleRow> kRanked{kGreedy,
                                     kTop40,
                                     {{.temperature = 0.5F, .top_k = 2}, 0.99F},
                                     kGreedy,
                                     kTop40,
                                     {{.temperature = 3, .top_k = 100, .top_p = 0.8F}, 0.7F},
                                     kGreedy,
                                     kGreedy,
                                     {{.temperature = 1e30F, .top_k = 3}, 0.5F},
                                     kTop40,
                                     {{.temperature = 1, .top_k = 300}, 0.999F}};

struct Problem {
  // The exact logits of one row, and the error that f32 may add to each.
  std::pair<std::vector<double>, std::vector<double>> reference(int64_t row) const {
    std::vector<double> logits(head.shape[0]), errors(head.shape[0]);
    const int64_t width = head.shape[1];
    for (size_t token = 0; token < logits.size(); ++token) {
      for (int64_t i = 0; i < width; ++i) {
        const double product = head.data[token * width + i] * x.data[row * width + i];
        logits[token] += product;
        errors[token] += 1e-6 * std::abs(product);
      }
    }
    return {logits, errors};
  }

  Values head, x;
  DType dtype = DType::kBF16;
};

// The logits have a deviation of about 5, like a trained model's.
Problem random_problem(int64_t rows, DType dtype = DType::kBF16, int64_t vocab = kVocab,
                       int64_t width = kWidth) {
  Random random;
  return {random.normal({vocab, width}, dtype, 5 / std::sqrt(width)),
          random.normal({rows, width}, dtype), dtype};
}

void edit(Values& matrix, const std::function<double(int64_t, int64_t, double)>& value_at) {
  for (int64_t i = 0; i < matrix.size(); ++i) {
    matrix.data[i] = value_at(i / matrix.shape[1], i % matrix.shape[1], matrix.data[i]);
  }
  matrix = matrix.rounded(DType::kBF16);
}

enum class Route { kDense, kScreened, kSettled };

class ScreenedHead : public TargetTest {
 protected:
  struct Result {
    Values logits, tokens;
  };

  Result run(const Problem& problem, const std::vector<SampleRow>& draws,
             Route route = Route::kScreened) const {
    const int64_t rows = std::ssize(draws);
    const Context host;
    const TestTensor head(context(), problem.dtype, problem.head);
    const TestTensor x(context(), problem.dtype, problem.x.rows(0, rows));
    const TestTensor logits(context(), DType::kF32, Dims{rows, problem.head.shape[0]});
    const TestTensor tokens(context(), DType::kI32, Dims{rows});
    const SampleRows table(context(), draws);
    if (route != Route::kScreened) {
      with_scratch(context(), dense_linear_scratch(context(), x), [&](Scratch scratch) {
        dense_linear(context(), x, {head.view()}, logits, scratch);
      });
    }
    if (route != Route::kDense) {
      const Screen screen(context(), head, TestTensor(host, DType::kF32, problem.head));
      with_scratch(context(), screen.scratch_bytes(context(), rows), [&](Scratch scratch) {
        route == Route::kScreened ? screen.logits(context(), x, table.view(), logits, scratch)
                                  : screen.settle(context(), x, table.view(), logits, scratch);
      });
    }
    with_scratch(context(), sample_scratch(logits), [&](Scratch scratch) {
      sample(context(), logits, table.view(), tokens, scratch);
    });
    return {logits.read(), tokens.read()};
  }

  // Every token that a row may draw must be exact, and no estimate may pass for one of them. Where
  // the engine would screen the row, those tokens must have the same bits on the route that other
  // batches take. Returns the share of estimates in the first row.
  double check_ranked(const Problem& problem, const std::vector<SampleRow>& draws) const {
    const Result screened = run(problem, draws);
    const Result other = run(problem, draws, on_gpu() ? Route::kSettled : Route::kDense);
    EXPECT_TRUE(identical(screened.tokens, other.tokens));
    std::vector<double> shares;
    for (int64_t row = 0; row < std::ssize(draws); ++row) {
      const auto [exact, errors] = problem.reference(row);
      std::vector<double> ranked = exact;
      std::ranges::replace_if(ranked, [](double logit) { return std::isnan(logit); }, -kInf);
      const auto last = ranked.begin() + std::max<int64_t>(draws[row].options.top_k, 1) - 1;
      std::ranges::nth_element(ranked, last, std::greater());
      int estimates = 0;
      for (size_t token = 0; token < exact.size(); ++token) {
        const double logit = screened.logits.at(row, static_cast<int64_t>(token));
        const bool is_exact = std::isfinite(exact[token])
                                  ? std::abs(logit - exact[token]) <= errors[token]
                                  : identical(Values::list({logit}), Values::list({exact[token]}));
        estimates += is_exact ? 0 : 1;
        if (exact[token] < *last && logit < *last) continue;
        const double there = other.logits.at(row, static_cast<int64_t>(token));
        const bool is_ever_screened = draws[row].options.top_k <= kMostScreenedTopK;
        if (is_exact && (logit == there || std::isnan(logit) || !is_ever_screened)) continue;
        ADD_FAILURE() << "token " << token << " of row " << row << " has " << logit << " and "
                      << there << ", not " << exact[token];
        break;
      }
      shares.push_back(estimates / static_cast<double>(exact.size()));
    }
    return shares.front();
  }
};
TRINE_ON_ALL_TARGETS(ScreenedHead);

TEST_P(ScreenedHead, RescoresTheTokensThatCanBeDrawn) {
  EXPECT_GT(check_ranked(random_problem(std::ssize(kRanked)), kRanked), 0.98);
}

TEST_P(ScreenedHead, AnyTypeAndShape) {
  for (const DType dtype : kFloatTypes) {
    EXPECT_GT(check_ranked(random_problem(2, dtype, 300, 1288), {kGreedy, kTop40}), 0.5) << dtype;
  }
  check_ranked(random_problem(1, DType::kBF16, 1, 8), {kGreedy});
  // A group of this vocabulary has more tokens than a block of the GPU has threads.
  EXPECT_GT(check_ranked(random_problem(2, DType::kF16, 140001, 8), {kTop40, kGreedy}), 0.9);
}

TEST_P(ScreenedHead, ARowDoesNotDependOnTheOthers) {
  const Problem problem = random_problem(std::ssize(kRanked));
  EXPECT_TRUE(identical(run(problem, kRanked).logits.rows(0, 2),
                        run(problem, {kRanked[0], kRanked[1]}).logits));
}

TEST_P(ScreenedHead, OtherSamplingIsAlmostExact) {
  const Problem problem = random_problem(3);
  const std::vector<SampleRow> draws{kTopP, {{.temperature = 0.6F}}, {{.temperature = 0.1F}}};
  const Values logits = run(problem, draws).logits;
  for (int64_t row = 0; row < 3; ++row) {
    const auto softmax = [&](std::vector<double> values) {
      const double best = std::ranges::max(values);
      for (double& value : values)
        value = std::exp((value - best) / draws[row].options.temperature);
      const double total = std::accumulate(values.begin(), values.end(), 0.0);
      for (double& value : values) value /= total;
      return values;
    };
    const auto [exact, errors] = problem.reference(row);
    const std::vector<double> expected = softmax(exact);
    const std::vector<double> found = softmax(logits.rows(row, row + 1).data);
    double distance = 0;
    int estimates = 0;
    for (int64_t token = 0; token < kVocab; ++token) {
      distance += std::abs(found[token] - expected[token]) / 2;
      if (std::abs(logits.at(row, token) - exact[token]) <= errors[token]) continue;
      ++estimates;
      EXPECT_LT(found[token], 1e-7) << token << " of row " << row;
    }
    EXPECT_LT(distance, 1e-4) << row;
    EXPECT_GT(estimates, kVocab / 4) << row;
  }
}

TEST_P(ScreenedHead, SettlingLeavesOtherSamplingAlone) {
  const Problem problem = random_problem(2);
  const std::vector draws{kTopP, kGreedy};
  EXPECT_TRUE(identical(run(problem, draws, Route::kSettled).logits.rows(0, 1),
                        run(problem, draws, Route::kDense).logits.rows(0, 1)));
}

TEST_P(ScreenedHead, OutliersInRowsColumnsAndStates) {
  Problem problem = random_problem(4);
  edit(problem.head, [](int64_t row, int64_t column, double value) {
    const double of_row = row % 500 == 7 ? 3 : row % 500 == 8 ? 1e-20 : 1;
    const double of_column = column == 3 ? 1000 : column == 4 ? 0 : 1;
    return value * of_row * of_column + (column == 5 ? 30 : 0) +
           (row == 9 && column == 6 ? -1e6 : 0);
  });
  edit(problem.x, [](int64_t row, int64_t column, double value) {
    if (column == 6) return std::abs(value);
    return column == 3               ? value / 1000
           : row == 1 && column == 7 ? 500
           : row == 2                ? value * 1e-20
                                     : value;
  });
  EXPECT_GT(check_ranked(problem, {kGreedy, kTop40, kTop40, kTop40}), 0.9);
}

// Plain rounding would lose nearly half a step in every column of these, all in one direction.
TEST_P(ScreenedHead, RoundingErrorsThatAgree) {
  Problem problem = random_problem(2, DType::kBF16, 2100, 1024);
  edit(problem.head, [](int64_t row, int64_t column, double value) {
    if (row == 1000) return column == 0 ? 7.0 : 0.45;
    if (row == 1001) return column == 0 ? 0 : 0.44;
    return value;
  });
  edit(problem.x, [](int64_t row, int64_t column, double) {
    return column == 0 ? 0 : row == 1 && column == 1 ? 300 : 1;
  });
  check_ranked(problem, {kGreedy, kGreedy});
  EXPECT_TRUE(identical(run(problem, {kGreedy, kGreedy}).tokens, Values::list({1000, 1000})));
}

// Pairs of columns cancel in the exact product but not in the estimates, whose errors then decide
// their order.
TEST_P(ScreenedHead, ErrorsAsLargeAsTheLogits) {
  Problem problem = random_problem(2);
  const Values noise = problem.head;
  edit(problem.head, [&](int64_t row, int64_t column, double value) {
    return column < 2 || column % 2 == 0 ? value : -noise.at(row, column - 1);
  });
  edit(problem.x, [](int64_t, int64_t, double) { return 1; });
  check_ranked(problem, {kTop40, {{.temperature = 1, .top_k = 128}, 0.5F}});
}

TEST_P(ScreenedHead, Ties) {
  Problem problem = random_problem(2);
  const Values distinct = problem.head;
  for (const int64_t kinds : {1, 50}) {
    edit(problem.head,
         [&](int64_t row, int64_t column, double) { return distinct.at(row % kinds, column); });
    check_ranked(problem, {kGreedy, kTop40});
    EXPECT_LT(run(problem, {kGreedy}).tokens.at(0), kinds);
  }
}

TEST_P(ScreenedHead, ValuesThatAreNotFinite) {
  Problem problem = random_problem(6);
  problem.head.at(0, 1) = problem.head.at(4000, 135) = kNan;
  problem.head.at(77, 2) = kInf;
  problem.x.at(0, 2) = problem.x.at(1, 2) = -1;
  problem.x.at(2, 2) = 1;
  problem.x.at(3, 9) = kNan;
  problem.x.at(4, 9) = kInf;
  std::fill_n(&problem.x.at(5), kWidth, 0);
  EXPECT_GT(check_ranked(problem, {kGreedy, kTop40, kTop40, kTop40, kGreedy, kGreedy}), 0.98);
}

TEST_P(ScreenedHead, RefusesWhatItCannotScreen) {
  const Context host;
  const TestTensor narrow(context(), DType::kBF16, Dims{4, 12});
  const TestTensor source(host, DType::kF32, Dims{4, 12});
  EXPECT_TRUE(throws([&] { return Screen(context(), narrow, source).bytes(); },
                     {"screen", "multiple of 8", "[4, 12]"}));
}

}  // namespace
}  // namespace trine::test
