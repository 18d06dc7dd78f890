#include "harness/attention_call.h"

#include <algorithm>
#include <cmath>

namespace trine::test {

std::vector<NamedLayouts> all_layouts() {
  // With whole rows of channels, these strides still allow vector loads.
  const Layout reversed_rows{.reversed = 0b0011};
  return {
      {"token_major", {}},
      {"head_major", {.k = kHeadMajor, .index_type = DType::kI64}},
      {"tokens_innermost", {.k = kTokensInnermost}},
      {"k_unlike_v", {.q = kPadded, .k = kHeadMajor, .v = kPadded, .out = {}, .lse = kPadded}},
      {"v_tokens_innermost", {.v = kTokensInnermost}},
      {"interleaved_pages", {.interleave = 1}},
      {"interleaved_heads", {.interleave = 3}},
      {"interleaved_channels", {.interleave = 4}},
      {"misaligned_q", {.q = kMisaligned, .out = {}}},
      {"misaligned_cache", {.k = kMisaligned}},
      {"misaligned_out", {.out = kMisaligned, .lse = kMisaligned}},
      {"scattered", {.q = kScattered, .k = kScattered, .indices = kScattered, .lse = kScattered}},
      {"reversed_rows", {.q = reversed_rows, .k = {.reversed = 0b0111}}},
      {"reversed",
       {.q = kReversed,
        .k = kReversed,
        .index_type = DType::kI64,
        .indices = kReversed,
        .lse = kReversed}},
  };
}

KeysAndValues place_cache(const Context& context, const Values& k, const Values& v, DType dtype,
                          const Layouts& layouts) {
  if (!layouts.interleave) {
    return {TestTensor(context, dtype, k, layouts.k), TestTensor(context, dtype, v, layouts.v)};
  }
  Dims shape;
  for (int axis = 0; axis <= 4; ++axis) {
    if (axis == *layouts.interleave) shape.push_back(2);
    if (axis < 4) shape.push_back(k.shape[axis]);
  }
  const TestTensor both(context, dtype, shape);
  KeysAndValues cache{both.select(*layouts.interleave, 0), both.select(*layouts.interleave, 1)};
  cache.k.write(k);
  cache.v.write(v);
  return cache;
}

Tensor SmallInputs::place(const Values& values, DType dtype) {
  return tensors_.emplace_back(context_, dtype, values, layout_).view();
}

CacheScale SmallInputs::scale(const ScaleValues& values) {
  if (const auto* number = std::get_if<float>(&values)) return *number;
  return place(std::get<Values>(values), DType::kF32);
}

template <class Options, class Problem>
AttentionCall::AttentionCall(const Context& context, const Problem& problem, const Types& types,
                             const Layouts& layouts, Options options)
    : context_(context),
      q_(context, types.q, problem.q, layouts.q),
      cache_(place_cache(context, problem.k, problem.v, types.cache, layouts)),
      out_(context, types.out, out_shape(problem), layouts.out),
      lse_(context, DType::kF32, without_last_axis(problem.q.shape), layouts.lse),
      inputs_(context, layouts) {
  const Settings& settings = problem.settings;
  options.causal = settings.causal;
  options.scale = settings.scale;
  options.window = settings.window;
  options.window_size = settings.window_size;
  options.softcap = settings.softcap;
  options.batch_invariant = settings.batch_invariant;
  if (settings.sinks) options.sinks = inputs_.place(*settings.sinks, types.sinks);
  if (settings.alibi_slopes)
    options.alibi_slopes = inputs_.place(*settings.alibi_slopes, DType::kF32);
  if (problem.q_starts) options.q_starts = inputs_.indices(*problem.q_starts);
  options_ = options;
}

AttentionCall::AttentionCall(const Context& context, const PagedProblem& problem,
                             const Types& types, const Layouts& layouts)
    : AttentionCall(context, problem, types, layouts, PagedAttentionOptions{}) {
  page_table_ = inputs_.indices(problem.page_table);
  seq_lens_ = inputs_.indices(problem.seq_lens);
  auto& options = std::get<PagedAttentionOptions>(options_);
  if (problem.settings.tree) options.tree = inputs_.indices(*problem.settings.tree);
  options.k_scale = inputs_.scale(problem.settings.k_scale);
  options.v_scale = inputs_.scale(problem.settings.v_scale);
}

AttentionCall::AttentionCall(const Context& context, const UnpagedProblem& problem,
                             const Types& types, const Layouts& layouts)
    : AttentionCall(context, problem, types, layouts, AttentionOptions{}) {
  if (!problem.kv_starts) return;
  std::get<AttentionOptions>(options_).kv_starts = inputs_.indices(*problem.kv_starts);
  cache_ = {cache_.k.select(0, 0), cache_.v.select(0, 0)};
}

void AttentionCall::launch(PagedAttentionOptions options, const std::optional<Tensor>& lse) const {
  options.lse = lse;
  with_scratch(context_, paged_attention_scratch(context_, q_, cache_.v, options),
               [&](Scratch scratch) {
                 paged_attention(context_, q_, cache_.k, cache_.v, page_table_, seq_lens_, out_,
                                 scratch, options);
               });
}

void AttentionCall::launch(AttentionOptions options, const std::optional<Tensor>& lse) const {
  options.lse = lse;
  with_scratch(context_, attention_scratch(context_, q_, cache_.v, options), [&](Scratch scratch) {
    attention(context_, q_, cache_.k, cache_.v, out_, scratch, options);
  });
}

Values AttentionCall::run() const {
  std::visit([&](const auto& options) { launch(options, std::nullopt); }, options_);
  return out_.read();
}

Attended AttentionCall::run_with_lse() const {
  std::visit([&](const auto& options) { launch(options, lse_.view()); }, options_);
  return {out_.read(), lse_.read()};
}

testing::AssertionResult attention_near(const Values& actual, const Values& expected,
                                        const Target& target, const Types& types) {
  // Tensor cores take the softmax weights in the type of q: one more rounding.
  const bool tensor_cores = target.device.is_cuda() && target.forced != "general" &&
                            (types.cache == types.q || types.cache == kFp8);
  const double bound = tolerance(types.out) + (tensor_cores ? roundoff(types.q) : 0);
  const int rank = expected.shape.size();
  const int64_t query = expected.shape[rank - 2] * expected.shape[rank - 1];
  // The few values of a small query may all cancel to nearly 0.
  return near(actual, expected, bound, query >= 64 ? query : expected.size());
}

testing::AssertionResult attention_near(const Attended& actual, const Attended& expected,
                                        const Target& target, const Types& types) {
  const testing::AssertionResult out = attention_near(actual.out, expected.out, target, types);
  return out ? lse_near(actual.lse, expected.lse) : out;
}

testing::AssertionResult lse_near(const Values& actual, const Values& expected) {
  Values forgiven = actual;
  for (int64_t i = 0; i < std::min(actual.size(), expected.size()); ++i) {
    if (std::abs(actual.data[i] - expected.data[i]) <= tolerance(DType::kF32)) {
      forgiven.data[i] = expected.data[i];
    }
  }
  testing::AssertionResult result = near(forgiven, expected, tolerance(DType::kF32), 1);
  return result ? result : result << " in the LSE";
}

testing::AssertionResult identical(const Attended& actual, const Attended& expected) {
  if (auto result = identical(actual.out, expected.out); !result) return result;
  testing::AssertionResult result = identical(actual.lse, expected.lse);
  return result ? result : result << " in the LSE";
}

}  // namespace trine::test
