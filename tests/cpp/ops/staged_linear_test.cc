// The public linear layer on dense weights.
#include "harness/errors.h"
#include "harness/ternary.h"
#include "trine/linear.h"

namespace trine::test {
namespace {

class DenseLayer : public ErrorTest {
 protected:
  void expect_product(const Dims& x_shape, int64_t rows, const LinearSetup& setup,
                      DType weight_type, const Layout& weight_layout, bool biased) {
    const Values x = random_.normal(x_shape, setup.x_type);
    const Values weight = random_.normal({rows, x_shape[x_shape.size() - 1]}, weight_type);
    const Values bias = random_.normal({rows}, setup.bias_type);
    Dims shape = x_shape;
    shape[shape.size() - 1] = rows;
    Values expected = x.size() == 0 ? Values::filled(shape, 0) : matmul(x, weight);
    for (int64_t i = 0; biased && i < expected.size(); ++i) expected.data[i] += bias.data[i % rows];

    const TestTensor input(context(), setup.x_type, x, setup.x);
    const TestTensor matrix(context(), weight_type, weight, weight_layout);
    const TestTensor addend(context(), setup.bias_type, bias, setup.bias);
    const TestTensor out(context(), setup.out_type, shape, setup.out);
    const LinearOptions options{biased ? std::optional(addend.view()) : std::nullopt};
    with_scratch(context(), linear_scratch(context(), input, matrix, options),
                 [&](Scratch room) { linear(context(), input, matrix, out, room, options); });
    EXPECT_TRUE(near(out.read(), expected, tolerance(setup.out_type)))
        << x_shape << setup << " by " << weight_type << (biased ? " with a bias" : "");
  }

  Random random_;
};
TRINE_ON_TARGETS(DenseLayer, fast_targets());

TEST_P(DenseLayer, TakesAnyTypes) {
  for (const DType x_type : kFloatTypes) {
    for (const DType other : kFloatTypes) {
      expect_product({40}, 9, {.x_type = x_type, .out_type = other}, x_type, {}, false);
      expect_product({3, 37}, 9, {.x_type = x_type, .out_type = other}, x_type, {}, false);
      expect_product({3, 37}, 9, {.x_type = x_type, .bias_type = other}, other, {}, true);
    }
  }
}

TEST_P(DenseLayer, TakesAnyStrides) {
  for (const Layout& layout : {kMisaligned, kPadded, kScattered, kReversed}) {
    for (const bool biased : {false, true}) {
      const LinearSetup setup{.x_type = DType::kBF16, .x = layout, .out = layout, .bias = layout};
      expect_product({2, 3, 37}, 9, setup, DType::kBF16, layout, biased);
    }
  }
  expect_product({5, 37}, 9, {}, DType::kF32, {.order = {1, 0}}, false);
}

TEST_P(DenseLayer, TakesEmptyAxes) {
  for (const bool biased : {false, true}) {
    expect_product({2, 0}, 3, {}, DType::kF32, {}, biased);
    expect_product({0, 5}, 3, {}, DType::kF32, {}, biased);
    expect_product({2, 5}, 0, {}, DType::kF32, {}, biased);
  }
}

TEST_P(DenseLayer, RefusesBadArgumentsBeforeItWrites) {
  const Tensor x = make({2, 8});
  const Tensor weight = make({3, 8});
  const Tensor out = make({2, 3});
  const Scratch room = scratch(linear_scratch(context(), x, weight));
  const auto call = [&](const Tensor& matrix, const Tensor& to, const LinearOptions& options = {}) {
    return [=, this] { linear(context(), x, matrix, to, room, options); };
  };
  EXPECT_TRUE(throws(call(weight, out, {.activations = Activations::kInt8}),
                     {"linear: int8 activations", "dense weight"}));
  EXPECT_TRUE(throws(call(make({8}), out), {"the weight must be [N, K]"}));
  EXPECT_TRUE(throws(call(make({3, 7}), out), {"K = 7", "[2, 8]"}));
  EXPECT_TRUE(throws(call(indices({3, 8}), out), {"the weight must be f32"}, kType));
  EXPECT_TRUE(throws(call(elsewhere(weight), out), {"the weight must be on"}));
  EXPECT_TRUE(throws(call(weight, out, {make({2})}), {"bias must be [N] = [3]"}));
  EXPECT_TRUE(throws(call(weight, weight.slice(0, 0, 2).slice(1, 0, 3)), {"overlap the weight"}));
  EXPECT_TRUE(throws([&] { linear(context(), x, weight, out, room.first(8)); }, {"scratch"}));
}

}  // namespace
}  // namespace trine::test
