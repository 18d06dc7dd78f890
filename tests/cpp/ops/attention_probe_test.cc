// paged_attention on inputs whose results are known exactly.
#include <algorithm>
#include <cmath>

#include "harness/attention_call.h"
#include "trine/attention.h"

namespace trine::test {
namespace {

double token_index(int64_t token, int64_t /*kv_head*/) { return static_cast<double>(token); }
double token_count(int64_t token, int64_t /*kv_head*/) { return static_cast<double>(token + 1); }

class AttentionProbe : public TargetTest {
 protected:
  // Whether the output is `levels`, each filling an equal share of it.
  testing::AssertionResult gives(const PagedProblem& problem, const std::vector<double>& levels,
                                 const Layouts& layouts = {}) const {
    const int64_t run = problem.q.size() / std::ssize(levels);
    const Values expected{problem.q.shape, constant_rows({std::ssize(levels), run}, levels).data};
    return near(AttentionCall(context(), problem, {}, layouts).run(), expected,
                tolerance(DType::kF16), run);
  }
};
TRINE_ON_ALL_TARGETS(AttentionProbe);

TEST_P(AttentionProbe, UnwrittenSlotsAreNeverUsed) {
  const Values written = constant_rows({13, 1, 64}, {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12});
  const TestTensor rows(context(), DType::kF16, written);
  PagedProblem problem = PagedProblem::probe({.lengths = {13}}, token_index);
  Values slots = Values::filled({13}, 16 * problem.page_table.at(0, 0));
  for (int token = 0; token < 13; ++token) slots.at(token) += token;
  for (const double filler : {kNan, kInf, 60000.0, 0.0}) {
    problem.k = problem.v = Values::filled(problem.k.shape, filler);
    const AttentionCall call(context(), problem);
    cache_write(context(), rows, rows, call.cache().k, call.cache().v,
                TestTensor(context(), DType::kI32, slots));
    EXPECT_TRUE(identical(call.run(), Values::filled({1, 1, 64}, 6))) << filler;
  }
}

TEST_P(AttentionProbe, ScratchMayHoldGarbage) {
  EXPECT_TRUE(gives(PagedProblem::probe({.lengths = {1, 17, 1025}}, token_index), {0, 8, 512}));
}

TEST_P(AttentionProbe, EmptySequencesGiveZero) {
  EXPECT_TRUE(gives(PagedProblem::probe({.lengths = {3, 0, 5}}, token_count), {2, 0, 3}));
  EXPECT_TRUE(gives(PagedProblem::probe({.lengths = {3, 0, 5}, .queries = {2, 0, 3}}, token_count),
                    {1.5, 2, 2, 2.5, 3}));
}

TEST_P(AttentionProbe, EmptyBatches) {
  EXPECT_EQ(AttentionCall(context(), PagedProblem::random({})).run().size(), 0);
  PagedProblem padding = PagedProblem::random({.padding = 3});
  padding.q_starts = Values::list({0});
  EXPECT_TRUE(gives(padding, {0, 0, 0}));
}

TEST_P(AttentionProbe, EachHeadReadsItsGroup) {
  for (const auto& [heads, kv_heads] : {std::pair{10, 2}, {24, 4}, {28, 4}, {64, 1}}) {
    const PagedProblem problem =
        PagedProblem::probe({.lengths = {20}, .heads = heads, .kv_heads = kv_heads},
                            [](int64_t, int64_t head) { return static_cast<double>(head + 1); });
    std::vector<double> levels;
    for (int kv_head = 0; kv_head < kv_heads; ++kv_head)
      levels.insert(levels.end(), heads / kv_heads, kv_head + 1);
    EXPECT_TRUE(gives(problem, levels)) << heads << " heads";
  }
  const AttentionCall uneven(context(),
                             PagedProblem::random({.lengths = {20}, .heads = 7, .kv_heads = 2}));
  EXPECT_TRUE(throws([&] { uneven.run(); }, {"paged_attention", "multiple", "7 and 2"}));
}

TEST_P(AttentionProbe, TheLastChannelCounts) {
  for (const int64_t dim : {32, 46, 80, 100, 144, 256}) {
    for (const int64_t page_size : {1, 3, 16, 256}) {
      PagedProblem problem = PagedProblem::probe(
          {.lengths = {2}, .dim = dim, .page_size = page_size},
          [](int64_t token, int64_t) { return 4.0 * static_cast<double>(token); });
      problem.settings.scale = 1;
      problem.q.data.back() = 1;
      std::fill_n(&problem.k.data[problem.locate(0, 0, 0)], dim, 0);
      std::ranges::copy(problem.q.data, &problem.k.data[problem.locate(0, 1, 0)]);
      const Values out = AttentionCall(context(), problem).run();
      EXPECT_TRUE(attention_near(out, Values::filled(out.shape, 2.924234), target(), {}))
          << "pages of " << page_size;
    }
  }
}

TEST_P(AttentionProbe, VeryLongContext) {
  // Two pages, named again and again: the first holds 0 and the second 1.
  PagedProblem problem = PagedProblem::probe(
      {.lengths = {32}}, [](int64_t token, int64_t) { return token < 16 ? 0.0 : 1.0; });
  Values table = Values::filled({1, 131072 / 16}, problem.page_table.at(0, 0));
  std::fill_n(table.data.rbegin(), 32768 / 16, problem.page_table.at(0, 1));
  problem.page_table = table;
  problem.seq_lens.at(0) = 131072;
  EXPECT_TRUE(gives(problem, {0.25}));
}

TEST_P(AttentionProbe, IndicesOfAnyTypeAndStride) {
  const PagedProblem problem =
      PagedProblem::probe({.lengths = {33, 5}, .queries = {2, 1}}, token_index);
  for (const DType dtype : {DType::kI32, DType::kI64}) {
    for (const int64_t step : {1, 2}) {
      EXPECT_TRUE(gives(problem, {15.5, 16, 2}, {.index_type = dtype, .indices = {.step = step}}))
          << dtype << " with step " << step;
    }
  }
}

TEST_P(AttentionProbe, LseCountsTheKeys) {
  const PagedProblem problem = PagedProblem::probe({.lengths = {3, 0, 5}}, token_count);
  EXPECT_TRUE(lse_near(AttentionCall(context(), problem).run_with_lse().lse,
                       {{3, 1}, {std::log(3), -kInf, std::log(5)}}));
}

TEST_P(AttentionProbe, WindowIncludesTheQuerysOwnKey) {
  EXPECT_TRUE(gives(PagedProblem::probe({.lengths = {10}}, token_index, {.window = 4}), {7.5}));
  EXPECT_TRUE(
      gives(PagedProblem::probe({.lengths = {10}, .queries = {10}}, token_index, {.window = 4}),
            {0, 0.5, 1, 1.5, 2.5, 3.5, 4.5, 5.5, 6.5, 7.5}));
}

TEST_P(AttentionProbe, SinkTakesAShareAndHasNoValue) {
  // It weighs as much as one key, whatever the scale and the cap.
  const Settings settings{.scale = 3.0F, .softcap = 0.5F, .sinks = Values::list({0})};
  EXPECT_TRUE(
      gives(PagedProblem::probe({.lengths = {3, 0, 7}}, token_count, settings), {1.5, 0, 3.5}));
}

// On the GPU the recording is a CUDA graph.
TEST_P(AttentionProbe, ARecordedCallReplaysWithNewLengths) {
  const PagedProblem problem = PagedProblem::probe(
      {.lengths = {5000, 5000}}, [](int64_t token, int64_t) { return token < 4000 ? 0.0 : 1.0; });
  const KeysAndValues cache = place_cache(context(), problem.k, problem.v, DType::kF16, {});
  const TestTensor q(context(), DType::kF16, problem.q);
  const TestTensor table(context(), DType::kI32, problem.page_table);
  const TestTensor lengths(context(), DType::kI32, Values::list({4, 4}));
  const TestTensor out(context(), DType::kF16, problem.q.shape);
  with_scratch(context(), paged_attention_scratch(context(), q), [&](Scratch scratch) {
    const std::function<void()> call = [&] {
      paged_attention(context(), q, cache.k, cache.v, table, lengths, out, scratch);
    };
    call();
    EXPECT_TRUE(identical(out.read(), Values::filled(problem.q.shape, 0)));
    const std::function<void()> replay = record(context(), call);
    lengths.write(Values::list({5000, 4500}));
    replay();
    EXPECT_TRUE(near(out.read(), constant_rows(problem.q.shape, {0.2, 1.0 / 9}),
                     tolerance(DType::kF16), 64));
  });
}

}  // namespace
}  // namespace trine::test
