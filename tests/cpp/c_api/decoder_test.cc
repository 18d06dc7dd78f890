// The decoder's ops through the C interface, on values whose results are known exactly.
#include <numbers>

#include "harness/c_api.h"

namespace trine::test {
namespace {

using CDecoder = CApiTest;
TRINE_ON_TARGETS(CDecoder, each_device());

TEST_P(CDecoder, LooksUpRows) {
  const TestTensor out(context(), DType::kBF16, Dims{3, 2});
  auto args = blank<trine_embedding_args>();
  args.ids = input(Values::list({1, 1, 0}), DType::kI64);
  args.out = c(out);
  EXPECT_TRUE(fails(trine_embedding(c_context, &args), "give one of ternary_weight"));
  args.dense_weight = input({{2, 2}, {1, 2, 3, 4}});
  ASSERT_TRUE(ok(trine_embedding(c_context, &args)));
  EXPECT_TRUE(identical(out.read(), {{3, 2}, {3, 4, 3, 4, 1, 2}}));
}

TEST_P(CDecoder, AddsAndNormalisesInPlace) {
  const TestTensor x(context(), DType::kF32, Values::list({1, -5, 0, 3}), kScattered);
  const TestTensor residual(context(), DType::kF16, Values::list({3, 1, 4, 1}));
  auto args = blank<trine_rms_norm_args>();
  args.x = args.out = c(x);
  args.weight = input(Values::list({1, 2, 3, 4}));
  args.residual = c(residual);
  EXPECT_TRUE(fails(trine_rms_norm(c_context, &args), "a residual and its sum go together"));
  args.sum = args.residual;
  const float eps = 48;
  args.eps = &eps;
  ASSERT_TRUE(ok(trine_rms_norm(c_context, &args)));
  EXPECT_TRUE(identical(residual.read(), Values::list({4, -4, 4, 4})));
  EXPECT_TRUE(near(x.read(), Values::list({0.5, -1, 1.5, 2}), 1e-6));
}

TEST_P(CDecoder, RotatesEitherPairing) {
  for (const int32_t interleaved : {0, 1}) {
    const TestTensor q(context(), DType::kF32, Values{{1, 1, 5}, {1, 2, 3, 4, 5}}, kReversed);
    const TestTensor k(context(), DType::kF32, Values{{1, 1, 4}, {1, 2, 3, 4}});
    auto args = blank<trine_rope_args>();
    args.q = c(q);
    args.k = c(k);
    args.positions = input(Values::list({2}), DType::kI32);
    args.frequencies = input(Values::list({std::numbers::pi_v<float> / 4, 0}));
    args.interleaved = interleaved;
    ASSERT_TRUE(ok(trine_rope(c_context, &args)));
    std::vector<double> turned =
        interleaved != 0 ? std::vector<double>{-2, 1, 3, 4} : std::vector<double>{-3, 2, 1, 4};
    EXPECT_TRUE(near(k.read(), {{1, 1, 4}, turned}, 1e-6));
    turned.push_back(5);
    EXPECT_TRUE(near(q.read(), {{1, 1, 5}, turned}, 1e-6));
  }
}

TEST_P(CDecoder, SamplesWithNumbersOrTensors) {
  const TestTensor tokens(context(), DType::kI32, Dims{2});
  auto args = blank<trine_sample_args>();
  args.logits = input({{2, 3}, {0, 1, 0, 0, kNan, 0}});
  args.tokens = c(tokens);
  ASSERT_TRUE(run(trine_sample, trine_sample_scratch, args));
  EXPECT_TRUE(identical(tokens.read(), Values::list({1, -1})));
  args.logits = input({{2, 3}, {0, 1, 0, 0, 0, 1}});
  args.temperature = 100;
  args.top_ks = input(Values::list({1, 0}), DType::kI32);
  args.min_ps = input(Values::list({0, 7}));
  ASSERT_TRUE(run(trine_sample, trine_sample_scratch, args));
  EXPECT_TRUE(identical(tokens.read(), Values::list({1, 2})));
  args.top_k = 2;
  EXPECT_TRUE(fails(trine_sample(c_context, &args), "give top_ks or the number"));
}

}  // namespace
}  // namespace trine::test
