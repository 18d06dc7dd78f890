// The CPU and the GPU walk the tokens in different orders, so single draws differ. Over an even
// grid of uniform numbers, though, each token must take its share to within one draw.
#include <algorithm>
#include <cmath>
#include <numeric>

#include "harness/sample_rows.h"
#include "harness/targets.h"
#include "ops/decoder_ops.h"

namespace trine::test {
namespace {

struct Settings {
  double temperature = 1;
  int64_t top_k = 0;
  double top_p = 1;
  double min_p = 0;

  SampleRow with(double uniform) const {
    return {{.temperature = static_cast<float>(temperature),
             .top_k = top_k,
             .top_p = static_cast<float>(top_p),
             .min_p = static_cast<float>(min_p)},
            static_cast<float>(uniform)};
  }
};

std::vector<double> probabilities(const Values& logits, const Settings& settings) {
  std::vector<size_t> order(logits.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater(), [&](size_t token) { return logits.data[token]; });
  std::vector<double> kept;
  for (const size_t token : order) {
    const double weight =
        std::exp((logits.data[token] - logits.data[order[0]]) / settings.temperature);
    if (weight < settings.min_p || (settings.top_k > 0 && std::ssize(kept) == settings.top_k))
      break;
    kept.push_back(weight);
  }
  std::vector<double> sums(kept.size());
  std::partial_sum(kept.begin(), kept.end(), sums.begin());
  const size_t last = std::ranges::lower_bound(sums, settings.top_p * sums.back()) - sums.begin();
  std::vector<double> shares(logits.size());
  for (size_t rank = 0; rank <= last; ++rank) shares[order[rank]] = kept[rank] / sums[last];
  return shares;
}

class Sample : public TargetTest {
 protected:
  // One draw from the same logits for each uniform number.
  std::vector<double> draw(const Values& logits, const Settings& settings,
                           const std::vector<double>& uniforms, DType dtype = DType::kF32,
                           const Layout& layout = {}) const {
    const int64_t count = std::ssize(uniforms);
    std::vector<SampleRow> table;
    for (const double uniform : uniforms) table.push_back(settings.with(uniform));
    const TestTensor row(context(), dtype, logits, layout);
    const Tensor rows(row.view().data(), dtype, {count, logits.size()}, {0, row.view().stride(0)},
                      context().device());
    return run(rows, table, layout).data;
  }

  Values run(const Tensor& logits, const std::vector<SampleRow>& table, const Layout& layout = {},
             const std::optional<Tensor>& failures = {}) const {
    const SampleRows rows(context(), table);
    const TestTensor tokens(context(), DType::kI32, Dims{logits.size(0)}, layout);
    with_scratch(context(), sample_scratch(logits), [&](Scratch scratch) {
      sample(context(), logits, rows.view(), tokens, scratch, failures);
    });
    return tokens.read();
  }

  testing::AssertionResult follows_distribution(const Values& logits, const Settings& settings,
                                                DType dtype = DType::kF32,
                                                const Layout& layout = {}) const {
    constexpr int kDraws = 256;
    std::vector<double> uniforms;
    for (int i = 0; i < kDraws; ++i) uniforms.push_back((i + 0.5) / kDraws);
    std::vector<int> counts(logits.size());
    for (const double token : draw(logits, settings, uniforms, dtype, layout)) {
      if (token < 0 || token >= static_cast<double>(counts.size()))
        return testing::AssertionFailure() << "drew " << token;
      ++counts[static_cast<size_t>(token)];
    }
    const std::vector<double> expected = probabilities(logits, settings);
    for (size_t token = 0; token < counts.size(); ++token) {
      const double share = expected[token] * kDraws;
      if (std::abs(counts[token] - share) > (share == 0 ? 0 : 1 + 1e-5 * kDraws)) {
        return testing::AssertionFailure()
               << "token " << token << " of " << counts.size() << " came " << counts[token]
               << " times, not " << share << ", at temperature " << settings.temperature
               << ", top_k " << settings.top_k << " and top_p " << settings.top_p;
      }
    }
    return testing::AssertionSuccess();
  }

  Random random_;
};
TRINE_ON_ALL_TARGETS(Sample);

TEST_P(Sample, GreedyTakesTheFirstLargest) {
  for (const DType dtype : kFloatTypes) {
    for (const int64_t vocab : {1, 5, 1031, 128256}) {
      for (const int64_t best : {int64_t{0}, vocab / 2, vocab - 1}) {
        Values logits = random_.integers({vocab}, -100, -4);
        logits.at(best) = logits.at((best + vocab) / 2) = logits.at(vocab - 1) = -3;
        EXPECT_EQ(draw(logits, {.temperature = 0}, {0.9}, dtype)[0], best)
            << dtype << ", " << vocab;
      }
    }
  }
}

TEST_P(Sample, FollowsTheDistribution) {
  const Settings all[] = {
      {},           {0.5},           {2, 5},       {1, 1},         {1, 100000},
      {1, 0, 0.75}, {1.5, 8, 0.625}, {1, 0, 1e-6}, {1, 0, 1, 0.1}, {2, 30, 0.8, 0.05},
      {1, 0, 1, 1}};
  for (const int64_t vocab : {3, 37, 1100}) {
    const Values logits = random_.normal({vocab}, DType::kF32, 3);
    for (const Settings& settings : all) EXPECT_TRUE(follows_distribution(logits, settings));
  }
}

// On the GPU these rows span several blocks. Close logits with one far below them take the search
// for a cut through all of its rounds.
TEST_P(Sample, LongRowsFollowTheDistribution) {
  const int64_t least = on_gpu() ? 140000 : 4200;
  for (const int64_t vocab : {least, least + 1}) {
    for (const double spread : {5.0, 0.01}) {
      Values logits = random_.normal({vocab}, DType::kF32, spread);
      logits.at(vocab / 2) = -kInf;
      const double top_p = spread > 1 ? 0.9 : 60.5 / static_cast<double>(vocab);
      for (const Settings& settings : {Settings{}, {1, 70}, {1, 0, top_p}, {1, 90, 0.7}}) {
        EXPECT_TRUE(follows_distribution(logits, settings)) << spread;
      }
    }
  }
}

TEST_P(Sample, ATokenDoesNotDependOnTheNumberOfRows) {
  for (const double spread : {4.0, 1.0}) {
    const Values logits = random_.normal({on_gpu() ? 50000 : 500}, DType::kF32, spread);
    std::vector<double> uniforms;
    for (int i = 0; i < 70; ++i) uniforms.push_back(std::fmod(0.3 + 0.618 * i, 1));
    for (const Settings& settings : {Settings{}, {1, 3000}, {1, 0, 0.95}}) {
      const std::vector<double> together = draw(logits, settings, uniforms);
      for (const int rows : {1, 5, 20}) {
        EXPECT_EQ(draw(logits, settings, {uniforms.begin(), uniforms.begin() + rows}),
                  std::vector(together.begin(), together.begin() + rows));
      }
    }
  }
}

TEST_P(Sample, AnyTypeAndLayout) {
  for (const DType dtype : kFloatTypes) {
    const Values logits = random_.normal({2100}, dtype, 4);
    for (const Layout& layout : {kScattered, kReversed}) {
      EXPECT_TRUE(follows_distribution(logits, {0.75}, dtype, layout)) << dtype;
    }
  }
}

TEST_P(Sample, OfTiesAtACutOnlyTheFirstThatAreNeededStay) {
  const Values four = Values::list({0, 5, 5, 1, 5, 5});
  for (const Settings& one : {Settings{1, 1}, {1, 0, 0.1}, {1e30, 1}}) {
    EXPECT_EQ(draw(four, one, {0, 0.5, 0.999}), std::vector(3, 1.0));
  }
  const int64_t vocab = on_gpu() ? 70001 : 3001;
  for (const Values& logits : {Values::list({1, 2, 1, 0, 1, -1}), Values::filled({vocab}, 2),
                               random_.integers({vocab}, -9, 9)}) {
    const double few = std::min(20.5 / static_cast<double>(logits.size()), 0.5);
    for (const Settings& settings : {Settings{1, 2}, {1, 3}, {1, 40, 0.51}, {1, 0, few}}) {
      EXPECT_TRUE(follows_distribution(logits, settings));
    }
  }
}

TEST_P(Sample, ExtremeLogitsAndTemperatures) {
  EXPECT_TRUE(follows_distribution(Values::list({-kInf, 3000, 3001, -kInf, -3000}), {}));
  EXPECT_TRUE(follows_distribution(Values::list({1, 3, 2}), {.temperature = 1e-30}));
  EXPECT_TRUE(follows_distribution(Values::list({1, 3, -kInf, 2}), {.temperature = 1e30}));
}

TEST_P(Sample, TheEndsOfTheRangeDrawKeptTokens) {
  Values logits = Values::filled({1500}, -kInf);
  logits.at(700) = 0;
  logits.at(1200) = 1;
  logits.at(3) = logits.at(1499) = -1;
  for (const double token : draw(logits, {.top_k = 2}, {0, 1 - 0x1p-24})) {
    EXPECT_TRUE(token == 700 || token == 1200) << token;
  }
}

TEST_P(Sample, ARowWithNothingToDrawFailsAlone) {
  for (const int64_t vocab : {70, 40000}) {
    // The rows: plain, a NaN at either end, an infinity, no token, and one token.
    Values values = random_.normal({6, vocab}, DType::kF32, 1);
    values.data[vocab] = values.data[3 * vocab - 1] = kNan;
    values.data[3 * vocab + 9] = kInf;
    std::fill_n(&values.data[4 * vocab], 2 * vocab - 1, -kInf);
    const TestTensor logits(context(), DType::kF32, values);
    for (const double temperature : {0.0, 1.0}) {
      const TestTensor failures(context(), DType::kI32, Dims{6});
      const std::vector table(6, Settings{temperature, 3, 0.5}.with(0.5));
      const Values tokens = run(logits, table, {}, failures.view());
      EXPECT_TRUE(identical(failures.read(), Values::list({0, 1, 1, 1, 2, 0})));
      EXPECT_GE(std::ranges::min(tokens.data), 0);
      EXPECT_EQ(std::ranges::max(tokens.data), vocab - 1);
    }
  }
}

TEST_P(Sample, EachRowHasItsOwnLogitsAndSettings) {
  const TestTensor logits(context(), DType::kF32, Values{{3, 3}, {0, 1, 0, 0, 0, 1, 2, 1, 1}});
  const std::vector table{Settings{0}.with(0.99), Settings{1, 1}.with(0.01),
                          Settings{1, 0, 0.1}.with(0.99)};
  EXPECT_TRUE(identical(run(logits, table), Values::list({1, 2, 0})));
}

}  // namespace
}  // namespace trine::test
