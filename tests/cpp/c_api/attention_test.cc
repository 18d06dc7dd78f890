#include <cmath>

#include "harness/attention_cases.h"
#include "harness/c_api.h"

namespace trine::test {
namespace {

const Types kF32{DType::kF32};

class CAttention : public CApiTest {
 protected:
  const trine_tensor* indices(const std::optional<Values>& values) {
    return values ? input(*values, DType::kI32) : nullptr;
  }

  // Adds what the two ops share, and runs one.
  template <class Args, class Problem>
  Attended attend(auto op, auto query, Args args, const Problem& problem, const Types& types) {
    const Settings& settings = problem.settings;
    const TestTensor out(context(), types.out, out_shape(problem));
    const TestTensor lse(context(), DType::kF32, without_last_axis(problem.q.shape));
    args.q = input(problem.q, types.q);
    args.out = c(out);
    args.lse = c(lse);
    args.q_starts = indices(problem.q_starts);
    if (settings.sinks) args.sinks = input(*settings.sinks);
    if (settings.scale) args.scale = &*settings.scale;
    args.window = settings.window.value_or(0);
    const WindowSize window = settings.window_size.value_or(WindowSize{});
    const int64_t sides[] = {window.back, window.ahead};
    if (settings.window_size) args.window_size = sides;
    if (settings.alibi_slopes) args.alibi_slopes = input(*settings.alibi_slopes);
    args.softcap = settings.softcap.value_or(0);
    args.batch_invariant = settings.batch_invariant;
    EXPECT_TRUE(run(op, query, args));
    return {out.read(), lse.read()};
  }

  void set_scale(const ScaleValues& scale, float& number, const trine_tensor*& tensor) {
    if (const auto* values = std::get_if<Values>(&scale)) {
      tensor = input(*values);
    } else if (std::get<float>(scale) != 1) {
      number = std::get<float>(scale);
    }
  }

  Attended paged(const PagedProblem& problem, const Types& types = kF32) {
    auto args = blank<trine_paged_attention_args>();
    args.k_cache = input(problem.k, types.cache);
    args.v_cache = input(problem.v, types.cache);
    args.page_table = indices(problem.page_table);
    args.seq_lens = indices(problem.seq_lens);
    args.tree = indices(problem.settings.tree);
    args.non_causal = !problem.settings.causal;
    set_scale(problem.settings.k_scale, args.k_scale, args.k_scales);
    set_scale(problem.settings.v_scale, args.v_scale, args.v_scales);
    return attend(trine_paged_attention, trine_paged_attention_scratch, args, problem, types);
  }

  Attended unpaged(const UnpagedProblem& problem) {
    auto args = blank<trine_attention_args>();
    const auto keys = [&](const Values& values) {
      const Dims& shape = values.shape;  // A packed problem's has a batch of one.
      return input(problem.kv_starts ? Values{{shape[1], shape[2], shape[3]}, values.data}
                                     : values);
    };
    args.k = keys(problem.k);
    args.v = keys(problem.v);
    args.kv_starts = indices(problem.kv_starts);
    args.causal = problem.settings.causal;
    return attend(trine_attention, trine_attention_scratch, args, problem, kF32);
  }
};
TRINE_ON_TARGETS(CAttention, each_device());

TEST_P(CAttention, EveryOptionReachesBothOps) {
  const Settings all[] = {{},
                          {.causal = false},
                          {.scale = 0.3F, .batch_invariant = true},
                          {.scale = 0.0F},
                          {.window_size = WindowSize{9, 3}},
                          all_options(4, 5)};
  for (const Settings& settings : all) {
    SCOPED_TRACE(&settings - all);
    const auto problem = PagedProblem::random(uniform(2, 7, 40, 4, 2, 32), kF32, settings);
    const Attended expected = problem.reference();
    EXPECT_TRUE(attention_near(paged(problem), expected, target(), kF32));
    EXPECT_TRUE(attention_near(unpaged(problem.packed()), expected, target(), kF32));
    const UnpagedProblem batch = problem.batched();
    EXPECT_TRUE(attention_near(unpaged(batch), reference(batch), target(), kF32));
  }
}

TEST_P(CAttention, TakesTheVariants) {
  Geometry geometry = uniform(2, 7, 40, 4, 2, 32);
  geometry.value_dim = 300;
  const Settings biased{
      .causal = false, .window_size = WindowSize{9, 3}, .alibi_slopes = head_slopes(4)};
  auto problem = PagedProblem::random(geometry, kF32, biased);
  EXPECT_TRUE(attention_near(paged(problem), problem.reference(), target(), kF32));
  EXPECT_TRUE(attention_near(unpaged(problem.packed()), problem.reference(), target(), kF32));
  Random random;
  problem = PagedProblem::random(geometry, kF32, {.tree = random_tree(random, geometry)});
  EXPECT_TRUE(attention_near(paged(problem), problem.reference(), target(), kF32));
}

TEST_P(CAttention, AnFp8CacheTakesNumbersOrTensorsAsScales) {
  const Types types{DType::kF16, kFp8};
  for (const Settings& settings : {Settings{.k_scale = 0.5F, .v_scale = head_scales(2, 0.25)},
                                   Settings{.k_scale = head_scales(2, 0.25), .v_scale = 0.5F}}) {
    const auto problem = PagedProblem::random(decode(4, 2, 64), types, settings);
    EXPECT_TRUE(attention_near(paged(problem, types), problem.reference(), target(), types));
  }
}

TEST_P(CAttention, CacheWriteScalesAndReportsABadSlot) {
  const TestTensor k_cache(context(), kFp8, Dims{2, 1, 1, 1});
  const TestTensor v_cache(context(), kFp8, Dims{2, 1, 1, 1});
  auto args = blank<trine_cache_write_args>();
  args.k = input(Values::filled({2, 1, 1}, 3));
  args.v = input(Values::filled({2, 1, 1}, 5));
  args.padded = 1;
  args.k_cache = c(k_cache);
  args.v_cache = c(v_cache);
  args.slots = input(Values::list({1}), DType::kI64);
  args.k_scale = 2;
  args.v_scales = input(Values::list({4}));
  ASSERT_TRUE(ok(trine_cache_write(c_context, &args)));
  EXPECT_TRUE(identical(k_cache.read(), {{2, 1, 1, 1}, {kNan, 1.5}}));
  EXPECT_TRUE(identical(v_cache.read(), {{2, 1, 1, 1}, {kNan, 1.25}}));

  args.slots = indices(Values::list({2}));
  const trine_status status = trine_cache_write(c_context, &args);
  EXPECT_TRUE(fails(on_gpu() ? trine_context_check(c_context) : status, "slot"));
  args.v_scale = 4;
  EXPECT_TRUE(fails(trine_cache_write(c_context, &args), "give v_scale or v_scales, got both"));
}

TEST_P(CAttention, MergeWeighsPartsByTheirSums) {
  const TestTensor out(context(), DType::kF32, Dims{1, 2});
  const TestTensor lse(context(), DType::kF32, Dims{1});
  const trine_tensor* outs[] = {input({{1, 2}, {4, 0}}), input({{1, 2}, {0, 8}})};
  const trine_tensor* lses[] = {input(Values::list({0})), input(Values::list({std::log(3)}))};
  const trine_merge_attention_args args{sizeof(args), outs, lses, 2, c(out), c(lse)};
  ASSERT_TRUE(ok(trine_merge_attention(c_context, &args)));
  EXPECT_TRUE(near(out.read(), {{1, 2}, {1, 6}}, tolerance(DType::kF32)));
  EXPECT_TRUE(lse_near(lse.read(), Values::list({std::log(4)})));
  lses[1] = nullptr;
  EXPECT_TRUE(fails(trine_merge_attention(c_context, &args), "lses[1] must not be null"));
}

}  // namespace
}  // namespace trine::test
