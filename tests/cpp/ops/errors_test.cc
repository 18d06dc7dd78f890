// Bad arguments: the message names the op, the argument, what was expected and what came, and
// nothing is written.
#include "harness/errors.h"
#include "harness/ternary.h"
#include "ops/decoder_ops.h"

namespace trine::test {
namespace {

using Errors = ErrorTest;
TRINE_ON_ALL_TARGETS(Errors);

TEST_P(Errors, TernaryLinear) {
  const TernaryWeight weight = make_weight(context(), Values::filled({6, 8}, 1));
  const Tensor x = make({2, 8});
  const Tensor out = make({2, 6});
  const size_t needed = ternary_linear_scratch(context(), x, weight);
  const Scratch enough = scratch(needed);
  const auto call = [&](const Tensor& input, const Tensor& output, Scratch memory,
                        const TernaryLinearOptions& options = {}) {
    return [=, this] { ternary_linear(context(), input, weight, output, memory, options); };
  };
  const Device device = context().device();
  EXPECT_TRUE(throws(call(make({2, 9}), out, enough), {"ternary_linear: x", "K = 8", "[2, 9]"}));
  EXPECT_TRUE(throws(call(make({}), out, enough), {"x must be [..., K]", "[]"}));
  EXPECT_TRUE(throws(call(elsewhere(x), out, enough), {"x must be on", "cpu", "cuda:0"}));
  EXPECT_TRUE(throws(call(Tensor(nullptr, DType::kF32, {2, 8}, device), out, enough),
                     {"x", "null pointer"}));
  EXPECT_TRUE(throws(
      call(Tensor(static_cast<std::byte*>(x.data()) + 2, DType::kF32, {2, 8}, device), out, enough),
      {"x must start at a multiple of its element size"}));
  EXPECT_TRUE(throws(call(x, make({6, 2}), enough), {"out", "[2, 6]", "[6, 2]"}));
  EXPECT_TRUE(throws(call(x, indices({2, 6}), enough), {"out must be f32, f16 or bf16"}, kType));
  EXPECT_TRUE(throws(call(x, x.slice(1, 0, 6), enough), {"out must not overlap x"}));
  EXPECT_TRUE(throws(call(x, Tensor(out.data(), DType::kF32, {2, 6}, {5, 1}, device), enough),
                     {"out must not overlap itself", "[5, 1]"}));
  EXPECT_TRUE(throws(call(x, out, enough, {.bias = make({8})}), {"bias", "[6]", "[8]"}));
  EXPECT_TRUE(
      throws(call(x, out, enough, {.bias = out.select(0, 1)}), {"out must not overlap bias"}));
  EXPECT_TRUE(throws(call(x, out, enough.first(needed - 1)),
                     {"scratch", concat(needed, " bytes"), concat("got ", needed - 1)}));
  EXPECT_TRUE(throws(call(x, Tensor(enough.data(), DType::kF32, {2, 6}, device), enough),
                     {"scratch must not overlap out"}));
  if (on_gpu()) {
    const TernaryWeight on_cpu = weight.to(Context());
    EXPECT_TRUE(throws([&] { ternary_linear(context(), x, on_cpu, out, enough); },
                       {"the weight must be on cuda:0", "got cpu"}));
  }
}

TEST_P(Errors, DecoderOps) {
  const Tensor x = make({2, 8});
  const Tensor out = make({2, 8});
  EXPECT_TRUE(
      throws([&] { embedding(context(), x, indices({3}), out); }, {"embedding: out", "[3, 8]"}));
  EXPECT_TRUE(throws([&] { rms_norm(context(), x, make({7}), out, {0}); },
                     {"rms_norm: weight", "[8]", "[7]"}));
  EXPECT_TRUE(
      throws([&] { accumulate(context(), make({1, 8}), out); }, {"accumulate: addend", "[1, 8]"}));
  EXPECT_TRUE(throws([&] { gated_activation(context(), Gate::kSilu, x, make({2, 7}), out); },
                     {"gated_activation: up", "[2, 7]"}));
  EXPECT_TRUE(throws([&] { rope_angles(context(), indices({2}), make({8}), out); },
                     {"rope_angles: out", "[2, 16]"}));
  const auto odd_dim = [&] {
    rope_and_cache(context(), make({2, 7}), make({2, 3, 7}), make({1, 2, 1, 7}), make({1, 2, 1, 7}),
                   indices({2}));
  };
  EXPECT_TRUE(throws(odd_dim, {"rope_and_cache", "even", "got 7"}));
  EXPECT_TRUE(throws([&] { dense_linear(context(), x, {make({8, 8}).permute({1, 0})}, out, {}); },
                     {"dense_linear", "contiguous", "[1, 8]"}));
  EXPECT_TRUE(throws([&] { sample(context(), make({2, 0}), {}, indices({2}), {}); },
                     {"sample", "vocabulary"}));
}

}  // namespace
}  // namespace trine::test
