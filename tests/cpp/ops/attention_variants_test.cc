// Trees, ALiBi, windows that look ahead, and a V with its own head size, against float64.
#include <algorithm>
#include <limits>
#include <string>

#include "harness/attention_cases.h"

namespace trine::test {
namespace {

Geometry with_value_dim(Geometry geometry, int64_t value_dim) {
  geometry.value_dim = value_dim;
  return geometry;
}

// Trees that straddle a block and a segment, one that has more queries than keys, and a lone root.
Geometry forest(int64_t heads, int64_t kv_heads) {
  return {.lengths = {530, 64, 0, 70, 3, 100, 129},
          .queries = {64, 64, 0, 16, 7, 1, 3},
          .padding = 2,
          .heads = heads,
          .kv_heads = kv_heads,
          .dim = 32};
}

std::vector<AttentionCase> variant_cases() {
  std::vector<AttentionCase> cases;
  const auto add = [&](const std::string& name, const Settings& settings, int64_t dim = 32,
                       int64_t value_dim = 32, const Types& types = {DType::kF32}) {
    const auto add_as = [&](const char* suffix, const Geometry& geometry, Form form) {
      cases.push_back(
          {name + suffix, with_value_dim(geometry, value_dim), types, settings, {}, form});
    };
    add_as("", mixed(4, 2, dim), Form::kPaged);
    add_as("_decode", {.lengths = {600, 0, 17}, .heads = 4, .kv_heads = 2, .dim = dim},
           Form::kPaged);
    add_as("", mixed(4, 1, dim), Form::kPacked);
    add_as("", uniform(1, 35, 150, 4, 1, dim), Form::kBatched);
  };
  constexpr int64_t kHuge = std::numeric_limits<int64_t>::max();
  int number = 0;
  for (const WindowSize window :
       {WindowSize{0, 0}, {0, 1}, {16, 16}, {3, 70}, {-1, 5}, {5, -1}, {-1, -1}, {kHuge, kHuge}}) {
    add(concat("window", number++), {.causal = false, .window_size = window});
  }
  add("causal_cuts_window", {.window_size = WindowSize{20, 20}});
  add("window_of_bf16", {.causal = false, .window_size = WindowSize{40, 9}}, 32, 32,
      {DType::kBF16});
  add("alibi", {.alibi_slopes = head_slopes(4)});
  add("alibi_not_causal", {.causal = false, .alibi_slopes = head_slopes(4)}, 32, 32,
      {DType::kBF16});
  Settings all = all_options(4, 50);
  all.alibi_slopes = head_slopes(4);
  add("alibi_and_all_options", all, 46, 20);
  for (const DType dtype : kFloatTypes) {
    add("narrower_v", {}, 192, 128, {dtype});
    add("wider_v", {}, 16, 272, {dtype});
  }
  add("latent", {}, 576, 512, {DType::kBF16});
  add("v_of_64", {}, 128, 64, {DType::kBF16});
  add("v_of_128", {}, 40, 128, {DType::kF16});
  add("latent_with_all_options", all, 328, 400, {DType::kF16});
  const Types fp8{DType::kBF16, kFp8};
  cases.push_back(
      {"latent", with_value_dim(decode(16, 1, 576), 512), fp8, with_scales({}, fp8, 1)});

  Random random;
  for (const auto& [heads, kv_heads] : {std::pair{1, 1}, {6, 2}, {20, 1}}) {
    const Geometry geometry = forest(heads, kv_heads);
    for (const DType dtype : {DType::kF32, DType::kBF16}) {
      cases.push_back(
          {concat("tree_of_", heads, "_heads"),
           geometry,
           {dtype},
           {.softcap = 5.0F, .sinks = head_sinks(heads), .tree = random_tree(random, geometry)}});
    }
  }
  const Geometry roots = decode(4, 2, 64);
  cases.push_back({"tree_in_decode", roots, {}, {.tree = random_tree(random, roots)}});
  for (const auto& [name, layouts] : all_layouts()) {
    if (layouts.interleave) continue;
    const Geometry geometry = with_value_dim(forest(4, 2), 48);
    cases.push_back(
        {concat("tree_", name), geometry, {}, {.tree = random_tree(random, geometry)}, layouts});
  }
  return cases;
}

using AttentionVariantCases = AttentionCaseTest;
TRINE_CASES_ON_ALL_TARGETS(AttentionVariantCases, variant_cases());

TEST_P(AttentionVariantCases, MatchReference) { EXPECT_TRUE(matches_reference()); }

class AttentionVariants : public TargetTest {
 protected:
  Attended run(const PagedProblem& problem) const {
    return AttentionCall(context(), problem).run_with_lse();
  }

  PagedProblem with_tree(const std::vector<double>& parents) const {
    const Geometry geometry{
        .lengths = {9, 70}, .queries = {1, std::ssize(parents) - 1}, .heads = 2};
    return PagedProblem::random(geometry, {}, {.tree = Values::list(parents)});
  }
};
TRINE_ON_ALL_TARGETS(AttentionVariants);

TEST_P(AttentionVariants, AChainHasTheBitsOfACausalChunk) {
  PagedProblem problem = PagedProblem::random(forest(6, 2));
  const Attended causal = run(problem);
  Values& chain = problem.settings.tree.emplace(Values::filled({problem.q.shape[0]}, -1));
  for (int64_t seq = 0; seq < problem.seqs(); ++seq) {
    for (int query = 1; query < problem.queries(seq); ++query) {
      chain.at(problem.first_row(seq) + query) = query - 1;
    }
  }
  EXPECT_TRUE(identical(run(problem), causal));
}

TEST_P(AttentionVariants, NanInOneBranchLeavesTheOthers) {
  PagedProblem problem = with_tree({-1, -1, 0, 0, 1, 2, -1, 4, 3});
  const int64_t spoiled = problem.locate(1, 70 - 8 + 1, 0);
  std::fill_n(&problem.k.data[spoiled], 64, kNan);
  // Tensor cores multiply a masked value by 0, as they do under the causal mask.
  if (!on_gpu()) std::fill_n(&problem.v.data[spoiled], 64, kNan);
  const Attended expected = problem.reference();
  EXPECT_EQ(std::ranges::count_if(expected.lse.data, [](double x) { return x != x; }), 3 * 2);
  EXPECT_TRUE(attention_near(run(problem), expected, target(), {}));
}

TEST_P(AttentionVariants, ABadTreeIsReported) {
  for (const double parent : {-2.0, 1.0, 2.0}) {
    EXPECT_TRUE(reports([&] { run(with_tree({-1, -1, parent, 0})); },
                        {"paged_attention", on_gpu() ? "tree" : "tree[2]"}));
  }
  EXPECT_TRUE(reports([&] { run(with_tree({0, -1})); }, {on_gpu() ? "tree" : "tree[0]"}));
  EXPECT_TRUE(reports([&] { run(with_tree(std::vector(66, -1.0))); }, {"tree", "at most 64"}));
}

TEST_P(AttentionVariants, AnyCacheTakesScalesOfOne) {
  PagedProblem problem = PagedProblem::random(mixed(4, 2, 32));
  const Attended plain = run(problem);
  problem.settings.k_scale = Values::filled({}, 1);
  problem.settings.v_scale = Values::list({1, 1});
  EXPECT_TRUE(identical(run(problem), plain));
  problem.settings.v_scale = Values::list({1, 2});
  const char* name = on_gpu() ? "paged_attention: k_scale and v_scale" : "paged_attention: v_scale";
  EXPECT_TRUE(reports([&] { run(problem); }, {name, "fp8", on_gpu() ? "must be 1" : "got 2"}));
}

}  // namespace
}  // namespace trine::test
