#include <algorithm>
#include <cmath>
#include <deque>
#include <string>

#include "harness/attention_cases.h"
#include "harness/property.h"

namespace trine::test {
namespace {

Attended merged_reference(const std::vector<Attended>& parts) {
  Attended result{Values::filled(parts[0].out.shape, 0), Values::filled(parts[0].lse.shape, -kInf)};
  const int64_t dim = result.out.shape[result.out.shape.size() - 1];
  for (int64_t row = 0; row < result.lse.size(); ++row) {
    // The LSEs of these tests are small enough for exp in float64.
    double sum = 0;
    for (const Attended& part : parts) {
      if (!std::isinf(part.lse.data[row])) sum += std::exp(part.lse.data[row]);
    }
    result.lse.data[row] = std::log(sum);
    for (const Attended& part : parts) {
      if (std::isinf(part.lse.data[row])) continue;
      const double share = std::exp(part.lse.data[row]) / sum;
      for (int64_t i = row * dim; i < (row + 1) * dim; ++i)
        result.out.data[i] += share * part.out.data[i];
    }
  }
  return result;
}

struct MergeCase {
  std::string name;
  Dims shape{};
  int parts = 3;
  // The parts take these in turn, and the result takes the first.
  std::vector<DType> dtypes{DType::kF32};
  std::vector<Layout> layouts{Layout{}};
};

std::ostream& operator<<(std::ostream& stream, const MergeCase& test) {
  return stream << test.name;
}

Attended merge(const Context& context, const std::vector<Attended>& parts,
               const MergeCase& test = {}) {
  std::deque<TestTensor> memory;
  std::vector<Tensor> outs, lses;
  for (size_t i = 0; i < parts.size(); ++i) {
    const Layout& layout = test.layouts[i % test.layouts.size()];
    outs.push_back(
        memory.emplace_back(context, test.dtypes[i % test.dtypes.size()], parts[i].out, layout));
    lses.push_back(memory.emplace_back(context, DType::kF32, parts[i].lse, layout));
  }
  const TestTensor out(context, test.dtypes[0], parts[0].out.shape, test.layouts[0]);
  const TestTensor lse(context, DType::kF32, parts[0].lse.shape, test.layouts[0]);
  merge_attention(context, outs, lses, out, lse);
  return {out.read(), lse.read()};
}

testing::AssertionResult merged_near(const Attended& actual, const Attended& expected,
                                     DType dtype = DType::kF32) {
  const testing::AssertionResult out = near(actual.out, expected.out, tolerance(dtype));
  return out ? lse_near(actual.lse, expected.lse) : out;
}

std::vector<MergeCase> merge_cases() {
  std::vector<MergeCase> cases;
  for (const DType dtype : kFloatTypes) {
    const auto add = [&](const std::string& name, const Dims& shape, int parts = 3,
                         const std::vector<Layout>& layouts = {Layout{}}) {
      cases.push_back({concat(name, "_", dtype), shape, parts, {dtype}, layouts});
    };
    const std::vector mix{kScattered, Layout{}, kReversed, kPadded, kMisaligned};
    for (const Dims& shape : {Dims{64}, Dims{9, 64}, Dims{7, 3, 64}, Dims{2, 5, 3, 64}}) {
      add(concat("rank", shape.size()), shape);
      add(concat("rank", shape.size(), "_strided"), shape, 5, mix);
    }
    for (const int64_t dim : {0, 1, 46, 256, 1000}) add(concat("dim", dim), {5, 3, dim});
    for (const int parts : {1, 2, 32}) add(concat("parts", parts), {11, 2, 40}, parts);
    add("no_rows", {2, 0, 3, 64});
    add("many_rows", {700, 8, 8}, 2);
    add("padded", {2, 5, 3, 64}, 3, {kPadded});
    add("one_misaligned_part", {5, 3, 64}, 3, {{}, {}, kMisaligned});
    cases.push_back({concat("mixed_to_", dtype),
                     {5, 3, 64},
                     4,
                     {dtype, DType::kF16, DType::kF32, DType::kBF16}});
  }
  return cases;
}

using MergeCases = CaseTest<MergeCase>;
TRINE_CASES_ON_ALL_TARGETS(MergeCases, merge_cases());

TEST_P(MergeCases, MatchReference) {
  const MergeCase& test = test_case();
  const int64_t dim = test.shape[test.shape.size() - 1];
  Random random;
  std::vector<Attended> parts;
  for (int i = 0; i < test.parts; ++i) {
    Attended part{random.normal(test.shape, test.dtypes[i % test.dtypes.size()]),
                  random.normal(without_last_axis(test.shape), DType::kF32, 2)};
    // A part that saw no key may hold anything. Row 4 has only such parts.
    for (int64_t row = 1; row < part.lse.size(); ++row) {
      if (row != 4 && random.integer(0, 3) != 0) continue;
      part.lse.data[row] = (row + i) % 3 == 0 ? kInf : -kInf;
      std::fill_n(part.out.data.begin() + row * dim, dim, row % 2 == 0 ? kNan : kInf);
    }
    parts.push_back(part);
  }
  EXPECT_TRUE(merged_near(merge(context(), parts, test), merged_reference(parts), test.dtypes[0]));
}

testing::AssertionResult drawn_merge(Draw& draw) {
  Dims shape = draw.split(draw.size(draw.one_in(8) ? 3000 : 100), draw.integer(0, 3));
  const int64_t rows = Values::filled(shape, 0).size();
  const int64_t dim = draw.size(rows > 100 ? 16 : 300);
  shape.push_back(dim);
  const int64_t count = draw.one_in(10) ? 32 : 1 + draw.size(6);
  const double spread = draw.one_of({0.0, 2.0, 2.0, 30.0});
  draw.note(count, " parts of ", shape, ", LSEs spread by ", spread);

  std::vector<Attended> parts;
  std::deque<TestTensor> memory;
  std::vector<Tensor> outs, lses;
  const DType usual = draw.float_type();
  for (int64_t i = 0; i < count; ++i) {
    const DType dtype = draw.one_in(4) ? draw.float_type() : usual;
    Input out = draw.input(concat(dtype, " part"), draw.normal(shape, dtype));
    Values logs = draw.normal(without_last_axis(shape), DType::kF32, spread);
    for (double& value : logs.data) value = draw.one_in(5) ? -kInf : value;
    const Input lse = draw.input("its lse", logs);
    // A row that saw no key may hold anything, unless another row shares its memory.
    for (int64_t row = 0; row < rows && out.layout.repeated == 0; ++row) {
      if (lse.values.data[row] == -kInf)
        std::fill_n(out.values.data.begin() + row * dim, dim, kNan);
    }
    parts.push_back({out.values, lse.values});
    outs.push_back(memory.emplace_back(draw.place(out, dtype)));
    lses.push_back(memory.emplace_back(draw.place(lse, DType::kF32)));
  }
  const DType dtype = draw.one_in(4) ? draw.float_type() : usual;
  const TestTensor out = draw.output("out", dtype, shape);
  const TestTensor lse = draw.output("lse", DType::kF32, without_last_axis(shape));
  merge_attention(draw.context, outs, lses, out, lse);
  const Attended expected = merged_reference(parts);
  return merged_near({forgiven(out.read(), expected.out, dtype, 1), lse.read()}, expected, dtype);
}
const bool kDrawn = add_property({"merge_attention", 10, drawn_merge});

using Merge = TargetTest;
TRINE_ON_ALL_TARGETS(Merge);

TEST_P(Merge, LsesFarFromZeroOrFromEachOther) {
  Random random;
  const std::vector<Attended> parts{
      {random.normal({4, 64}, DType::kF32), Values::list({600, -600, 500, -500})},
      {random.normal({4, 64}, DType::kF32), Values::list({600.75, -601.5, -500, 0})}};
  EXPECT_TRUE(merged_near(merge(context(), parts), merged_reference(parts)));
}

// A row that a bad index spoiled must not be dropped as if it were empty.
TEST_P(Merge, NanStaysInItsOwnRow) {
  const Values out = Values::filled({4, 64}, 1);
  const std::vector<Attended> parts{{out, Values::list({kNan, 1, -kInf, 2})},
                                    {out, Values::list({0, kNan, kNan, 2})}};
  EXPECT_TRUE(merged_near(merge(context(), parts), merged_reference(parts)));
}

TEST_P(Merge, PartsOfTheKeysGiveTheWhole) {
  constexpr int64_t kCuts[] = {0, 1, 1, 150, 333, 400};
  for (const DType dtype : kFloatTypes) {
    for (const int64_t queries : {1, 67}) {
      const Types types{dtype, dtype, DType::kF32};
      const UnpagedProblem whole = PagedProblem::random(uniform(1, queries, 400, 4, 2, 64), types,
                                                        {.softcap = 4.0F, .sinks = head_sinks(4)})
                                       .batched();
      std::vector<Attended> parts;
      for (size_t i = 1; i < std::size(kCuts); ++i) {
        UnpagedProblem part = whole;
        for (Values* keys : {&part.k, &part.v}) {
          keys->data = {keys->data.begin() + keys->offset({0, kCuts[i - 1]}),
                        keys->data.begin() + keys->offset({0, kCuts[i]})};
          keys->shape[1] = kCuts[i] - kCuts[i - 1];
        }
        // Only the last part has keys that some query must not see. The empty one has the sinks.
        part.settings.causal = i + 1 == std::size(kCuts);
        if (part.k.size() > 0) part.settings.sinks.reset();
        parts.push_back(AttentionCall(context(), part, types).run_with_lse());
      }
      EXPECT_TRUE(attention_near(merge(context(), parts), reference(whole), target(), types))
          << dtype << ", " << queries << " queries";
    }
  }
}

}  // namespace
}  // namespace trine::test
