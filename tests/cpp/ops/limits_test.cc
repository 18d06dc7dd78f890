// Counts past what a grid's y or z axis holds, and at and past each limit that the manual states.
#include <algorithm>
#include <cmath>
#include <cstdlib>

#include "harness/attention_cases.h"
#include "harness/fused.h"
#include "harness/sample_rows.h"
#include "harness/ternary.h"
#include "ops/decoder_ops.h"

namespace trine::test {
namespace {

constexpr int64_t kLimit = int64_t{1} << 30;
constexpr int64_t kMany = 65600;

// The elements of a vector, again and again: each axis steps by 0 or 1 of them.
Tensor stretched(const Tensor& vector, const Dims& shape, Dims steps = {}) {
  while (steps.size() < shape.size()) steps.push_back(0);
  return {vector.data(), vector.dtype(), shape, steps, vector.device()};
}

std::vector<AttentionCase> crowded_cases() {
  const std::vector<int64_t> ones(kMany, 1), twos(kMany, 2);
  const Geometry sequences{.lengths = twos, .dim = 8, .page_size = 2};
  Geometry ragged = sequences;
  ragged.queries = ones;
  ragged.queries.back() = 200;
  return {
      {"sequences", sequences},
      {"ragged_sequences", ragged},
      {"sequences", ragged, {}, {}, {}, Form::kPacked},
      {"kv_heads", {.lengths = {2}, .heads = kMany, .kv_heads = kMany, .dim = 8, .page_size = 2}},
      {"group", {.lengths = {3}, .queries = {2}, .heads = kMany, .dim = 8}},
      {"queries", uniform(1, kMany, 3, 1, 1, 8), {}, {.causal = false}, {}, Form::kBatched}};
}

using CrowdedAttention = AttentionCaseTest;
TRINE_CASES_ON_ALL_TARGETS(CrowdedAttention, crowded_cases());

TEST_P(CrowdedAttention, MatchesReference) { EXPECT_TRUE(matches_reference()); }

class Limits : public TargetTest {
 protected:
  TestTensor filled(DType dtype, const Dims& shape, double value) const {
    return {context(), dtype, Values::filled(shape, value)};
  }
  // Only for a call that is refused before it touches memory.
  Tensor unbacked(DType dtype, const Dims& shape) const {
    // NOLINTNEXTLINE(performance-no-int-to-ptr)
    return {reinterpret_cast<void*>(intptr_t{1} << 56), dtype, shape, target().device};
  }

  Random random_;
};
TRINE_ON_ALL_TARGETS(Limits);

TEST_P(Limits, ManyTokensHeadsOrChannelsAreWrittenAndMerged) {
  for (const Dims& shape : {Dims{kMany, 1, 2}, Dims{1, kMany, 2}, Dims{1, 1, kMany}}) {
    const Values values = random_.normal(shape, DType::kF16);
    const TestTensor rows(context(), DType::kF16, values);
    const Dims pages{shape[0], 1, shape[1], shape[2]};
    const TestTensor k(context(), DType::kF16, pages), v(context(), DType::kF16, pages);
    Values slots = Values::list(random_.permutation(shape[0]));
    std::ranges::sort(slots.data);
    cache_write(context(), rows, rows, k, v, TestTensor(context(), DType::kI32, slots));
    EXPECT_TRUE(identical(k.read(), {pages, values.data}));

    const TestTensor logs = filled(DType::kF32, without_last_axis(shape), 0);
    const TestTensor out(context(), DType::kF16, shape);
    const TestTensor lse(context(), DType::kF32, logs.view().shape());
    merge_attention(context(), std::vector<Tensor>{rows, v.view().select(1, 0)},
                    std::vector<Tensor>(2, logs), out, lse);
    EXPECT_TRUE(near(out.read(), values, 0));
    EXPECT_TRUE(lse_near(lse.read(), Values::filled(lse.view().shape(), std::log(2.0))));
  }
}

TEST_P(Limits, ManyTokensOrRowsInATernaryLayer) {
  for (const auto& [tokens, rows] :
       {std::pair<int64_t, int64_t>{kMany, 1}, {1, kMany}, {5, kMany}}) {
    const LinearProblem problem{random_.normal({tokens, 3}, DType::kF32),
                                random_.integers({rows, 3}, -1, 1)};
    const TernaryWeight weight = make_weight(context(), problem.trits);
    for (const Activations activations : {Activations::kFloat, Activations::kInt8}) {
      EXPECT_TRUE(near(run_linear(context(), problem.x, weight, {DType::kF32, activations}),
                       problem.reference(activations), 1e-5));
    }
  }
}

// The GPU's grids stop at 2^20 blocks, which then take several rows each.
TEST_P(Limits, ManyRowsInTheDecodersOps) {
  const int64_t rows = on_gpu() ? (1 << 20) + 3 : kMany;
  const Values ids = random_.integers({rows}, 0, 1);
  const TestTensor table(context(), DType::kF32, {{2, 2}, {2, -2, -4, 4}});
  const TestTensor x(context(), DType::kF32, Dims{rows, 2}),
      normed(context(), DType::kF32, Dims{rows, 2});
  embedding(context(), table, TestTensor(context(), DType::kI32, ids), x);
  rms_norm(context(), x, filled(DType::kF32, {2}, 1), normed, {0});
  const SampleRows greedy(context(), std::vector<SampleRow>(rows));
  const TestTensor tokens(context(), DType::kI32, Dims{rows});
  with_scratch(context(), sample_scratch(normed),
               [&](Scratch scratch) { sample(context(), normed, greedy.view(), tokens, scratch); });
  EXPECT_TRUE(identical(tokens.read(), ids));
}

// A short problem, moved to the end of the longest sequence. Its pages are no power of two, so each
// bit of a key's position counts.
TEST_P(Limits, AWindowAtTheEndOfTheLongestSequence) {
  constexpr int64_t kPage = 3072, kShort = kPage + kLimit % kPage;
  for (const Types& types : {Types{DType::kBF16}, Types{DType::kF32}}) {
    PagedProblem problem = PagedProblem::random({.lengths = {kShort, kShort},
                                                 .queries = {1, 150},
                                                 .heads = 4,
                                                 .dim = 16,
                                                 .page_size = kPage},
                                                types, {.window = 1100});
    const Attended expected = problem.reference();
    Values table = Values::filled({2, kLimit / kPage + 1}, -1);
    for (int seq = 0; seq < 2; ++seq) {
      std::copy_n(&problem.page_table.at(seq), 2, &table.at(seq, table.shape[1] - 2));
    }
    problem.page_table = table;
    problem.seq_lens.data = {kLimit, kLimit};
    EXPECT_TRUE(attention_near(AttentionCall(context(), problem, types).run_with_lse(), expected,
                               target(), types));
    problem.seq_lens.at(0) += 1;
    EXPECT_TRUE(reports([&] { AttentionCall(context(), problem, types).run(); }, {"seq_lens"}));
  }
}

TEST_P(Limits, AttentionRefusesOneMore) {
  const TestTensor one = filled(DType::kF16, {1}, 1), zero = filled(DType::kI32, {1}, 0);
  const auto unpaged = [&](int64_t queries, int64_t heads, int64_t keys) {
    const Tensor kv = stretched(one, {1, keys, 1, 1});
    attention(context(), stretched(one, {1, queries, heads, 1}), kv, kv,
              unbacked(DType::kF16, {1, queries, heads, 1}), {});
  };
  EXPECT_TRUE(throws([&] { unpaged(1, 1, kLimit + 1); }, {"keys", "at most 2^30"}));
  EXPECT_TRUE(throws([&] { unpaged(kLimit + 1, 1, 1); }, {"queries times heads", "at most 2^30"}));
  EXPECT_TRUE(
      throws([&] { unpaged(1 << 16, 1 << 16, 1); }, {"queries times heads", "at most 2^30"}));
  // The last product is 0 in 64 bits.
  for (const auto& [seqs, heads] :
       {std::pair<int64_t, int64_t>{kLimit + 1, 1}, {kLimit / 2 + 1, 2}, {kLimit << 10, 1 << 24}}) {
    const Tensor cache = stretched(one, {1, 1, 1, 1});
    const auto call = [&] {
      paged_attention(context(), stretched(one, {1, heads, 1}), cache, cache,
                      stretched(zero, {seqs, 1}), stretched(zero, {seqs}),
                      unbacked(DType::kF16, {1, heads, 1}), {}, {stretched(zero, {seqs + 1})});
    };
    EXPECT_TRUE(throws(call, {"sequences", "at most 2^30"})) << seqs;
  }
}

TEST_P(Limits, TernaryLayersRefuseOneMore) {
  const TestTensor one = filled(DType::kF32, {1}, 1), trit = filled(DType::kI8, {1}, 1);
  const TestTensor byte = filled(DType::kU8, {1}, 0);
  for (const Dims& shape : {Dims{kLimit + 1, 1}, Dims{1, kLimit + 1}, Dims{kLimit << 10, 4}}) {
    const auto refused = [](const std::function<void()>& make) {
      return throws(make, {"N and K must be at most 2^30"});
    };
    EXPECT_TRUE(refused([&] { TernaryWeight::from_trits(context(), stretched(trit, shape)); }));
    EXPECT_TRUE(refused([&] { TernaryWeight::from_dense(context(), stretched(one, shape)); }));
    EXPECT_TRUE(refused([&] { TernaryWeight::quantize(context(), stretched(one, shape)); }));
    EXPECT_TRUE(refused(
        [&] { TernaryWeight::from_packed(context(), stretched(byte, shape), PackedFormat::kHf); }));
  }
  const TernaryWeight weight = make_weight(context(), Values::filled({1, 1}, 1));
  const auto scratch = [&](int64_t tokens) {
    return ternary_linear_scratch(context(), stretched(one, {tokens, 1}), weight);
  };
  EXPECT_GE(scratch(kLimit), size_t{4} * kLimit);
  EXPECT_TRUE(throws([&] { scratch(kLimit + 1); }, {"at most 2^30 rows"}));
}

// These suites go through billions of elements, which only the GPU does in an instant. The CPU runs
// them if TRINE_SLOW_TESTS is 1.
std::vector<Target> unless_slow(std::vector<Target> targets) {
  const char* slow = std::getenv("TRINE_SLOW_TESTS");
  if (slow != nullptr && *slow == '1') return targets;
  std::erase_if(targets, [](const Target& target) { return !target.device.is_cuda(); });
  return targets;
}

class HugeSizes : public Limits {
 protected:
  void SetUp() override {
    Limits::SetUp();
    if (IsSkipped()) return;
    if (free_bytes(context()) < size_t{10} << 30U) GTEST_SKIP() << "needs 10 GB";
  }

  Array poisoned(DType dtype, const Dims& shape) const {
    const Array array = sparse_array(context(), dtype, shape);
    const TestTensor nan = filled(dtype, {1}, kNan);
    call_fused(context(), Fused("copy", 1, {x_}), {stretched(nan, shape)}, {array.view});
    return array;
  }

  // Whether all of `actual` lies so close to `expected`, which broadcasts.
  testing::AssertionResult all_near(const Tensor& actual, const FusedArgument& expected,
                                    double bound = 0) const {
    const Fused distance("distance", 2, {abs(x_ - y_).max()});
    const double worst = run_fused(context(), distance, {actual, expected}).data[0];
    return testing::AssertionResult(worst <= bound) << "an element is off by " << worst;
  }

  const Expr x_ = Expr::argument(0), y_ = Expr::argument(1);
};
TRINE_ON_TARGETS(HugeSizes, unless_slow(all_targets()));
GTEST_ALLOW_UNINSTANTIATED_PARAMETERIZED_TEST(HugeSizes);

TEST_P(HugeSizes, RowSumsOverTwoBillionBroadcastElements) {
  const TestTensor ones = filled(DType::kF32, {65536, 1}, 1);
  const TestTensor zeros = filled(DType::kF32, {1, 32769}, 0);
  const Fused sums("sums", 2, {(x_ + y_).sum({.axes = {1}})});
  EXPECT_LT(sums.scratch(context(), {ones, zeros}), size_t{1} << 23U);
  EXPECT_TRUE(identical(run_fused(context(), sums, {ones, zeros}), Values::filled({65536}, 32769)));
}

// An f32 that counts keys one by one stops at 2^24.
TEST_P(HugeSizes, MoreKeysThanAnF32Counts) {
  constexpr int64_t kPage = 4096, kEntries = 6144;
  PagedProblem problem =
      PagedProblem::probe({.lengths = {2 * kPage}, .dim = 8, .page_size = kPage},
                          [](int64_t token, int64_t) { return token < kPage ? 0.0 : 1.0; });
  Values table = Values::filled({1, kEntries}, problem.page_table.at(0, 0));
  std::fill_n(table.data.rbegin(), kEntries / 4, problem.page_table.at(0, 1));
  problem.page_table = table;
  problem.seq_lens.at(0) = kPage * kEntries;
  EXPECT_TRUE(attention_near(
      AttentionCall(context(), problem).run_with_lse(),
      {Values::filled({1, 1, 8}, 0.25), Values::filled({1, 1}, std::log(kPage * kEntries))},
      target(), {}));
}

// The CPU's targets share the code that counts these, so the best stands for all.
using HugeCalls = HugeSizes;
TRINE_ON_TARGETS(HugeCalls, unless_slow(fast_targets()));
GTEST_ALLOW_UNINSTANTIATED_PARAMETERIZED_TEST(HugeCalls);

TEST_P(HugeCalls, AFusedResultAndARowOfOverFourBillionElements) {
  const TestTensor column(context(), DType::kF16, random_.integers({kMany, 1}, 0, 1000));
  const TestTensor row(context(), DType::kF16, random_.integers({kMany}, 0, 1000));
  const Array out = sparse_array(context(), DType::kF16, {kMany, kMany});
  call_fused(context(), Fused("add", 2, {x_ + y_}), {column, row}, {out.view});
  const Values down = column.read(), along = row.read();
  for (const int64_t index : {int64_t{0}, kMany / 2, kMany - 1}) {
    Values expected = along;
    for (double& value : expected.data) value += down.at(index);
    EXPECT_TRUE(identical(values_of(on_host(context(), out.view.select(0, index)).view), expected));
  }
  double mean = 0;
  for (int64_t i = 0; i < kMany; ++i) mean += (down.at(i) + along.at(i)) / kMany;
  EXPECT_TRUE(near(run_fused(context(), Fused("mean", 1, {x_.mean()}), {out.view}),
                   Values::filled({}, mean), 1e-5));
}

TEST_P(HugeCalls, TheMostQueriesTimesHeads) {
  const Dims shape{16, kLimit / 64, 4, 1};
  const TestTensor levels(context(), DType::kF16, random_.integers({shape[0], 1, 1, 1}, 1, 99));
  const TestTensor zero = filled(DType::kF16, {1}, 0);
  const Array out = poisoned(DType::kF16, shape);
  const Tensor q = stretched(zero, shape);
  with_scratch(context(), attention_scratch(context(), q), [&](Scratch scratch) {
    attention(context(), q, levels, levels, out.view, scratch);
  });
  EXPECT_TRUE(all_near(out.view, levels.view()));
}

TEST_P(HugeCalls, MoreToWriteAndMergeThanOneGridCovers) {
  constexpr int64_t kTokens = 4100;
  const TestTensor levels(context(), DType::kF16, random_.integers({kTokens, 1, 1}, 1, 99));
  const Tensor rows = stretched(levels, {kTokens, kMany / 16, 17}, {1});
  const Array cache = poisoned(DType::kF16, {2, kTokens, 1, rows.size(1), rows.size(2)});
  const Tensor k = cache.view.select(0, 0), v = cache.view.select(0, 1);
  Values slots = Values::list(random_.permutation(kTokens));
  std::ranges::sort(slots.data);
  cache_write(context(), rows, rows, k, v, TestTensor(context(), DType::kI32, slots));
  EXPECT_TRUE(all_near(cache.view.select(2, 0), levels.view()));

  const TestTensor zero = filled(DType::kF32, {1}, 0);
  const Array out = poisoned(DType::kF16, rows.shape());
  const Array lse = poisoned(DType::kF32, without_last_axis(rows.shape()));
  merge_attention(context(), std::vector{rows, k.select(1, 0)},
                  std::vector(2, stretched(zero, lse.view.shape())), out.view, lse.view);
  EXPECT_TRUE(all_near(out.view, levels.view()));
  EXPECT_TRUE(all_near(lse.view, std::log(2.0F), 1e-6));
}

// Row r of each large matrix is a window on one vector, from its element r on.
TEST_P(HugeCalls, AWeightOfOverFourGigabytes) {
  constexpr int64_t kSize = 2 * kMany;
  const Context host;
  const Values line = random_.integers({2 * kSize}, -1, 1);
  const TernaryWeight weight = TernaryWeight::from_trits(
      context(), stretched(TestTensor(host, DType::kI8, line), {kSize, kSize}, {1, 1}));
  ASSERT_GT(weight.nbytes(), size_t{1} << 32U);
  for (const auto& [tokens, setup] : {std::pair{1, kOperands[3]}, {2, kOperands[2]}}) {
    Values x = Values::filled({tokens, kSize}, 0), expected = x;
    for (int token = 0; token < tokens; ++token) {
      x.at(token, token) = 1;
      x.at(token, kSize - 1) = -1;
      for (int64_t row = 0; row < kSize; ++row) {
        expected.at(token, row) = line.at(row + token) - line.at(row + kSize - 1);
      }
    }
    EXPECT_TRUE(near(run_linear(context(), x, weight, setup), expected, 1e-5)) << setup;
  }
}

TEST_P(HugeCalls, ActivationsOfOverFourGigabytes) {
  constexpr int64_t kTokens = 16 * kMany, kColumns = 4096;
  Values line = random_.integers({kTokens + kColumns}, -126, 126);
  for (int64_t i = 0; i < line.size(); i += kColumns) line.at(i) = 127;  // Keeps quantising exact.
  Values trits = Values::filled({1, kColumns}, 0), expected = Values::filled({kTokens, 1}, 0);
  trits.data.front() = trits.data.back() = 1;
  for (int64_t i = 0; i < kTokens; ++i) expected.at(i) = line.at(i) + line.at(i + kColumns - 1);

  const TernaryWeight weight = make_weight(context(), trits);
  const TestTensor values(context(), DType::kF32, line),
      out(context(), DType::kF32, expected.shape);
  const Tensor x = stretched(values, {kTokens, kColumns}, {1, 1});
  const TernaryLinearOptions int8{.activations = Activations::kInt8};
  const auto bytes = static_cast<int64_t>(ternary_linear_scratch(context(), x, weight, int8));
  ASSERT_GT(bytes, int64_t{1} << 32);
  const Array scratch = sparse_array(context(), DType::kU8, {bytes});
  ternary_linear(context(), x, weight, out, scratch.bytes(), int8);
  EXPECT_TRUE(near(out.read(), expected, 1e-5));
}

}  // namespace
}  // namespace trine::test
