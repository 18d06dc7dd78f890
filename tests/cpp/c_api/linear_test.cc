#include "harness/c_api.h"
#include "harness/ternary.h"

namespace trine::test {
namespace {

class CLinear : public CApiTest {
 protected:
  trine_int_weight_args source() {
    auto args = blank<trine_int_weight_args>();
    args.bits = 4;
    args.codes = input(codes, DType::kI8);
    args.scales = input(scales);
    args.offsets = input(offsets);
    return args;
  }

  Owned<trine_int_weight> create(const trine_int_weight_args& args) const {
    trine_int_weight* weight = nullptr;
    EXPECT_TRUE(ok(trine_int_weight_create(c_context, &args, &weight)));
    return {weight, trine_int_weight_destroy};
  }

  void expect_holds(const trine_int_weight* weight, const Values& expected_offsets) {
    const TestTensor parts[] = {
        {cpu, DType::kI8, codes.shape}, {cpu, DType::kF32, Dims{2}}, {cpu, DType::kF32, Dims{2}}};
    trine_int_weight_export_args args{sizeof(args), c(parts[0]), c(parts[1]), c(parts[1])};
    EXPECT_TRUE(fails(trine_int_weight_export(weight, &args), "offsets must not overlap scales"));
    EXPECT_TRUE(identical(parts[1].read(), Values::filled({2}, kNan)));
    args.offsets = c(parts[2]);
    ASSERT_TRUE(ok(trine_int_weight_export(weight, &args)));
    EXPECT_TRUE(identical(parts[0].read(), codes));
    EXPECT_TRUE(identical(parts[1].read(), scales));
    EXPECT_TRUE(identical(parts[2].read(), expected_offsets));
  }

  const Context cpu;
  const Values codes{{2, 3}, {-8, 7, 1, 0, -3, 7}};
  const Values scales = Values::list({0.5, 2});
  const Values offsets = Values::list({1, -1});
};
TRINE_ON_TARGETS(CLinear, each_device());

TEST_P(CLinear, AnIntWeightGoesInAndOut) {
  trine_int_weight* copy = nullptr;
  ASSERT_TRUE(ok(trine_int_weight_to(c_context, create(source()).get(), &copy)));
  const Owned<trine_int_weight> weight(copy, trine_int_weight_destroy);
  expect_holds(copy, offsets);
  auto info = blank<trine_int_weight_info>();
  ASSERT_TRUE(ok(trine_int_weight_get_info(copy, &info)));
  EXPECT_EQ(Dims(info.shape), codes.shape);
  EXPECT_EQ(Dims(std::span(info.scale_shape, info.scale_rank)), scales.shape);
  EXPECT_EQ(std::tuple(info.bits, info.has_offsets, info.device), std::tuple(4, 1, device()));

  auto floats = blank<trine_int_weight_args>();
  floats.bits = 4;
  floats.matrix = input(dense_of(codes, scales));
  expect_holds(create(floats).get(), Values::filled({2}, 0));
}

TEST_P(CLinear, AnIntWeightHasOneSource) {
  const auto refuses = [&](const trine_int_weight_args& args, const char* text) {
    trine_int_weight* weight = nullptr;
    return fails(trine_int_weight_create(c_context, &args, &weight), text);
  };
  auto args = source();
  args.group = 16;
  EXPECT_TRUE(refuses(args, "group must be 0 with codes"));
  args.matrix = input(codes);
  EXPECT_TRUE(refuses(args, "give either codes or matrix"));
  args.codes = nullptr;
  EXPECT_TRUE(refuses(args, "finds its own"));
  args.scales = args.offsets = nullptr;
  EXPECT_TRUE(refuses(args, "group must divide K = 3, got 16"));
  args.bits = 0;
  EXPECT_TRUE(refuses(args, "bits must be 4 or 8, got 0"));
}

TEST_P(CLinear, MultipliesByEachKindOfWeight) {
  auto args = blank<trine_linear_args>();
  args.x = input(Values::list({1, 10, 100}));
  args.bias = input(Values::list({1000, 2000}));
  const auto gives = [&](const std::vector<double>& expected) {
    const TestTensor out(context(), DType::kF32, Dims{2});
    args.out = c(out);
    const testing::AssertionResult ran = run(trine_linear, trine_linear_scratch, args);
    return ran ? near(out.read(), Values::list(expected), 1e-6) : ran;
  };
  EXPECT_TRUE(fails(trine_linear(c_context, &args), "give one of ternary_weight, int_weight"));
  args.dense_weight = input(codes);
  EXPECT_TRUE(gives({1162, 2670}));

  const Owned<trine_int_weight> integers = create(source());
  args.int_weight = integers.get();
  EXPECT_TRUE(fails(trine_linear(c_context, &args), "dense_weight, got 2"));
  args.dense_weight = nullptr;
  EXPECT_TRUE(gives({1000 + 81 + 111, 2000 + 1340 - 111}));

  auto from = blank<trine_ternary_weight_args>();
  from.data = input({{2, 3}, {1, 0, -1, 0, 1, 1}}, DType::kI8);
  trine_ternary_weight* trits = nullptr;
  ASSERT_TRUE(ok(trine_ternary_weight_create(c_context, &from, &trits)));
  args.int_weight = nullptr;
  args.ternary_weight = trits;
  EXPECT_TRUE(gives({901, 2110}));
  trine_ternary_weight_destroy(trits);
}

TEST_P(CLinear, MultipliesGroupsByAStackOfEachKind) {
  auto from = blank<trine_weight_stack_args>();
  from.count = 2;
  auto args = blank<trine_grouped_linear_args>();
  args.x = input({{3, 3}, {1, 10, 100, 2, 20, 200, 5, 5, 5}});
  args.starts = input(Values::list({0, 1, 2}), DType::kI32);
  const auto gives = [&](const std::vector<double>& expected) {
    trine_weight_stack* stack = nullptr;
    testing::AssertionResult ran = ok(trine_weight_stack_create(c_context, &from, &stack));
    if (!ran) return ran;
    const Owned<trine_weight_stack> owner(stack, trine_weight_stack_destroy);
    auto info = blank<trine_weight_stack_info>();
    EXPECT_TRUE(ok(trine_weight_stack_get_info(stack, &info)));
    EXPECT_EQ(std::tuple(Dims(info.shape), info.device), std::tuple(Dims{2, 2, 3}, device()));
    const TestTensor out(context(), DType::kF32, Dims{3, 2});
    args.weights = stack;
    args.out = c(out);
    ran = run(trine_grouped_linear, trine_grouped_linear_scratch, args);
    return ran ? near(out.read(), {{3, 2}, expected}, 1e-6) : ran;
  };
  trine_weight_stack* none = nullptr;
  EXPECT_TRUE(fails(trine_weight_stack_create(c_context, &from, &none), "give one of"));
  EXPECT_TRUE(fails(trine_grouped_linear(c_context, &args), "must not be null"));

  const Values trits{{2, 3}, {1, 0, -1, 0, 1, 1}};
  const trine_tensor* floats[] = {input(codes), input(trits)};
  from.dense_weights = floats;
  EXPECT_TRUE(gives({162, 670, -198, 220, 0, 0}));

  const Owned<trine_int_weight> integers = create(source());
  const trine_int_weight* pair[] = {integers.get(), nullptr};
  from.dense_weights = nullptr;
  from.int_weights = pair;
  EXPECT_TRUE(fails(trine_weight_stack_create(c_context, &from, &none), "int_weights[1] must not"));
  pair[1] = pair[0];
  EXPECT_TRUE(gives({192, 1229, 384, 2458, 0, 0}));

  auto packing = blank<trine_ternary_weight_args>();
  packing.data = input(trits, DType::kI8);
  trine_ternary_weight* ternary = nullptr;
  ASSERT_TRUE(ok(trine_ternary_weight_create(c_context, &packing, &ternary)));
  const trine_ternary_weight* both[] = {ternary, ternary};
  from.int_weights = nullptr;
  from.ternary_weights = both;
  args.activations = TRINE_ACTIVATIONS_INT8;
  // The rows round to 1, 13 and 127 steps.
  EXPECT_TRUE(gives({-126 / 1.27, 140 / 1.27, -252 / 1.27, 280 / 1.27, 0, 0}));
  trine_ternary_weight_destroy(ternary);
}

}  // namespace
}  // namespace trine::test
