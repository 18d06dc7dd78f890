// At ten times a usual size, what an op asks for grows no faster than its job.
#include "harness/ternary.h"
#include "trine/attention.h"
#include "trine/expr.h"

namespace trine::test {
namespace {

class Growth : public TargetTest {
 protected:
  Tensor form(const Dims& shape) const { return {nullptr, DType::kBF16, shape, target().device}; }
};
TRINE_ON_ALL_TARGETS(Growth);

TEST_P(Growth, AttentionScratchIsTheSameAtAnyBatchAndContext) {
  for (const bool invariant : {false, true}) {
    const auto unpaged = [&](int64_t batch, int64_t tokens) {
      return attention_scratch(context(), form({batch, tokens, 32, 128}),
                               {.batch_invariant = invariant});
    };
    const auto paged = [&](int64_t tokens) {
      return paged_attention_scratch(context(), form({tokens, 32, 128}),
                                     {.batch_invariant = invariant});
    };
    EXPECT_EQ(unpaged(80, 40960), unpaged(8, 4096));
    EXPECT_EQ(paged(40960), paged(4096));
  }
}

TEST_P(Growth, TernaryWeightsAndScratchAreLinear) {
  const auto weight = [&](int64_t rows, int64_t columns) {
    const int8_t zero = 0;
    return TernaryWeight::from_trits(context(),
                                     Tensor(&zero, DType::kI8, {rows, columns}, {0, 0}, {}));
  };
  const TernaryWeight usual = weight(640, 2560), tall = weight(6400, 2560),
                      wide = weight(640, 25600);
  EXPECT_LE(tall.nbytes(), 10 * usual.nbytes());
  EXPECT_LE(wide.nbytes(), 10 * usual.nbytes());
  for (const Activations activations : {Activations::kFloat, Activations::kInt8}) {
    const auto bytes = [&](int64_t tokens, const TernaryWeight& layer) {
      return ternary_linear_scratch(context(), form({tokens, layer.shape()[1]}), layer,
                                    {.activations = activations});
    };
    EXPECT_LE(bytes(5120, usual), 10 * bytes(512, usual));
    EXPECT_LE(bytes(512, wide), 10 * bytes(512, usual));
    EXPECT_EQ(bytes(512, tall), bytes(512, usual));
  }
}

TEST_P(Growth, FusedScratchFollowsTheTotalsAndNotTheElements) {
  const Expr x = Expr::argument(0);
  const ReduceOptions rows{.axes = {1}, .keepdims = true};
  const Expr weights = exp(x - x.max(rows));
  for (const Expr& formula :
       {tanh(x), weights / weights.sum(rows), x.sum({.axes = {0}}), x / x.sum()}) {
    const Fused fused("growing", 1, {formula});
    const size_t usual = fused.scratch(context(), {form({4096, 4096})});
    for (const Dims& shape : {Dims{40960, 4096}, Dims{4096, 40960}}) {
      // At most two f32 totals for each row or column.
      EXPECT_LE(fused.scratch(context(), {form(shape)}), usual + 2 * sizeof(float) * 40960);
    }
  }
}

}  // namespace
}  // namespace trine::test
