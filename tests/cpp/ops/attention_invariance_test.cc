// A sequence's bits do not depend on the rest of its batch, nor on the CPU on how it is chunked.
#include <algorithm>
#include <string>

#include "harness/attention_cases.h"

namespace trine::test {
namespace {

// The geometry of each case is that of the one sequence under test.
std::vector<AttentionCase> invariance_cases() {
  std::vector<AttentionCase> cases;
  const auto add = [&](const std::string& name, int64_t length, int64_t queries, const Types& types,
                       Settings settings = {}, Form form = Form::kPaged) {
    settings.batch_invariant = true;
    cases.push_back({name,
                     {.lengths = {length}, .queries = {queries}, .heads = 2, .dim = 32},
                     types,
                     with_scales(settings, types, 1),
                     {},
                     form});
  };
  for (const Types& types : {Types{DType::kF16}, Types{DType::kF32}, Types{DType::kBF16, kFp8}}) {
    add("one_query", 3000, 1, types);
    add("few_queries", 1500, 5, types);
    add("many_queries", 700, 150, types);
  }
  // An f32 output hides no difference in its rounding.
  add("one_query", 3000, 1, {DType::kBF16, DType::kBF16, DType::kF32});
  add("short", 40, 1, {DType::kBF16});
  add("very_long", 40000, 1, {DType::kBF16});
  add("middling_queries", 1500, 24, {DType::kBF16});
  add("one_query_all_options", 3000, 1, {DType::kF16}, all_options(2, 1100));
  add("many_queries_all_options", 700, 150, {DType::kBF16}, all_options(2, 200));
  add("one_query", 3000, 1, {DType::kF16}, {}, Form::kPacked);
  add("many_queries", 700, 150, {DType::kF16}, {}, Form::kPacked);
  return cases;
}

struct Batch {
  PagedProblem problem;
  std::vector<int64_t> places;  // The sequences that are copies of the one under test.
};

Batch surround(const AttentionCase& test, const PagedProblem& alone, int64_t seqs,
               const std::vector<int64_t>& places, bool offsets) {
  Random random(static_cast<uint32_t>(seqs));
  Geometry geometry = test.geometry;
  geometry.lengths.clear();
  geometry.queries.clear();
  geometry.spare_entries = seqs;
  geometry.padding = offsets ? seqs % 4 : 0;
  for (int64_t seq = 0; seq < seqs; ++seq) {
    const bool copy = std::ranges::count(places, seq) > 0;
    const bool large = seq % 100 == 1;
    geometry.lengths.push_back(copy ? alone.length(0) : large ? 1234 : random.integer(0, 30));
    if (offsets)
      geometry.queries.push_back(copy ? alone.queries(0) : large ? 45 : random.integer(0, 3));
  }
  PagedProblem batch = PagedProblem::random(geometry, test.types, test.settings);
  for (const int64_t seq : places) {
    std::ranges::copy(alone.q.data, &batch.q.at(batch.first_row(seq)));
    for (int64_t token = alone.first_key(0); token < alone.length(0); ++token) {
      for (const auto cache : {&PagedProblem::k, &PagedProblem::v}) {
        std::copy_n(&(alone.*cache).data[alone.locate(0, token, 0)], alone.k.offset({0, 1}),
                    &(batch.*cache).data[batch.locate(seq, token, 0)]);
      }
    }
  }
  return {batch, places};
}

struct Batches {
  PagedProblem alone;
  Attended expected;
  std::vector<Batch> batches;
};

Batches make_batches(const AttentionCase& test) {
  const PagedProblem alone = PagedProblem::random(test.geometry, test.types, test.settings);
  Batches result{alone, alone.reference(), {}};
  const auto add = [&](int64_t seqs, const std::vector<int64_t>& places, bool offsets) {
    result.batches.push_back(surround(test, alone, seqs, places, offsets || alone.queries(0) > 1));
  };
  add(1, {0}, false);
  add(2, {1}, true);
  if (alone.length(0) > 10000) return result;
  add(2, {0}, false);
  add(33, {0, 13, 32}, true);
  add(257, {0, 150, 256}, false);
  return result;
}

using BatchInvariance = CaseTest<AttentionCase>;
TRINE_CASES_ON_ALL_TARGETS(BatchInvariance, invariance_cases());

TEST_P(BatchInvariance, SameBitsAloneAndAnywhereInABatch) {
  const AttentionCase& test = test_case();
  const auto run = [&](const PagedProblem& problem) {
    return call_as(test.form, context(), problem, test.types).run_with_lse();
  };
  const Batches& all = shared(make_batches);
  const Attended alone = run(all.alone);
  EXPECT_TRUE(attention_near(alone, all.expected, target(), test.types));
  for (const auto& [problem, places] : all.batches) {
    const Attended result = run(problem);
    for (const int64_t seq : places) {
      EXPECT_TRUE(identical(result.rows(problem.first_row(seq), problem.first_row(seq + 1)), alone))
          << "sequence " << seq << " of " << problem.seqs();
    }
  }
}

using CpuInvariance = TargetTest;
TRINE_ON_TARGETS(CpuInvariance, cpu_targets());

TEST_P(CpuInvariance, SameBitsInABatchWithoutAsking) {
  const AttentionCase test{"", {.lengths = {3000}, .heads = 2}, {DType::kF32}};
  const PagedProblem alone = PagedProblem::random(test.geometry, test.types);
  const Batch batch = surround(test, alone, 257, {256}, false);
  EXPECT_TRUE(identical(AttentionCall(context(), batch.problem, test.types).run().rows(256, 257),
                        AttentionCall(context(), alone, test.types).run()));
}

TEST_P(CpuInvariance, SameBitsForAnyChunking) {
  constexpr int64_t kLength = 1100;
  constexpr int64_t kQueries = 100;
  for (const DType cache : {DType::kBF16, kFp8}) {
    for (const Settings& settings : {Settings{}, all_options(3, 555)}) {
      const Types types{DType::kF32, cache};
      const PagedProblem whole =
          PagedProblem::random({.lengths = {kLength}, .queries = {kQueries}, .heads = 3, .dim = 46},
                               types, with_scales(settings, types, 1));
      const Attended expected = AttentionCall(context(), whole, types).run_with_lse();
      int64_t begin = 0;
      for (const int64_t count : {1, 2, 37, 1, 16, 33, 9, 1}) {
        PagedProblem chunk = whole;
        chunk.q = whole.q.rows(begin, begin + count);
        chunk.seq_lens.at(0) = static_cast<double>(kLength - kQueries + begin + count);
        chunk.q_starts->at(1) = static_cast<double>(count);
        if (count == 1) chunk.q_starts.reset();
        EXPECT_TRUE(identical(AttentionCall(context(), chunk, types).run_with_lse(),
                              expected.rows(begin, begin + count)))
            << types << (settings.window ? " with options" : "") << ", from query " << begin;
        begin += count;
      }
    }
  }
}

// A masked key has a weight of 0, which must not meet its value. Nor may a matrix unit, which
// splits queries and weights into parts, let a part of 0 meet an infinity.
TEST_P(CpuInvariance, InfinitiesReachOnlyTheRowsThatSeeThem) {
  for (const DType q : {DType::kF32, DType::kBF16}) {
    const Types types{q, DType::kBF16};
    for (const int64_t queries : {5, 70}) {
      PagedProblem problem =
          PagedProblem::random({.lengths = {600}, .queries = {queries}, .heads = 2}, types);
      const Attended finite = AttentionCall(context(), problem, types).run_with_lse();
      problem.v.data[problem.locate(0, 597, 0) + 1] = -kInf;
      problem.v.data[problem.locate(0, 598, 0) + 2] = kNan;
      problem.k.data[problem.locate(0, 599, 0) + 3] = -kInf;
      problem.q.at(queries - 1, 0, 3) = problem.q.at(queries - 1, 1, 3) = 1;
      const Attended result = AttentionCall(context(), problem, types).run_with_lse();
      EXPECT_TRUE(attention_near(result, problem.reference(), target(), types)) << types;
      EXPECT_TRUE(identical(result.rows(0, queries - 3), finite.rows(0, queries - 3))) << types;
    }
  }
}

}  // namespace
}  // namespace trine::test
