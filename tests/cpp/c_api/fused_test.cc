#include <algorithm>
#include <cmath>

#include "harness/c_api.h"

namespace trine::test {
namespace {

const double kBound = tolerance(DType::kF32);

class CFused : public CApiTest {
 protected:
  static trine_expr_args node(trine_op op, const trine_expr* a = nullptr,
                              const trine_expr* b = nullptr) {
    auto args = blank<trine_expr_args>();
    args.op = op;
    args.a = a;
    args.b = b;
    return args;
  }

  const trine_expr* make(const trine_expr_args& args) {
    trine_expr* expr = nullptr;
    EXPECT_TRUE(ok(trine_expr_create(&args, &expr)));
    return exprs_.emplace_back(expr, trine_expr_destroy).get();
  }

  const trine_expr* argument(int index) {
    trine_expr_args args = node(TRINE_OP_ARGUMENT);
    args.argument = index;
    return make(args);
  }

  // A call with no outputs yet. The expressions are destroyed, which a formula must survive.
  trine_fused_run_args call(const std::vector<const trine_expr*>& results,
                            const std::vector<const trine_tensor*>& arguments) {
    arguments_ = arguments;
    const trine_fused_args args{sizeof(args), "mine", arguments.size(), results.data(),
                                results.size()};
    trine_fused* fused = nullptr;
    EXPECT_TRUE(ok(trine_fused_create(&args, &fused)));
    fused_.reset(fused);
    exprs_.clear();
    auto run_args = blank<trine_fused_run_args>();
    run_args.fused = fused;
    run_args.arguments = arguments_.data();
    run_args.argument_count = arguments_.size();
    return run_args;
  }

  // Into outputs of the shapes that the formula names.
  std::vector<Values> evaluate(trine_fused_run_args args, size_t count) {
    std::vector<TestTensor> outputs;
    std::vector<const trine_tensor*> views;
    for (size_t i = 0; i < count; ++i) {
      auto form = blank<trine_fused_result>();
      EXPECT_TRUE(ok(trine_fused_get_result(&args, i, &form)));
      const Dims shape(std::span(form.shape, form.rank));
      views.push_back(c(outputs.emplace_back(context(), DType::kF32, shape)));
    }
    args.outputs = views.data();
    args.output_count = count;
    EXPECT_TRUE(run(trine_fused_run, trine_fused_run_scratch, args));
    std::vector<Values> values;
    for (const TestTensor& output : outputs) values.push_back(output.read());
    return values;
  }

 private:
  std::vector<Owned<trine_expr>> exprs_;
  Owned<trine_fused> fused_{nullptr, trine_fused_destroy};
  std::vector<const trine_tensor*> arguments_;
};
TRINE_ON_TARGETS(CFused, each_device());

// In the order of trine_op, from TRINE_OP_NEG.
std::vector<double> elementwise_results(double a, double b) {
  const auto truth = [](bool is) { return is ? 1.0 : 0.0; };
  return {-a,
          std::abs(a),
          std::exp(a),
          std::log(a),
          std::sqrt(a),
          1 / std::sqrt(a),
          std::tanh(a),
          1 / (1 + std::exp(-a)),
          std::erf(a),
          a + b,
          a - b,
          a * b,
          a / b,
          std::pow(a, b),
          std::max(a, b),
          std::min(a, b),
          truth(a < b),
          truth(a <= b),
          truth(a > b),
          truth(a >= b),
          truth(a == b),
          truth(a != b)};
}

TEST_P(CFused, EachElementwiseOpIsWhatItsNameSays) {
  const Values a = Values::list({0.5, 1.5, 2.5, -0.75});
  const Values b = Values::list({1.25, 1.5, 0.75, 3});
  std::vector<const trine_expr*> results;
  for (trine_op op = TRINE_OP_NEG; op <= TRINE_OP_NOT_EQUAL; ++op) {
    results.push_back(make(node(op, argument(0), op >= TRINE_OP_ADD ? argument(1) : nullptr)));
  }
  const std::vector<Values> actual = evaluate(call(results, {input(a), input(b)}), results.size());
  for (size_t op = 0; op < results.size(); ++op) {
    Values expected = a;
    for (int i = 0; i < a.size(); ++i)
      expected.at(i) = elementwise_results(a.at(i), b.at(i)).at(op);
    EXPECT_TRUE(near(actual[op], expected, kBound)) << "op " << TRINE_OP_NEG + op;
  }
}

TEST_P(CFused, RoundingLogicAndArgmax) {
  const Values a = Values::list({0, 2.5, -0.75}), b = Values::list({1, 0, -1});
  const auto each = [&](auto function) {
    return Values::list({function(a.at(0)), function(a.at(1)), function(a.at(2))});
  };
  const std::vector<Values> expected{Values::list({0, 1, -1}),
                                     Values::list({0, 2, -1}),
                                     Values::list({0, 2, -1}),
                                     Values::list({0, 3, 0}),
                                     each([](double x) { return std::expm1(x); }),
                                     each([](double x) { return std::log1p(x); }),
                                     each([](double x) { return std::sin(x); }),
                                     each([](double x) { return std::cos(x); }),
                                     Values::list({1, 0, 0}),
                                     a,
                                     Values::list({0, 0, 1}),
                                     Values::list({1, 1, 1}),
                                     Values::list({1, 1, -0.75})};
  const trine_expr* largest = make(node(TRINE_OP_ARGMAX, argument(0)));
  std::vector<const trine_expr*> results;
  for (trine_op op = TRINE_OP_SIGN; op <= TRINE_OP_CLAMP; ++op) {
    trine_expr_args args = node(op, argument(0), op >= TRINE_OP_AND ? argument(1) : nullptr);
    if (op == TRINE_OP_CLAMP) args.c = largest;
    results.push_back(make(args));
  }
  const std::vector<Values> actual = evaluate(call(results, {input(a), input(b)}), results.size());
  for (size_t op = 0; op < expected.size(); ++op)
    EXPECT_TRUE(near(actual.at(op), expected[op], kBound)) << "op " << TRINE_OP_SIGN + op;
}

TEST_P(CFused, ReductionsTakeAxes) {
  const int32_t last = -1;
  std::vector<const trine_expr*> results;
  for (const trine_op op : {TRINE_OP_SUM, TRINE_OP_MEAN, TRINE_OP_MAX, TRINE_OP_MIN}) {
    trine_expr_args args = node(op, argument(0));
    if (op != TRINE_OP_SUM) {
      args.axes = &last;
      args.axis_count = 1;
    }
    args.keepdims = op == TRINE_OP_MIN;
    results.push_back(make(args));
  }
  const std::vector<Values> actual = evaluate(call(results, {input({{2, 2}, {1, 2, 8, 4}})}), 4);
  EXPECT_TRUE(identical(actual[0], Values::filled({}, 15)));
  EXPECT_TRUE(identical(actual[1], Values::list({1.5, 6})));
  EXPECT_TRUE(identical(actual[2], Values::list({2, 8})));
  EXPECT_TRUE(identical(actual[3], {{2, 1}, {1, 4}}));
}

TEST_P(CFused, NumbersConstantsAndCasts) {
  trine_expr_args constant = node(TRINE_OP_CONSTANT);
  constant.constant = 257;
  trine_expr_args choice = node(TRINE_OP_WHERE, argument(0), argument(1));
  choice.c = make(constant);
  trine_expr_args cast = node(TRINE_OP_ASTYPE, make(choice));
  cast.dtype = TRINE_DTYPE_BF16;
  trine_fused_run_args args = call({make(cast)}, {input(Values::list({1, 0})), nullptr});

  auto form = blank<trine_fused_result>();
  EXPECT_TRUE(fails(trine_fused_get_result(&args, 0, &form), "arguments[1] must not be null"));
  const float numbers[] = {0, 7};
  args.numbers = numbers;
  ASSERT_TRUE(ok(trine_fused_get_result(&args, 0, &form)));
  EXPECT_EQ(form.dtype, TRINE_DTYPE_BF16);
  EXPECT_TRUE(identical(evaluate(args, 1)[0], Values::list({7, 256})));
  EXPECT_TRUE(fails(trine_fused_get_result(&args, 1, &form), "below the 1 results, got 1"));
  args.argument_count = 1;
  EXPECT_TRUE(fails(trine_fused_get_result(&args, 0, &form), "mine: takes 2 arguments, got 1"));
}

TEST_P(CFused, ExplainCutsItsTextToFit) {
  const auto args = call({make(node(TRINE_OP_EXP, argument(0)))}, {input(Values::list({1}))});
  size_t length = 0;
  ASSERT_TRUE(ok(trine_fused_explain(c_context, &args, nullptr, 0, &length)));
  std::string text(length + 2, '#');
  ASSERT_TRUE(ok(trine_fused_explain(c_context, &args, text.data(), 18, &length)));
  EXPECT_EQ(text.substr(0, 19), std::string("1 kernel for mine\0#", 19));
  ASSERT_TRUE(ok(trine_fused_explain(c_context, &args, text.data(), text.size(), &length)));
  EXPECT_EQ(text.find('\0'), length);
}

TEST_P(CFused, BadNodesAreRefused) {
  const trine_expr* x = argument(0);
  const auto create = [](const trine_expr_args& args) {
    trine_expr* expr = nullptr;
    return trine_expr_create(&args, &expr);
  };
  EXPECT_TRUE(fails(create(node(0)), "trine_expr_create: op must be a trine_op from 1 to 44"));
  EXPECT_TRUE(fails(create(node(45)), "got 45"));
  EXPECT_TRUE(fails(create(node(TRINE_OP_EXP)), "a must not be null"));
  EXPECT_TRUE(fails(create(node(TRINE_OP_ADD, x)), "b must not be null"));
  EXPECT_TRUE(fails(create(node(TRINE_OP_WHERE, x, x)), "c must not be null"));
  EXPECT_TRUE(fails(create(node(TRINE_OP_MAX, x, x)), "b must be zero, as op 6 does not use it"));
  EXPECT_TRUE(fails(create(node(TRINE_OP_ASTYPE, x)), "dtype must be", TRINE_ERROR_TYPE));

  const trine_expr* results[] = {x, nullptr};
  trine_fused_args args{sizeof(args), nullptr, 0, results, 1};
  trine_fused* fused = nullptr;
  EXPECT_TRUE(fails(trine_fused_create(&args, &fused), "fused: uses argument 0 but takes 0"));
  args.result_count = 2;
  EXPECT_TRUE(fails(trine_fused_create(&args, &fused), "results[1] must not be null"));
  args.argument_count = (size_t{1} << 32) + 1;
  EXPECT_TRUE(fails(trine_fused_create(&args, &fused), "argument_count must be at most 64"));
}

TEST_P(CFused, TanhL1) {
  const TestTensor y(context(), DType::kF32, Dims{2});
  const TestTensor diff(context(), DType::kF32, Dims{2});
  const TestTensor loss(context(), DType::kF32, Dims{});
  const trine_tanh_l1_args args{sizeof(args),
                                input(Values::list({0, 1})),
                                input(Values::list({2, 0})),
                                c(y),
                                c(diff),
                                c(loss),
                                nullptr,
                                0};
  ASSERT_TRUE(run(trine_tanh_l1, trine_tanh_l1_scratch, args));
  EXPECT_TRUE(near(y.read(), Values::list({0, std::tanh(1)}), kBound));
  EXPECT_TRUE(near(diff.read(), Values::list({-2, std::tanh(1)}), kBound));
  EXPECT_TRUE(near(loss.read(), Values::filled({}, 2 + std::tanh(1)), kBound));
}

TEST_P(CFused, LsganTellsALabelOfZeroFromTheDefault) {
  const TestTensor out(context(), DType::kF32, Dims{4, 2});
  auto args = blank<trine_lsgan_args>();
  args.a = input(Values::list({3, 4}));
  args.b = input(Values::list({5, 6}));
  args.g = input(Values::filled({}, 4));
  args.sq_a = c(out.select(0, 0));
  args.sq_b = c(out.select(0, 1));
  args.grad_a = c(out.select(0, 2));
  args.grad_b = c(out.select(0, 3));
  ASSERT_TRUE(run(trine_lsgan, trine_lsgan_scratch, args));
  EXPECT_TRUE(near(out.read(), {{4, 2}, {4, 9, 16, 25, 4, 6, 8, 10}}, kBound));
  const float zero = 0;
  args.label = &zero;
  ASSERT_TRUE(run(trine_lsgan, trine_lsgan_scratch, args));
  EXPECT_TRUE(near(out.read(), {{4, 2}, {9, 16, 25, 36, 6, 8, 10, 12}}, kBound));
}

}  // namespace
}  // namespace trine::test
