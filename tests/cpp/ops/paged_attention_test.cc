// paged_attention on random data, against the float64 reference.
#include <string>

#include "harness/attention_cases.h"

namespace trine::test {
namespace {

void add_shapes(std::vector<AttentionCase>& cases, DType dtype) {
  const auto add = [&](const std::string& name, const Geometry& geometry) {
    cases.push_back({name, geometry, {dtype}});
  };
  for (const int64_t dim : {1, 7, 8, 32, 46, 64, 80, 100, 128, 144, 255, 256}) {
    add(concat("decode_dim", dim), decode(4, 2, dim));
    add(concat("mixed_dim", dim), mixed(4, 2, dim));
  }
  for (const int64_t page_size : {1, 3, 256}) {
    add(concat("decode_page", page_size), decode(4, 2, 64, page_size));
    add(concat("mixed_page", page_size), mixed(4, 2, 64, page_size));
  }
  for (const int64_t group : {1, 3, 5, 8, 16, 17, 64, 71, 130}) {
    add(concat("decode_group", group), decode(2 * group, 2, 64));
    add(concat("mixed_group", group), mixed(group, 1, 32));
  }
  add("split_one", {.lengths = {9001}, .heads = 4});
  add("split_uneven", {.lengths = {2500, 1, 129, 0, 1024}, .heads = 10, .kv_heads = 2, .dim = 128});
  add("split_dim256", {.lengths = {1500, 257}, .heads = 2, .dim = 256, .page_size = 3});
  add("split_large_group", {.lengths = {1500, 130}, .heads = 40, .dim = 80});
  add("split_beside_prefill",
      {.lengths = {2100, 1300, 1025}, .queries = {1, 40, 3}, .padding = 70, .heads = 4});
  add("long_prefill", {.lengths = {530}, .queries = {400}, .heads = 2, .dim = 128});
  add("only_padding", {.lengths = {5}, .queries = {0}, .padding = 200, .heads = 2});
  add("one_query_each", {.lengths = {5, 200, 1}, .queries = {1, 1, 1}, .heads = 2});

  Geometry many{.heads = 6, .kv_heads = 3, .dim = 32};
  Random random;
  for (int seq = 0; seq < 150; ++seq) many.lengths.push_back(random.integer(0, 40));
  add("many_decodes", many);
  for (int seq = 0; seq < 150; ++seq) many.queries.push_back(random.integer(0, 12));
  add("many_chunks", many);
}

std::vector<AttentionCase> paged_cases() {
  std::vector<AttentionCase> cases;
  for (const DType dtype : kFloatTypes) {
    add_shapes(cases, dtype);
    for (const auto& [name, layouts] : all_layouts()) {
      cases.push_back({concat("decode_", name), decode(4, 2, 64), {dtype}, {}, layouts});
      cases.push_back({concat("mixed_", name), mixed(4, 2, 64), {dtype}, {}, layouts});
    }
    const auto add = [&](const char* name, bool causal, std::optional<float> scale) {
      cases.push_back({name, mixed(4, 2, 64), {dtype}, {causal, scale}});
    };
    add("not_causal", false, std::nullopt);
    add("sharp_scale", true, 0.5F);
    add("negative_scale", true, -0.25F);
    add("zero_scale", true, 0.0F);
  }
  for (const Types& types : {Types{DType::kF32, DType::kBF16}, Types{DType::kF32, DType::kF16},
                             Types{DType::kF16, DType::kF32}, Types{DType::kBF16, DType::kF16},
                             Types{DType::kF16, DType::kF16, DType::kF32},
                             Types{DType::kF32, DType::kF32, DType::kBF16}}) {
    cases.push_back({"decode", {.lengths = {1100, 7}, .heads = 4, .dim = 128}, types});
    cases.push_back({"mixed", mixed(4, 2, 128), types});
  }
  return cases;
}

using PagedAttentionCases = AttentionCaseTest;
TRINE_CASES_ON_ALL_TARGETS(PagedAttentionCases, paged_cases());

TEST_P(PagedAttentionCases, MatchReference) { EXPECT_TRUE(matches_reference()); }

using PagedAttention = TargetTest;
TRINE_ON_ALL_TARGETS(PagedAttention);

TEST_P(PagedAttention, EveryDim) {
  for (int64_t dim = 1; dim <= 256; ++dim) {
    const Types types{kFloatTypes[dim % 3]};
    const PagedProblem problem = PagedProblem::random(
        {.lengths = {19, 21}, .queries = {1, 9}, .heads = 2, .dim = dim}, types);
    const Values out = AttentionCall(context(), problem, types).run();
    ASSERT_TRUE(attention_near(out, problem.reference().out, target(), types)) << types.q;
  }
}

TEST_P(PagedAttention, SequencesSharePages) {
  PagedProblem problem = PagedProblem::random({.lengths = {40, 37}, .heads = 2});
  for (const int entry : {0, 1}) problem.page_table.at(1, entry) = problem.page_table.at(0, entry);
  EXPECT_TRUE(attention_near(AttentionCall(context(), problem).run(), problem.reference().out,
                             target(), {}));
}

TEST_P(PagedAttention, NanStaysInItsOwnRows) {
  PagedProblem problem =
      PagedProblem::random({.lengths = {300, 50, 50}, .queries = {1, 1, 20}, .heads = 2});
  problem.k.data[problem.locate(0, 200, 0)] = kNan;
  problem.q.at(7, 1, 3) = kNan;
  EXPECT_TRUE(attention_near(AttentionCall(context(), problem).run(), problem.reference().out,
                             target(), {}));
}

TEST_P(PagedAttention, SameBitsOnEveryRun) {
  const Geometry split{.lengths = {3000}, .heads = 4};
  for (const DType dtype : {DType::kF32, DType::kBF16}) {
    for (const Geometry& geometry : {split, mixed(4, 2, 80)}) {
      const PagedProblem problem = PagedProblem::random(geometry, {dtype});
      EXPECT_TRUE(repeats([&](const Context& on) {
        return AttentionCall(on, problem, {dtype}).run();
      })) << dtype;
    }
  }
}

}  // namespace
}  // namespace trine::test
