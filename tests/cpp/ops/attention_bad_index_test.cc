// Pages, lengths and offsets out of range. The CPU throws before it writes. The GPU gives NaN for
// the sequence at fault and the right result for the others, and reports at the next check.
#include <algorithm>
#include <cmath>

#include "harness/attention_cases.h"

namespace trine::test {
namespace {

// Outputs start as this instead of NaN, so that a NaN shows that it was written.
constexpr double kUntouched = 7;

// Sequence 1 is the one to be spoiled.
std::vector<AttentionCase> victims() {
  std::vector<AttentionCase> cases;
  for (const Types& types : {Types{DType::kF16}, Types{DType::kF32}, Types{DType::kBF16, kFp8}}) {
    cases.push_back({"decode", {.lengths = {20, 32, 7}}, types});
    cases.push_back({"lean_decode", {.lengths = {300, 700, 7}, .heads = 2, .dim = 64}, types});
    cases.push_back({"long_decode", {.lengths = {700, 4000, 7}, .heads = 2, .dim = 32}, types});
    cases.push_back({"few_queries", {.lengths = {20, 900, 7}, .queries = {1, 4, 2}}, types});
    cases.push_back({"prefill", {.lengths = {20, 32, 7}, .queries = {1, 20, 2}}, types});
    cases.push_back(
        {"long_prefill", {.lengths = {150, 700, 200}, .queries = {150, 270, 70}}, types});
  }
  cases.push_back(
      {"long_prefill_page5", {.lengths = {150, 700, 9}, .queries = {150, 200, 1}, .page_size = 5}});
  cases.push_back({"window_and_sinks",
                   {.lengths = {20, 900, 200}, .queries = {1, 1, 140}},
                   {},
                   all_options(1, 300)});
  return cases;
}

struct Intact {
  PagedProblem problem;
  Attended expected;
};

Intact make_intact(const AttentionCase& test) {
  const PagedProblem problem = PagedProblem::random(test.geometry, test.types, test.settings);
  return {problem, problem.reference()};
}

class BadAttentionIndex : public CaseTest<AttentionCase> {
 protected:
  const PagedProblem& intact() const { return shared(make_intact).problem; }

  // Queries that come before `first_bad_key` may give either NaN or their right result.
  void expect_caught(std::string_view argument, const PagedProblem& spoiled,
                     int64_t first_bad_key = 0) const {
    const Types& types = test_case().types;
    const AttentionCall call(context(), spoiled, types, {.index_type = DType::kI64});
    Attended expected{Values::filled(spoiled.q.shape, kUntouched),
                      Values::filled(without_last_axis(spoiled.q.shape), kUntouched)};
    call.out().write(expected.out);
    call.lse().write(expected.lse);
    EXPECT_TRUE(reports([&] { call.run_with_lse(); }, {"paged_attention", argument}));
    const Attended actual{call.out().read(), call.lse().read()};
    if (on_gpu()) {
      expected = shared(make_intact).expected;
      const int64_t end = intact().first_row(2);
      for (int64_t row = intact().first_row(1); row < end; ++row) {
        const bool sees_it = intact().length(1) - (end - row) >= first_bad_key;
        for (int64_t head = 0; head < spoiled.q.shape[1]; ++head) {
          if (!sees_it && !std::isnan(actual.out.at(row, head))) continue;
          std::fill_n(&expected.out.at(row, head), spoiled.q.shape[2], kNan);
          expected.lse.at(row, head) = kNan;
        }
      }
    }
    EXPECT_TRUE(attention_near(actual, expected, target(), types));
  }

  void expect_context_usable() const {
    const Types& types = test_case().types;
    EXPECT_TRUE(attention_near(AttentionCall(context(), intact(), types).run_with_lse(),
                               shared(make_intact).expected, target(), types));
  }
};
TRINE_CASES_ON_TARGETS(BadAttentionIndex, victims(), fast_targets());

// 2^32 would pass for 0 if it were cut to 32 bits.
TEST_P(BadAttentionIndex, Page) {
  const int64_t page_size = intact().k.shape[1];
  const int64_t first = intact().first_key(1) / page_size;
  const int64_t last = (intact().length(1) - 1) / page_size;
  for (const int64_t entry : {first, (first + last) / 2, last}) {
    for (const double page : {-1.0, 0x1p32, static_cast<double>(intact().k.shape[0])}) {
      SCOPED_TRACE(concat("entry ", entry, " is ", page));
      PagedProblem spoiled = intact();
      spoiled.page_table.at(1, entry) = page;
      expect_caught("page_table", spoiled, entry * page_size);
    }
  }
  expect_context_usable();
}

TEST_P(BadAttentionIndex, Length) {
  const int64_t capacity = intact().page_table.shape[1] * intact().k.shape[1];
  for (const double length : {-1.0, 0x1p32, static_cast<double>(capacity + 1)}) {
    SCOPED_TRACE(concat("a length of ", length));
    PagedProblem spoiled = intact();
    spoiled.seq_lens.at(1) = length;
    expect_caught("seq_lens", spoiled);
  }
  expect_context_usable();
}

// `spoiled` are the offsets at fault, into `limit` rows: q_starts themselves, or those of the keys.
Attended nan_where_unowned(const Attended& actual, const Values& q_starts,
                           const std::vector<double>& spoiled, int64_t limit) {
  Attended result{Values::filled(actual.out.shape, kNan), Values::filled(actual.lse.shape, kNan)};
  const auto keep = [&](double begin, double end) {
    for (auto row = static_cast<int64_t>(begin); row < static_cast<int64_t>(end); ++row) {
      if (actual.lse.at(row) == kUntouched) continue;
      std::copy_n(&actual.out.at(row), actual.out.offset({1}), &result.out.at(row));
      std::copy_n(&actual.lse.at(row), actual.lse.offset({1}), &result.lse.at(row));
    }
  };
  for (size_t seq = 0; seq + 1 < spoiled.size(); ++seq) {
    const bool opens_well = seq == 0 ? spoiled[0] == 0 : spoiled[seq] >= 0;
    if (opens_well && spoiled[seq + 1] <= static_cast<double>(limit) &&
        spoiled[seq] <= spoiled[seq + 1]) {
      keep(q_starts.data[seq], q_starts.data[seq + 1]);
    }
  }
  keep(q_starts.data.back(), static_cast<double>(actual.lse.shape[0]));
  return result;
}

class BadAttentionOffsets : public TargetTest {
 protected:
  // Bad offsets leave it open which rows are whose. On the GPU a row may still belong to a sequence
  // whose own two offsets are in order, and every other row is NaN.
  template <class Problem>
  void expect_caught(const char* op, const char* argument, const Problem& good,
                     std::optional<Values> Problem::* member, int64_t rows,
                     const Types& types) const {
    const auto end = static_cast<double>(rows);
    const std::vector<double> offsets[] = {{1, 2, end},  {0, end - 2, 2}, {0, 2, end + 1},
                                           {0, -5, end}, {0, 1e9, 2e9},   {0, 2, 0x1p32 + end}};
    const Layouts wide{.index_type = DType::kI64};
    const Attended before = AttentionCall(context(), good, types, wide).run_with_lse();
    for (const std::vector<double>& starts : offsets) {
      SCOPED_TRACE(concat(types, ", ", argument, " ", testing::PrintToString(starts)));
      Problem problem = good;
      problem.*member = Values::list(starts);
      const AttentionCall call(context(), problem, types, wide);
      const Attended untouched{Values::filled(before.out.shape, kUntouched),
                               Values::filled(before.lse.shape, kUntouched)};
      call.out().write(untouched.out);
      call.lse().write(untouched.lse);
      EXPECT_TRUE(reports([&] { call.run_with_lse(); }, {op, argument}));
      const Attended actual{call.out().read(), call.lse().read()};
      EXPECT_TRUE(identical(actual, on_gpu()
                                        ? nan_where_unowned(actual, *problem.q_starts, starts, rows)
                                        : untouched));
    }
    EXPECT_TRUE(identical(AttentionCall(context(), good, types, wide).run_with_lse(), before));
  }
};
TRINE_ON_TARGETS(BadAttentionOffsets, fast_targets());

TEST_P(BadAttentionOffsets, AreCaughtWithNoSequences) {
  PagedProblem problem = PagedProblem::random({.padding = 3});
  problem.q_starts = Values::list({2});
  const AttentionCall call(context(), problem);
  call.out().write(Values::filled(problem.q.shape, kUntouched));
  EXPECT_TRUE(reports([&] { call.run(); }, {"paged_attention", "q_starts"}));
  EXPECT_TRUE(
      identical(call.out().read(), Values::filled(problem.q.shape, on_gpu() ? kNan : kUntouched)));
}

TEST_P(BadAttentionOffsets, AreCaught) {
  for (const DType dtype : {DType::kF16, DType::kF32}) {
    for (const int64_t queries : {3, 30, 300}) {
      const PagedProblem paged =
          PagedProblem::random({.lengths = {40, 400}, .queries = {2, queries}}, {dtype});
      const UnpagedProblem packed = paged.packed();
      expect_caught("paged_attention", "q_starts", paged, &PagedProblem::q_starts, queries + 2,
                    {dtype});
      expect_caught("attention", "q_starts", packed, &UnpagedProblem::q_starts, queries + 2,
                    {dtype});
      expect_caught("attention", "kv_starts", packed, &UnpagedProblem::kv_starts, packed.k.shape[1],
                    {dtype});
    }
  }
}

}  // namespace
}  // namespace trine::test
