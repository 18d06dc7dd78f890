// Windows, caps, sinks, the LSE and packed batches, against the float64 reference.
#include <algorithm>
#include <cmath>
#include <limits>
#include <string>

#include "harness/attention_cases.h"

namespace trine::test {
namespace {

void add_options(std::vector<AttentionCase>& cases, DType dtype) {
  const auto add = [&](const std::string& name, const Settings& settings) {
    cases.push_back({name, mixed(4, 2, 32), {dtype}, settings});
    cases.push_back({name + "_decode",
                     {.lengths = {1100, 0, 17, 130}, .heads = 4, .dim = 32},
                     {dtype},
                     settings});
    cases.push_back({name, mixed(4, 1, 32), {dtype}, settings, {}, Form::kPacked});
    cases.push_back({name, uniform(2, 35, 150, 4, 1, 32), {dtype}, settings, {}, Form::kBatched});
  };
  for (const int64_t window : {1, 2, 16, 17, 64, 129})
    add(concat("window", window), {.window = window});
  // This one would pass for 3 if it were cut to 32 bits.
  add("window_past_32_bits", {.window = (int64_t{1} << 32) + 3});
  add("largest_window", {.window = std::numeric_limits<int64_t>::max()});
  add("tight_softcap", {.softcap = 0.75F});
  add("usual_softcap", {.scale = 0.5F, .softcap = 50.0F});
  add("loose_softcap", {.causal = false, .softcap = 1000.0F});
  add("softcap_of_negative_scale", {.scale = -0.25F, .softcap = 3.0F});
  add("sinks", {.sinks = head_sinks(4)});
  add("sinks_not_causal", {.causal = false, .scale = 0.3F, .sinks = head_sinks(4)});
  add("extreme_sinks", {.sinks = Values::list({-kInf, 200, -200, 1})});
  add("zero_scale_in_window", {.scale = 0.0F, .window = 20, .sinks = head_sinks(4)});
  add("all_options", all_options(4, 40));
}

std::vector<AttentionCase> option_cases() {
  std::vector<AttentionCase> cases;
  for (const DType dtype : kFloatTypes) {
    add_options(cases, dtype);
    const Types narrow_sinks{.q = dtype, .sinks = dtype == DType::kF32 ? DType::kF16 : dtype};
    for (const auto& [name, layouts] : all_layouts()) {
      cases.push_back({name, mixed(4, 2, 32), narrow_sinks, all_options(4, 50), layouts});
      cases.push_back({name, mixed(4, 2, 32), {dtype}, {}, layouts, Form::kPacked});
    }
    for (const int64_t page_size : {1, 3, 256}) {
      cases.push_back(
          {concat("window_page", page_size), mixed(2, 1, 64, page_size), {dtype}, {.window = 30}});
    }
    for (const Form form : {Form::kPaged, Form::kPacked}) {
      const auto add = [&](const char* name, const Geometry& geometry, const Settings& settings,
                           const Layouts& layouts = {}, bool lse = true) {
        cases.push_back({name, geometry, {dtype}, settings, layouts, form, lse});
      };
      add("no_lse", mixed(4, 2, 64), all_options(4, 100), {}, false);
      add("lse_by_head", mixed(6, 2, 64), {}, {.lse = {.order = {1, 0}}});
      add("not_causal", mixed(3, 1, 128), {.causal = false});
      add("one_query_each", decode(4, 2, 46), {});
      add("no_keys_at_all", {.lengths = {0, 0}, .queries = {1, 150}, .heads = 2},
          {.sinks = head_sinks(2)});
      add("only_padding", {.lengths = {5}, .queries = {0}, .padding = 200, .heads = 2},
          {.sinks = head_sinks(2)});
    }
  }
  return cases;
}

using AttentionOptionCases = AttentionCaseTest;
TRINE_CASES_ON_ALL_TARGETS(AttentionOptionCases, option_cases());

TEST_P(AttentionOptionCases, MatchReference) { EXPECT_TRUE(matches_reference()); }

using AttentionWithOptions = TargetTest;
TRINE_ON_ALL_TARGETS(AttentionWithOptions);

// A mask that is off by one key moves the LSE of such short rows by far more than its tolerance.
TEST_P(AttentionWithOptions, WindowStartsAtEveryPlaceInABlock) {
  Geometry geometry{.heads = 2, .dim = 32};
  for (int64_t length = 1; length <= 300; ++length) geometry.lengths.push_back(length);
  const PagedProblem problem = PagedProblem::random(geometry, {}, {.window = 37});
  EXPECT_TRUE(attention_near(AttentionCall(context(), problem).run_with_lse(), problem.reference(),
                             target(), {}));
}

TEST_P(AttentionWithOptions, SoftcapSaturates) {
  for (const DType dtype : kFloatTypes) {
    // Scores in the tens of thousands, whose exp overflows.
    PagedProblem problem =
        PagedProblem::random(mixed(2, 1, 64), {dtype}, {.scale = 1000.0F, .softcap = 2.0F});
    for (Values* values : {&problem.q, &problem.k}) {
      for (double& value : values->data) value = std::round(value);
    }
    EXPECT_TRUE(attention_near(AttentionCall(context(), problem, {dtype}).run_with_lse(),
                               problem.reference(), target(), {dtype}))
        << dtype;
  }
}

TEST_P(AttentionWithOptions, NanInAPackedNeighbourDoesNotLeak) {
  const Geometry geometry{.lengths = {9, 70, 50, 131, 3, 5, 200, 201, 40},
                          .queries = {9, 70, 50, 1, 3, 5, 1, 140, 40},
                          .heads = 2};
  for (const DType dtype : kFloatTypes) {
    for (const bool causal : {false, true}) {
      PagedProblem problem = PagedProblem::random(geometry, {dtype}, {.causal = causal});
      for (int64_t seq = 0; seq < problem.seqs(); seq += 2) {
        std::fill_n(&problem.q.at(problem.first_row(seq)), problem.q.offset({problem.queries(seq)}),
                    kNan);
        for (int64_t token = 0; token < problem.length(seq); ++token) {
          for (Values* cache : {&problem.k, &problem.v}) {
            std::fill_n(&cache->data[problem.locate(seq, token, 0)], geometry.dim, kNan);
          }
        }
      }
      EXPECT_TRUE(attention_near(AttentionCall(context(), problem.packed(), {dtype}).run_with_lse(),
                                 problem.reference(), target(), {dtype}))
          << dtype << (causal ? ", causal" : "");
    }
  }
}

TEST_P(AttentionWithOptions, PackedBatchWithNoSequencesOrNoKeys) {
  const Values none = Values::filled({1, 0, 1, 64}, 0);
  for (const std::vector<double>& starts : {std::vector{0.0}, std::vector{0.0, 2.0}}) {
    const UnpagedProblem problem{.q = Values::filled({3, 2, 64}, 1),
                                 .k = none,
                                 .v = none,
                                 .q_starts = Values::list(starts),
                                 .kv_starts = Values::filled({std::ssize(starts)}, 0)};
    EXPECT_TRUE(identical(AttentionCall(context(), problem).run_with_lse(),
                          {Values::filled({3, 2, 64}, 0), Values::filled({3, 2}, -kInf)}));
  }
}

}  // namespace
}  // namespace trine::test
