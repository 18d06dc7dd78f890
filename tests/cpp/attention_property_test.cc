// Shapes, layouts, types and options drawn together, for the combinations that no list thought of.
#include <algorithm>
#include <cmath>

#include "harness/attention_cases.h"

namespace trine::test {
namespace {

constexpr uint32_t kDraws = 200;

class Draw {
 public:
  explicit Draw(uint32_t seed) : seed_(seed), random_(seed) {}

  AttentionCase attention_case() {
    AttentionCase test;
    test.form = one_of({Form::kPaged, Form::kPaged, Form::kPacked, Form::kBatched});
    test.types = types(test.form);
    test.geometry = geometry(test.form);
    test.settings = with_scales(settings(test.geometry), test.types, test.geometry.kv_heads);
    test.lse = !one_in(4);
    const std::vector<NamedLayouts> layouts = all_layouts();
    const NamedLayouts& layout =
        layouts[one_in(2) ? 0 : random_.integer(0, std::ssize(layouts) - 1)];
    test.layouts = layout.layouts;
    test.name =
        concat("seed", seed_, "_dim", test.geometry.dim, "_page", test.geometry.page_size, "_heads",
               test.geometry.heads, "_", layout.name, test.settings.window ? "_window" : "",
               test.settings.softcap ? "_softcap" : "", test.settings.sinks ? "_sinks" : "",
               test.settings.batch_invariant ? "_invariant" : "");
    return test;
  }

 private:
  bool one_in(int64_t count) { return random_.integer(1, count) == 1; }

  template <class T>
  T one_of(std::initializer_list<T> choices) {
    return choices.begin()[random_.integer(0, std::ssize(choices) - 1)];
  }

  // From 0 to `most`, and small as often as large.
  int64_t size(int64_t most) { return random_.integer(0, most >> random_.integer(0, 4)); }

  DType float_type() { return kFloatTypes[random_.integer(0, 2)]; }

  Types types(Form form) {
    Types result{float_type()};
    if (one_in(8)) result.cache = float_type();
    if (form == Form::kPaged && one_in(3)) result.cache = kFp8;
    if (one_in(8)) result.out = float_type();
    result.sinks = float_type();
    return result;
  }

  Geometry geometry(Form form) {
    Geometry result;
    result.kv_heads = one_of({1, 1, 2, 3});
    const int64_t group = one_of({1, 1, 2, 3, 4, 7, 8, 20});
    result.heads = result.kv_heads * group;
    result.dim = one_in(4) ? random_.integer(24, 256) : one_of({32, 64, 64, 72, 96, 128, 128, 256});
    result.page_size = one_of({1, 3, 8, 16, 16, 24, 32, 64, 100});
    const bool decode_only = form == Form::kPaged && one_in(3);
    for (int64_t seq = random_.integer(2, 5); seq > 0; --seq) {
      result.lengths.push_back(size(decode_only ? 1500 : 500) / result.kv_heads);
      if (!decode_only) result.queries.push_back(one_in(4) ? 1 : size(400 / group));
    }
    if (form == Form::kBatched) {
      std::ranges::fill(result.lengths, result.lengths[0]);
      std::ranges::fill(result.queries, result.queries[0]);
    } else if (!decode_only) {
      result.padding = size(40);
    }
    return result;
  }

  Settings settings(const Geometry& shape) {
    Settings result{.causal = !one_in(4), .batch_invariant = one_in(4)};
    if (one_in(3)) {
      result.scale = static_cast<float>(one_of({2.0, 0.3, 0.0, -1.0}) / std::sqrt(shape.dim));
    }
    if (result.causal && one_in(2)) result.window = 1 + size(400);
    if (one_in(3)) result.softcap = one_of({1.0F, 5.0F, 30.0F});
    if (one_in(3)) result.sinks = head_sinks(shape.heads);
    return result;
  }

  uint32_t seed_;
  Random random_;
};

std::vector<AttentionCase> drawn_cases() {
  std::vector<AttentionCase> cases;
  for (uint32_t seed = 0; seed < kDraws; ++seed) cases.push_back(Draw(seed).attention_case());
  return cases;
}

using DrawnAttention = AttentionCaseTest;
TRINE_CASES_ON_ALL_TARGETS(DrawnAttention, drawn_cases());

TEST_P(DrawnAttention, MatchesReference) { EXPECT_TRUE(matches_reference()); }

}  // namespace
}  // namespace trine::test
