#include "harness/attention_cases.h"

namespace trine::test {
namespace {

struct Solved {
  PagedProblem problem;
  Attended expected;
};

Solved solve(const AttentionCase& test) {
  Solved solved{PagedProblem::random(test.geometry, test.types, test.settings), {}};
  solved.expected = solved.problem.reference();
  if (test.form == Form::kBatched) {
    solved.expected.out.shape = out_shape(solved.problem.batched());
    solved.expected.lse.shape = without_last_axis(solved.expected.out.shape);
  }
  return solved;
}

}  // namespace

std::ostream& operator<<(std::ostream& stream, Form form) {
  return stream << (form == Form::kPaged ? "paged" : form == Form::kPacked ? "packed" : "batched");
}

AttentionCall call_as(Form form, const Context& context, const PagedProblem& problem,
                      const Types& types, const Layouts& layouts) {
  if (form == Form::kPaged) return {context, problem, types, layouts};
  return {context, form == Form::kPacked ? problem.packed() : problem.batched(), types, layouts};
}

std::ostream& operator<<(std::ostream& stream, const AttentionCase& test) {
  return stream << test.name << "_" << test.form << "_" << test.types;
}

Geometry mixed(int64_t heads, int64_t kv_heads, int64_t dim, int64_t page_size) {
  return {.lengths = {300, 0, 70, 141, 9, 3, 40, 0},
          .queries = {1, 0, 70, 19, 0, 5, 2, 1},
          .padding = 3,
          .heads = heads,
          .kv_heads = kv_heads,
          .dim = dim,
          .page_size = page_size};
}

Geometry decode(int64_t heads, int64_t kv_heads, int64_t dim, int64_t page_size) {
  return {.lengths = {1, 0, 16, 17, 333, 64},
          .heads = heads,
          .kv_heads = kv_heads,
          .dim = dim,
          .page_size = page_size};
}

Geometry uniform(int64_t seqs, int64_t queries, int64_t keys, int64_t heads, int64_t kv_heads,
                 int64_t dim) {
  return {.lengths = std::vector(seqs, keys),
          .queries = std::vector(seqs, queries),
          .heads = heads,
          .kv_heads = kv_heads,
          .dim = dim};
}

Settings all_options(int64_t heads, int64_t window) {
  return {.window = window, .softcap = 2.5F, .sinks = head_sinks(heads)};
}

Settings with_scales(Settings settings, const Types& types, int64_t kv_heads) {
  if (types.cache == kFp8) {
    settings.k_scale = head_scales(kv_heads, 0.011);
    settings.v_scale = head_scales(kv_heads, 0.3);
  }
  return settings;
}

testing::AssertionResult AttentionCaseTest::matches_reference() const {
  const AttentionCase& test = test_case();
  const auto& [problem, expected] = shared(solve);
  const AttentionCall call = call_as(test.form, context(), problem, test.types, test.layouts);
  if (!test.lse) return attention_near(call.run(), expected.out, target(), test.types);
  return attention_near(call.run_with_lse(), expected, target(), test.types);
}

}  // namespace trine::test
