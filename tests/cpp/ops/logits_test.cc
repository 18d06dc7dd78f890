#include "ops/logits.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <numeric>

#include "harness/sample_rows.h"
#include "harness/targets.h"

namespace trine::test {
namespace {

class Logits : public TargetTest {
 protected:
  template <class T>
  const T* on_device(const std::vector<T>& values) {
    arrays_.push_back(Array::allocate(context(), DType::kU8, {std::ssize(values), sizeof(T)}));
    upload(context(), values.data(), arrays_.back().view);
    return static_cast<const T*>(arrays_.back().view.data());
  }

  // Each row has 1 + alternatives entries.
  std::vector<TokenLogprob> log_probabilities_of(const Values& logits, const Values& tokens,
                                                 int64_t alternatives) const {
    const TestTensor out(context(), DType::kI32, Dims{tokens.size(), 1 + alternatives, 2});
    log_probabilities(context(), TestTensor(context(), DType::kF32, logits),
                      TestTensor(context(), DType::kI32, tokens), out);
    const Values words = out.read();
    std::vector<TokenLogprob> entries;
    for (int64_t i = 0; i < words.size(); i += 2) {
      entries.push_back({static_cast<int32_t>(words.data[i]),
                         std::bit_cast<float>(static_cast<int32_t>(words.data[i + 1]))});
    }
    return entries;
  }

  Random random_;
  std::vector<Array> arrays_;
};
TRINE_ON_ALL_TARGETS(Logits);

// The rows have edits, a mask, neither, and both. Every result is exact in f32.
TEST_P(Logits, AdjustmentsMatchFloat64) {
  const GenerateOptions options{
      .repetition_penalty = 2, .presence_penalty = 0.5F, .frequency_penalty = 0.25F};
  for (const int64_t vocab : {1, 37, 4096, 20003, 20004}) {
    Values expected = random_.integers({4, vocab}, -20, 20);
    const TestTensor logits(context(), DType::kF32, expected);
    std::vector<TokenEdit> edits;
    std::vector<uint32_t> masks(2 * mask_words(vocab));
    std::vector<RowAdjustment> rows(4);
    for (const int32_t row : {0, 3}) {
      rows[row].first_edit = std::ssize(edits);
      for (auto token = static_cast<int32_t>(vocab - 1); token >= 0; token -= 7 + row) {
        const TokenEdit edit{token, token % 5 - 1, static_cast<float>(token % 3 - 1)};
        double& logit = expected.data[row * vocab + token];
        logit += edit.bias;
        if (edit.count >= 0) logit *= logit > 0 ? 0.5 : 2;
        if (edit.count > 0) logit -= 0.5 + 0.25 * edit.count;
        edits.push_back(edit);
        ++rows[row].edits;
      }
    }
    for (const int32_t mask : {0, 1}) {
      const int64_t row = 1 + 2 * mask;
      rows[row].mask = mask;
      const Values allowed = random_.integers({vocab}, 0, 1);
      for (int64_t token = 0; token < vocab; ++token) {
        if (allowed.data[token] == 0) expected.data[row * vocab + token] = -kInf;
        masks[mask * mask_words(vocab) + token / 32] |= static_cast<uint32_t>(allowed.data[token])
                                                        << (token % 32);
      }
    }
    const SampleRows draws(context(), std::vector<SampleRow>(4, {options}));
    const TestTensor out(context(), DType::kF32, Dims{4, vocab});
    adjust_logits(context(), logits, draws.view(),
                  {{on_device(rows), rows.size()}, on_device(edits), on_device(masks)}, out);
    EXPECT_EQ(out.read().data, expected.data) << vocab;
  }
}

// The rows are spread out, full of ties, far from 0, and nearly all minus infinity. The first has
// its best tokens a GPU thread's stride apart.
TEST_P(Logits, LogProbabilitiesMatchFloat64) {
  for (const int64_t vocab : {20, 1031, on_gpu() ? 140000 : 9000}) {
    Values logits = random_.normal({4, vocab}, DType::kF32, 4);
    for (int64_t token = 0; token < vocab; ++token) {
      if (token % 4096 < 2) logits.data[token] = 30 + static_cast<double>(token % 7);
      logits.data[vocab + token] = std::round(logits.data[vocab + token] / 4);
      logits.data[2 * vocab + token] = static_cast<float>(logits.data[2 * vocab + token] - 3000);
      if (token < vocab - 2) logits.data[3 * vocab + token] = -kInf;
    }
    const Values tokens = Values::list({0, 7, 19, static_cast<double>(vocab - 1)});
    for (const int64_t alternatives : {0, 1, 20}) {
      const std::vector<TokenLogprob> entries = log_probabilities_of(logits, tokens, alternatives);
      auto entry = entries.begin();
      for (int64_t row = 0; row < 4; ++row) {
        const std::span its(&logits.data[row * vocab], vocab);
        std::vector<int32_t> order(vocab);
        std::iota(order.begin(), order.end(), 0);
        std::ranges::partial_sort(order, order.begin() + 20, {},
                                  [&](int32_t token) { return std::pair(-its[token], token); });
        const double top = its[order[0]];
        double total = 0;
        for (const double logit : its) total += std::exp(logit - top);
        order.insert(order.begin(), static_cast<int32_t>(tokens.data[row]));
        for (const int32_t token : std::span(order).first(1 + alternatives)) {
          const double expected = its[token] - top - std::log(total);
          EXPECT_EQ(entry->token, token) << vocab << ", row " << row;
          EXPECT_TRUE(entry->logprob == expected || std::abs(entry->logprob - expected) < 1e-5)
              << entry->logprob << " is not " << expected;
          ++entry;
        }
      }
    }
  }
}

TEST_P(Logits, ALogitThatIsNotFiniteGivesNan) {
  for (const double value : {kNan, kInf}) {
    Values logits = random_.normal({2, 300}, DType::kF32, 1);
    logits.data[150] = value;
    const std::vector<TokenLogprob> entries = log_probabilities_of(logits, Values::list({3, 3}), 2);
    EXPECT_TRUE(std::isnan(entries[0].logprob));
    EXPECT_LT(entries[3].logprob, 0);
  }
}

}  // namespace
}  // namespace trine::test
