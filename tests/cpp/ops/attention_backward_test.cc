// Attention's backward pass on every target, in any layout and through the C interface.
// tests/python/torch/test_attention_backward.py compares it with autograd too.
#include <algorithm>
#include <array>
#include <cmath>

#include "harness/c_api.h"
#include "harness/errors.h"
#include "trine/attention.h"

namespace trine::test {
namespace {

struct Case {
  const char* name;
  DType dtype;
  int64_t dim;
  int64_t group;
  // Offsets of a packed batch, which is followed by kPadding rows.
  std::vector<double> q_starts, kv_starts;
  AttentionOptions options{};
  Layout layout{};
};

std::ostream& operator<<(std::ostream& stream, const Case& test) { return stream << test.name; }

constexpr int64_t kPadding = 3;
constexpr int64_t kKvHeads = 2;
constexpr DType kF32 = DType::kF32;

std::vector<Case> cases() {
  const AttentionOptions causal{.causal = true};
  const AttentionOptions all{.causal = true, .scale = -0.2F, .window = 70, .softcap = 2.0F};
  return {{"causal_bf16", DType::kBF16, 128, 2, {0, 140, 141}, {0, 140, 200}, causal},
          {"full_f16", DType::kF16, 64, 1, {0, 70, 70, 200}, {0, 0, 9, 140}, {}, kPadded},
          {"all_options_bf16", DType::kBF16, 72, 3, {0, 150, 190}, {0, 200, 210}, all},
          {"dim256_f16", DType::kF16, 256, 1, {0, 70}, {0, 70}, causal, {.order = {1, 0, 2}}},
          {"dim256_f32", kF32, 256, 1, {0, 40}, {0, 50}, all},
          {"dim300_bf16", DType::kBF16, 300, 1, {0, 40}, {0, 50}, causal},
          {"scattered_f32", kF32, 46, 2, {0, 100, 110}, {0, 130, 135}, causal, kScattered},
          {"reversed_bf16", DType::kBF16, 128, 1, {0, 30}, {0, 80}, {}, kReversed},
          {"no_sequences_f32", kF32, 1, 1, {0}, {0}}};
}

struct Problem {
  Values q, k, v, sinks, of_out, of_lse;
  Values out{}, lse{};
  std::array<Values, 4> gradients{};  // Of q, k, v and the sinks.
};

double dot(const double* a, const double* b, int64_t count) {
  double sum = 0;
  for (int64_t i = 0; i < count; ++i) sum += a[i] * b[i];
  return sum;
}

// The forward and backward passes of one head of one query, which sees the keys [begin, end).
void differentiate_row(const Case& test, int64_t row, int64_t head, int64_t begin, int64_t end,
                       Problem& p) {
  const int64_t kv_head = head / test.group;
  const double scale = test.options.scale.value_or(1 / std::sqrt(static_cast<float>(test.dim)));
  const double cap = test.options.softcap.value_or(0);
  const auto score = [&](int64_t key) {
    const double plain = scale * dot(&p.q.at(row, head), &p.k.at(key, kv_head), test.dim);
    return cap == 0 ? plain : cap * std::tanh(plain / cap);
  };
  double sum = std::exp(p.sinks.at(head));
  for (int64_t key = begin; key < end; ++key) sum += std::exp(score(key));
  p.lse.at(row, head) = std::log(sum);
  for (int64_t key = begin; key < end; ++key) {
    const double weight = std::exp(score(key)) / sum;
    for (int64_t i = 0; i < test.dim; ++i)
      p.out.at(row, head, i) += weight * p.v.at(key, kv_head, i);
  }

  auto& [of_q, of_k, of_v, of_sinks] = p.gradients;
  const double* of_out = &p.of_out.at(row, head);
  const double of_sum =
      (p.of_lse.at(row, head) - dot(of_out, &p.out.at(row, head), test.dim)) / sum;
  of_sinks.at(head) += of_sum * std::exp(p.sinks.at(head));
  for (int64_t key = begin; key < end; ++key) {
    const double capped = score(key);
    const double power = std::exp(capped);
    const double of_power = dot(of_out, &p.v.at(key, kv_head), test.dim) / sum + of_sum;
    const double of_dot = of_power * power * scale * (cap == 0 ? 1 : 1 - std::pow(capped / cap, 2));
    for (int64_t i = 0; i < test.dim; ++i) {
      of_q.at(row, head, i) += of_dot * p.k.at(key, kv_head, i);
      of_k.at(key, kv_head, i) += of_dot * p.q.at(row, head, i);
      of_v.at(key, kv_head, i) += power / sum * of_out[i];
    }
  }
}

Problem make_problem(const Case& test) {
  const auto at = [](const std::vector<double>& starts, size_t seq) {
    return static_cast<int64_t>(starts[seq]);
  };
  const size_t seqs = test.q_starts.size() - 1;
  const int64_t heads = kKvHeads * test.group;
  const Dims queries{at(test.q_starts, seqs) + kPadding, heads, test.dim};
  const Dims keys{at(test.kv_starts, seqs) + kPadding, kKvHeads, test.dim};
  Random random;
  Problem p{random.normal(queries, test.dtype), random.normal(keys, test.dtype),
            random.normal(keys, test.dtype),    random.normal({heads}, kF32),
            random.normal(queries, test.dtype), random.normal({queries[0], heads}, kF32)};
  for (Values* values : {&p.q, &p.k, &p.v, &p.of_out, &p.of_lse}) {
    std::fill(&values->at(values->shape[0] - kPadding), values->data.data() + values->size(), kNan);
  }
  p.out = Values::filled(queries, 0);
  p.lse = Values::filled(p.of_lse.shape, -kInf);
  p.gradients = {p.out, Values::filled(keys, 0), Values::filled(keys, 0),
                 Values::filled({heads}, 0)};
  for (size_t seq = 0; seq < seqs; ++seq) {
    const int64_t last_row = at(test.q_starts, seq + 1) - 1;
    for (int64_t row = at(test.q_starts, seq); row <= last_row; ++row) {
      const int64_t end = at(test.kv_starts, seq + 1) - (test.options.causal ? last_row - row : 0);
      const int64_t begin =
          std::max(at(test.kv_starts, seq), end - test.options.window.value_or(end));
      for (int64_t head = 0; head < heads; ++head)
        differentiate_row(test, row, head, begin, end, p);
    }
  }
  return p;
}

void expect_gradients(const std::array<TestTensor, 4>& actual, const Problem& problem,
                      DType dtype) {
  // O is rounded to the dtype, and on a GPU so are P and dS.
  for (size_t i = 0; i < actual.size(); ++i) {
    EXPECT_TRUE(near(actual[i].read(), problem.gradients[i], 1e-5 + 3 * roundoff(dtype))) << i;
  }
}

std::array<TestTensor, 4> outputs(const Context& context, const Case& test, const Problem& p) {
  const auto like = [&](const Values& values) {
    return TestTensor(context, test.dtype, values.shape, test.layout);
  };
  return {like(p.q), like(p.k), like(p.v), TestTensor(context, kF32, p.sinks.shape, kScattered)};
}

std::array<TestTensor, 4> run_backward(const Context& context, const Case& test, const Problem& p) {
  const auto input = [&](const Values& values) {
    return TestTensor(context, test.dtype, values, test.layout);
  };
  const TestTensor q = input(p.q);
  const TestTensor lse(context, kF32, p.lse, kScattered);
  const TestTensor of_lse(context, kF32, p.of_lse);
  const TestTensor sinks(context, kF32, p.sinks);
  const TestTensor q_starts(context, DType::kI32, Values::list(test.q_starts));
  const TestTensor kv_starts(context, DType::kI64, Values::list(test.kv_starts));
  AttentionOptions options = test.options;
  options.lse = lse;
  options.sinks = sinks;
  options.q_starts = q_starts;
  options.kv_starts = kv_starts;
  std::array<TestTensor, 4> results = outputs(context, test, p);
  const std::array<TestTensor, 4> others{input(p.k), input(p.v), input(p.out), input(p.of_out)};
  with_scratch(context, attention_backward_scratch(context, q), [&](Scratch scratch) {
    attention_backward(context, q, others[0], others[1], others[2],
                       {others[3], results[0], results[1], results[2], of_lse, results[3]}, scratch,
                       options);
  });
  return results;
}

class AttentionBackwardCases : public CaseTest<Case> {};
TRINE_CASES_ON_ALL_TARGETS(AttentionBackwardCases, cases());

TEST_P(AttentionBackwardCases, MatchReference) {
  const Problem& problem = shared(make_problem);
  expect_gradients(run_backward(context(), test_case(), problem), problem, test_case().dtype);
}

class AttentionBackward : public TargetTest {};
TRINE_ON_ALL_TARGETS(AttentionBackward);

TEST_P(AttentionBackward, RepeatsItsBits) {
  const Case test{"", kF32, 32, 2, {0, 300}, {0, 300}, {.causal = true}};
  static const Problem kProblem = make_problem(test);
  EXPECT_TRUE(repeats([&](const Context& on) {
    std::vector<double> all;
    for (const TestTensor& result : run_backward(on, test, kProblem)) {
      const Values values = result.read();
      all.insert(all.end(), values.data.begin(), values.data.end());
    }
    return Values::list(all);
  }));
}

class AttentionBackwardErrors : public ErrorTest {};
TRINE_ON_TARGETS(AttentionBackwardErrors, each_device());

TEST_P(AttentionBackwardErrors, NameTheArgument) {
  const auto rows = [&] { return make({1, 4, 2, 8}); };
  const Tensor input = rows();
  const Scratch memory = scratch(attention_backward_scratch(context(), input));
  const AttentionOptions options{.lse = make({1, 4, 2})};
  const AttentionGradients good{input, rows(), rows(), rows()};
  const auto refuses = [&](auto change, std::string_view text, Error::Kind kind) {
    AttentionGradients gradients = good;
    AttentionOptions changed = options;
    Scratch given = memory;
    change(gradients, changed, given);
    return throws(
        [&] {
          attention_backward(context(), input, input, input, input, gradients, given, changed);
        },
        {"attention_backward", text}, kind);
  };
  constexpr auto kValue = Error::Kind::kValue;
  EXPECT_TRUE(refuses([](auto&, auto& o, auto&) { o.lse.reset(); }, "lse is required", kValue));
  EXPECT_TRUE(refuses([](auto&, auto&, auto& s) { s = {}; }, "scratch", kValue));
  EXPECT_TRUE(refuses([](auto& g, auto&, auto&) { g.q = g.out; }, "gradient of q", kValue));
  EXPECT_TRUE(refuses([](auto& g, auto&, auto&) { g.v = g.k; }, "gradient of v", kValue));
  EXPECT_TRUE(refuses([&](auto& g, auto&, auto&) { g.k = make({1, 4, 1, 8}); }, "of k", kValue));
  EXPECT_TRUE(refuses([&](auto& g, auto&, auto&) { g.out = make({4, 2, 8}); }, "of out", kValue));
  EXPECT_TRUE(refuses([&](auto& g, auto&, auto&) { g.sinks = make({2}); }, "no sinks", kValue));
  EXPECT_TRUE(refuses([&](auto& g, auto&, auto&) { g.lse = make({1, 4, 2}, DType::kF16); },
                      "gradient of lse", kType));
}

class CAttentionBackward : public CApiTest {};
TRINE_ON_TARGETS(CAttentionBackward, each_device());

TEST_P(CAttentionBackward, MatchesReference) {
  const Case test{"", kF32, 16, 2, {0, 9, 20}, {0, 12, 23}, {.causal = true, .window = 5}};
  const Problem problem = make_problem(test);
  auto forward = blank<trine_attention_args>();
  forward.q = input(problem.q);
  forward.k = input(problem.k);
  forward.v = input(problem.v);
  forward.out = input(problem.out);
  forward.lse = input(problem.lse);
  forward.sinks = input(problem.sinks);
  forward.q_starts = input(Values::list(test.q_starts), DType::kI32);
  forward.kv_starts = input(Values::list(test.kv_starts), DType::kI32);
  forward.causal = 1;
  forward.window = 5;
  const std::array<TestTensor, 4> results = outputs(context(), test, problem);
  auto args = blank<trine_attention_backward_args>();
  args.out_gradient = input(problem.of_out);
  args.lse_gradient = input(problem.of_lse);
  args.q_gradient = c(results[0]);
  args.k_gradient = c(results[1]);
  args.v_gradient = c(results[2]);
  args.sinks_gradient = c(results[3]);
  EXPECT_TRUE(fails(trine_attention_backward(c_context, &args), "forward must not be null"));
  args.forward = &forward;
  ASSERT_TRUE(run(trine_attention_backward, trine_attention_backward_scratch, args));
  expect_gradients(results, problem, kF32);
}

}  // namespace
}  // namespace trine::test
