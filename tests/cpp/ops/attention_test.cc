// Unpaged attention, against the float64 reference.
#include "trine/attention.h"

#include <string>

#include "harness/attention_cases.h"

namespace trine::test {
namespace {

struct Sizes {
  int64_t batch, queries, keys, heads, kv_heads, dim;
};

std::vector<AttentionCase> batch_cases() {
  const std::pair<const char*, Sizes> shapes[] = {
      {"one_key", {1, 1, 1, 1, 1, 64}},
      {"no_keys", {2, 3, 0, 2, 1, 64}},
      {"whole_tiles", {1, 256, 256, 1, 1, 64}},
      {"ragged_tiles", {2, 131, 131, 2, 2, 128}},
      {"few_queries", {2, 3, 700, 4, 1, 64}},
      {"split_keys", {1, 40, 1100, 2, 1, 80}},
      {"more_queries_than_keys", {2, 200, 37, 2, 1, 32}},
      {"many_heads", {3, 20, 20, 14, 7, 32}},
      {"group67", {1, 5, 70, 67, 1, 32}},
      {"dim46", {2, 35, 70, 3, 1, 46}},
      {"dim100", {1, 35, 70, 2, 2, 100}},
      {"dim144", {1, 70, 150, 2, 1, 144}},
      {"dim256", {1, 70, 300, 2, 1, 256}},
  };
  constexpr Sizes kPlain{2, 67, 77, 4, 2, 64};
  std::vector<AttentionCase> cases;
  const auto add = [&](const std::string& name, const Sizes& sizes, const Types& types,
                       const Settings& settings = {}, const Layouts& layouts = {}) {
    const auto [batch, queries, keys, heads, kv_heads, dim] = sizes;
    cases.push_back({name, uniform(batch, queries, keys, heads, kv_heads, dim), types, settings,
                     layouts, Form::kBatched});
  };
  for (const DType dtype : kFloatTypes) {
    for (const auto& [name, sizes] : shapes) {
      add(concat(name, "_causal"), sizes, {dtype});
      add(concat(name, "_full"), sizes, {dtype}, {.causal = false});
    }
    for (const auto& [name, layouts] : all_layouts()) add(name, kPlain, {dtype}, {}, layouts);
    add("all_head_major", kPlain, {dtype}, {},
        {.q = kHeadMajor, .k = kHeadMajor, .lse = {.order = {0, 2, 1}}});
    add("negative_scale", kPlain, {dtype}, {.scale = -0.3F});
  }
  add("plain", kPlain, {DType::kF32, DType::kBF16});
  add("plain", kPlain, {DType::kBF16, DType::kBF16, DType::kF32});
  return cases;
}

UnpagedProblem random_problem(const Sizes& sizes, const Types& types) {
  Random random;
  const Dims keys{sizes.batch, sizes.keys, sizes.kv_heads, sizes.dim};
  return {random.normal({sizes.batch, sizes.queries, sizes.heads, sizes.dim}, types.q),
          random.normal(keys, types.cache), random.normal(keys, types.cache)};
}

using AttentionCases = AttentionCaseTest;
TRINE_CASES_ON_ALL_TARGETS(AttentionCases, batch_cases());

TEST_P(AttentionCases, MatchReference) { EXPECT_TRUE(matches_reference()); }

using Attention = TargetTest;
TRINE_ON_ALL_TARGETS(Attention);

TEST_P(Attention, MaskIsAlignedBottomRight) {
  const auto check = [&](const std::vector<double>& values, const std::vector<double>& means) {
    const int64_t keys = std::ssize(values);
    const int64_t queries = std::ssize(means);
    UnpagedProblem problem = random_problem({1, queries, keys, 1, 1, 64}, {});
    problem.q = Values::filled(problem.q.shape, 0);
    problem.v.data = constant_rows({keys, 64}, values).data;
    return near(AttentionCall(context(), problem).run(),
                {problem.q.shape, constant_rows({queries, 64}, means).data},
                tolerance(DType::kF16));
  };
  EXPECT_TRUE(check({0, 1, 2, 3, 4}, {1.5, 2}));
  EXPECT_TRUE(check({1, 2}, {0, 0, 0, 1, 1.5}));
}

TEST_P(Attention, ScoresFarFromZeroNeitherOverflowNorVanish) {
  for (const DType dtype : kFloatTypes) {
    for (const double key : {-64.0, 64.0}) {
      UnpagedProblem problem = random_problem({1, 20, 300, 1, 1, 64}, {dtype});
      problem.settings.causal = false;
      problem.q = Values::filled(problem.q.shape, 1);
      problem.k = Values::filled(problem.k.shape, key);
      EXPECT_TRUE(attention_near(AttentionCall(context(), problem, {dtype}).run_with_lse(),
                                 reference(problem), target(), {dtype}))
          << dtype << ", keys of " << key;
    }
  }
}

TEST_P(Attention, SlicesOfOneProjectionActAsDenseCopies) {
  const Values projection = Random().normal({1, 3, 8, 64}, DType::kF16);
  const TestTensor fused(context(), DType::kF16, projection);
  const auto heads = [&](int64_t begin, int64_t end) { return fused.view().slice(2, begin, end); };
  const auto copy = [&](int64_t begin, int64_t end) {
    return values_of(on_host(context(), heads(begin, end)).view);
  };
  const UnpagedProblem dense{copy(0, 4), copy(4, 6), copy(6, 8)};
  const TestTensor out(context(), DType::kF16, dense.q.shape);
  with_scratch(context(), attention_scratch(context(), heads(0, 4)), [&](Scratch scratch) {
    attention(context(), heads(0, 4), heads(4, 6), heads(6, 8), out, scratch, {.causal = true});
  });
  EXPECT_TRUE(identical(out.read(), AttentionCall(context(), dense).run()));
}

TEST_P(Attention, EmptyInputSucceeds) {
  for (const Sizes& sizes : {Sizes{0, 3, 3, 2, 1, 64}, Sizes{2, 0, 3, 2, 1, 64}}) {
    EXPECT_EQ(AttentionCall(context(), random_problem(sizes, {})).run().size(), 0);
  }
}

TEST_P(Attention, SameBitsOnEveryRun) {
  for (const DType dtype : {DType::kF32, DType::kF16}) {
    const UnpagedProblem problem = random_problem({2, 50, 600, 2, 1, 64}, {dtype});
    EXPECT_TRUE(repeats([&](const Context& on) {
      return AttentionCall(on, problem, {dtype}).run();
    })) << dtype;
  }
}

}  // namespace
}  // namespace trine::test
