// The outputs that the reference kernels gave on an H100.

#include "harness/golden.h"
#include "harness/attention_call.h"
#include "harness/ternary.h"
#include "trine/attention.h"

namespace trine::test {
namespace {

// The file has [pages, kv_heads, dim, page_size].
Values golden_cache(const std::string& name) {
  return values_of(stored(name).permute({0, 3, 1, 2}));
}

using Golden = TargetTest;
TRINE_ON_ALL_TARGETS(Golden);

TEST_P(Golden, CacheWrite) {
  const Values k_cache = golden_cache("paged.k_cache");
  const Values zeros = Values::filled(k_cache.shape, 0);
  const KeysAndValues cache =
      place_cache(context(), zeros, zeros, DType::kF32, {.k = kTokensInnermost});
  const TestTensor k(context(), DType::kF32, golden("paged.key"));
  const TestTensor v(context(), DType::kF32, golden("paged.value"));
  const TestTensor slots(context(), DType::kI64, golden("paged.slots"));
  cache_write(context(), k, v, cache.k, cache.v, slots);
  EXPECT_TRUE(identical(cache.k.read(), k_cache));
  EXPECT_TRUE(identical(cache.v.read(), golden_cache("paged.v_cache")));
}

TEST_P(Golden, PagedAttention) {
  const PagedProblem problem{golden("paged.q"), golden_cache("paged.k_cache"),
                             golden_cache("paged.v_cache"), golden("paged.page_table"),
                             golden("paged.seq_lens")};
  const AttentionCall call(context(), problem, {DType::kF32}, {.k = kTokensInnermost});
  EXPECT_TRUE(near(call.run(), golden("paged.out"), 1e-5));
  EXPECT_TRUE(near(problem.reference().out, golden("paged.out"), 1e-6))
      << "the tests' own reference";
}

TEST_P(Golden, CausalAttention) {
  const UnpagedProblem problem{golden("causal.q"), golden("causal.k"), golden("causal.v")};
  EXPECT_TRUE(
      near(AttentionCall(context(), problem, {DType::kF32}).run(), golden("causal.out"), 1e-5));
  EXPECT_TRUE(near(reference(problem).out, golden("causal.out"), 1e-6))
      << "the tests' own reference";
}

TEST_P(Golden, TernaryLinear) {
  const TernaryWeight weight = TernaryWeight::from_packed(
      context(), stored("bit_linear.packed"), PackedFormat::kRow2, stored("bit_linear.scale"));
  EXPECT_TRUE(
      near(run_linear(context(), golden("bit_linear.x"), weight), golden("bit_linear.out"), 1e-5));
}

}  // namespace
}  // namespace trine::test
