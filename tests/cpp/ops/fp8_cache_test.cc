// fp8 caches: the codes against the definition of e4m3, and attention over them.
#include <algorithm>
#include <cmath>
#include <numeric>
#include <string>

#include "harness/attention_cases.h"

namespace trine::test {
namespace {

constexpr int kLargestCode = 0x7E;

// A sign, four bits of exponent with a bias of 7, and three of fraction.
double value_of_code(int code) {
  if (code >= 0x80) return -value_of_code(code - 0x80);
  if (code > kLargestCode) return kNan;
  return code < 8 ? std::ldexp(code, -9) : std::ldexp(8 + code % 8, code / 8 - 10);
}

double tie_above(int code) { return (value_of_code(code) + value_of_code(code + 1)) / 2; }

double nearest_e4m3(double value) {
  if (std::isnan(value)) return kNan;
  static const std::vector<double> kTies = [] {
    std::vector<double> ties;
    for (int code = 0; code < kLargestCode; ++code) ties.push_back(tie_above(code));
    return ties;
  }();
  auto code = static_cast<int>(std::ranges::lower_bound(kTies, std::abs(value)) - kTies.begin());
  if (code < kLargestCode && std::abs(value) == kTies[code]) code += code % 2;
  return std::copysign(value_of_code(code), value);
}

Values every_code() {
  Values values = Values::filled({256}, 0);
  for (int code = 0; code < 256; ++code) values.at(code) = value_of_code(code);
  return values;
}

// Each tie, times `scale`, with the f32 on either side of it, and the ends of the range.
Values hard_values(float scale = 1) {
  std::vector<double> values;
  for (const double sign : {1, -1}) {
    for (int code = 0; code < kLargestCode; ++code) {
      const auto tie = static_cast<float>(tie_above(code) * scale);
      values.insert(values.end(), {sign * std::nextafter(tie, 0.0F), sign * tie,
                                   sign * std::nextafter(tie, INFINITY)});
    }
    for (const double value :
         {0.0, 0x1p-149, 449.0, 464.0, 465.0, 480.0, 512.0, 0x1p127, kInf, kNan}) {
      values.push_back(sign * value);
    }
  }
  return Values::list(values);
}

Values every_value_of(DType dtype) {
  std::vector<uint16_t> patterns(65536);
  std::iota(patterns.begin(), patterns.end(), 0);
  return values_of(Tensor(patterns.data(), dtype, {65536}));
}

TEST(HostFp8, EveryCodeWidensExactly) {
  std::vector<uint8_t> codes(256);
  std::iota(codes.begin(), codes.end(), 0);
  EXPECT_TRUE(identical(values_of(Tensor(codes.data(), kFp8, {256})), every_code()));
}

TEST(HostFp8, RoundsToNearestWithTiesToEvenAndSaturates) {
  Values expected = hard_values();
  std::ranges::transform(expected.data, expected.data.begin(), nearest_e4m3);
  EXPECT_TRUE(identical(hard_values().rounded(kFp8), expected));
  EXPECT_TRUE(identical(Values::list({17, 19, 0x1p-10, 1e9, -kInf}).rounded(kFp8),
                        Values::list({16, 20, 0, 448, -448})));
}

class Fp8CacheWrite : public TargetTest {
 protected:
  // Writes `values` as K and V of each of two heads, and decodes the bytes of the caches.
  void expect_stored(const Values& values, DType dtype, const ScaleValues& k_scale = 1.0F,
                     const ScaleValues& v_scale = 1.0F) const {
    constexpr int64_t kDim = 64;
    const int64_t pages = values.size() / (16 * kDim) + 1;
    Values rows = Values::filled({pages * 16, 2, kDim}, 0);
    for (int64_t i = 0; i < values.size(); ++i) {
      rows.at(i / kDim, 0, i % kDim) = rows.at(i / kDim, 1, i % kDim) = values.data[i];
    }
    const Dims shape{pages, 16, 2, kDim};
    const auto quantised = [&](const ScaleValues& scale) {
      Values result{shape, rows.data};
      for (int64_t i = 0; i < result.size(); ++i) {
        result.data[i] =
            nearest_e4m3(static_cast<float>(rows.data[i]) / scale_of_head(scale, i / kDim % 2));
      }
      return result;
    };
    const auto as_fp8 = [](const Tensor& bytes) {
      return Tensor(bytes.data(), kFp8, bytes.shape(), bytes.strides(), bytes.device());
    };
    const auto decoded = [codes = every_code()](const TestTensor& bytes) {
      Values result = bytes.read();
      for (double& value : result.data) value = codes.at(static_cast<int>(value));
      return result;
    };
    const Values k_expected = quantised(k_scale);
    const Values v_expected = quantised(v_scale);
    const Values ones = Values::filled(shape, 1);
    Values slots = Values::filled({rows.shape[0]}, 0);
    std::iota(slots.data.begin(), slots.data.end(), 0);
    const TestTensor source(context(), dtype, rows);
    for (const Layout& layout : {Layout{}, kTokensInnermost, kScattered}) {
      const KeysAndValues cache = place_cache(context(), ones, ones, DType::kU8, {.k = layout});
      SmallInputs inputs(context(), {});
      cache_write(context(), source, source, as_fp8(cache.k), as_fp8(cache.v),
                  inputs.indices(slots), {inputs.scale(k_scale), inputs.scale(v_scale)});
      EXPECT_TRUE(identical(decoded(cache.k), k_expected)) << "K from " << dtype;
      EXPECT_TRUE(identical(decoded(cache.v), v_expected)) << "V from " << dtype;
    }
  }
};
TRINE_ON_ALL_TARGETS(Fp8CacheWrite);

TEST_P(Fp8CacheWrite, EveryCodeRoundTrips) {
  for (const DType dtype : kFloatTypes) expect_stored(every_code(), dtype);
}

TEST_P(Fp8CacheWrite, RoundsToNearestWithTiesToEvenAndSaturates) {
  expect_stored(hard_values(), DType::kF32);
  for (const DType dtype : {DType::kF16, DType::kBF16}) {
    expect_stored(every_value_of(dtype), dtype, 1.0F, 0.37F);
  }
}

// A product with the rounded reciprocal of these scales falls on the wrong side of some ties.
TEST_P(Fp8CacheWrite, DividesByAScaleOfEachKind) {
  expect_stored(hard_values(7), DType::kF32, 7.0F, Values::filled({}, 7));
  expect_stored(hard_values(41), DType::kF32, Values::list({41, 0.25}), Values::list({3, 41}));
}

std::vector<AttentionCase> fp8_cases() {
  std::vector<AttentionCase> cases;
  for (const DType dtype : kFloatTypes) {
    const Types types{dtype, kFp8};
    const auto add = [&](const std::string& name, int64_t dim, const Settings& settings,
                         const Layouts& layouts = {}) {
      cases.push_back({"decode_" + name, decode(4, 2, dim), types, settings, layouts});
      cases.push_back({"mixed_" + name, mixed(4, 2, dim), types, settings, layouts});
    };
    const Settings per_head = with_scales({}, types, 2);
    add("no_scales", 64, {});
    add("number_scales", 64, {.k_scale = 0.02F, .v_scale = 0.009F});
    add("scalar_scales", 64,
        {.k_scale = Values::filled({}, 0.375), .v_scale = Values::filled({}, 0.046875)});
    add("subnormal_codes", 64, {.k_scale = 100.0F, .v_scale = 150.0F});
    add("all_options", 64, with_scales(all_options(4, 50), types, 2));
    add("negative_scale", 32, with_scales({.scale = -0.2F}, types, 2));
    for (const int64_t dim : {8, 24, 46, 128}) add(concat("dim", dim), dim, per_head);
    if (dtype == DType::kBF16) {
      for (const auto& [name, layouts] : all_layouts()) add(name, 32, per_head, layouts);
    }
  }
  cases.push_back({"mixed", mixed(4, 2, 64), {DType::kBF16, kFp8, DType::kF32}});
  return cases;
}

using Fp8AttentionCases = AttentionCaseTest;
TRINE_CASES_ON_ALL_TARGETS(Fp8AttentionCases, fp8_cases());

TEST_P(Fp8AttentionCases, MatchReference) { EXPECT_TRUE(matches_reference()); }

class Fp8Attention : public TargetTest {
 protected:
  testing::AssertionResult solves(const PagedProblem& problem, DType dtype) const {
    const Types types{dtype, kFp8};
    return attention_near(AttentionCall(context(), problem, types).run_with_lse(),
                          problem.reference(), target(), types);
  }

  // A split decode, a few queries and a prefill.
  const Geometry geometry_{.lengths = {900, 100, 200}, .queries = {1, 3, 70}, .heads = 3};
};
TRINE_ON_ALL_TARGETS(Fp8Attention);

// Each sequence has one key, so its output is V and its LSE is the score.
TEST_P(Fp8Attention, ReadsEveryFiniteCode) {
  Values codes = every_code();
  std::erase_if(codes.data, [](double value) { return std::isnan(value); });
  for (const DType dtype : kFloatTypes) {
    PagedProblem problem =
        PagedProblem::probe({.lengths = std::vector<int64_t>(codes.size(), 1), .page_size = 1},
                            [](int64_t, int64_t) { return 0.0; }, {.scale = 1.0F});
    for (int64_t seq = 0; seq < codes.size(); ++seq) {
      problem.q.at(seq, 0, seq % 64) = 1;
      for (Values* cache : {&problem.k, &problem.v}) {
        std::fill_n(&cache->data[problem.locate(seq, 0, 0)], 64, codes.data[seq]);
      }
    }
    EXPECT_TRUE(solves(problem, dtype)) << dtype;
  }
}

TEST_P(Fp8Attention, NanCodeInASeenKeyOrValueGivesNan) {
  for (const DType dtype : kFloatTypes) {
    for (const auto cache : {&PagedProblem::k, &PagedProblem::v}) {
      PagedProblem problem = PagedProblem::random(geometry_, {dtype, kFp8});
      for (const int64_t seq : {0, 2}) (problem.*cache).data[problem.locate(seq, 50, 0) + 9] = kNan;
      EXPECT_TRUE(solves(problem, dtype)) << dtype << (cache == &PagedProblem::k ? ", K" : ", V");
    }
  }
}

TEST_P(Fp8Attention, Bf16KeepsItsRange) {
  const PagedProblem plain = PagedProblem::random(geometry_, {DType::kBF16, kFp8});
  for (const float factor : {0x1p-60F, 0x1p-20F, 0x1p20F, 0x1p60F}) {
    PagedProblem problem = plain;
    for (double& value : problem.q.data) value *= factor;
    problem.settings = {.scale = 0.125F / factor};
    EXPECT_TRUE(solves(problem, DType::kBF16)) << "q times " << factor;
    problem.settings = {.k_scale = 1 / factor, .v_scale = factor};
    EXPECT_TRUE(solves(problem, DType::kBF16)) << "q and V times " << factor;
  }
}

TEST_P(Fp8Attention, HugeAndTinyRowsOfBf16SideBySide) {
  PagedProblem problem = PagedProblem::random(geometry_, {DType::kBF16, kFp8});
  const double factors[] = {0x1p18, 1, 0x1p-30, 0};
  for (int64_t i = 0; i < problem.q.size(); ++i) problem.q.data[i] *= factors[i / 64 % 4];
  EXPECT_TRUE(solves(problem, DType::kBF16));
}

}  // namespace
}  // namespace trine::test
