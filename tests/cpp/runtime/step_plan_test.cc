#include "runtime/step_plan.h"

#include "harness/targets.h"
#include "ops/decoder_ops.h"

namespace trine::test {
namespace {

using StepPlans = TargetTest;
TRINE_ON_TARGETS(StepPlans, fast_targets());

TEST_P(StepPlans, RunTheirStagesInOrderOnNewData) {
  const auto row = [](double a, double b) { return Values{{1, 2}, {a, b}}; };
  const TestTensor x(context(), DType::kF32, row(1, 2));
  const TestTensor scales(context(), DType::kF32, Values::list({10, 100}));
  const TestTensor out(context(), DType::kF32, row(0, 0));
  StepPlan plan;
  scale_columns({context(), plan}, x, scales, out);
  accumulate({context(), plan}, x, out);
  EXPECT_TRUE(identical(out.read(), row(0, 0))) << "planning runs nothing";

  run(context(), plan);
  EXPECT_TRUE(identical(out.read(), row(11, 202)));

  const std::function<void()> compiled = compile(context(), plan);
  for (const double first : {3, 5, 7}) {
    x.write(row(first, 4));
    compiled();
    EXPECT_TRUE(identical(out.read(), row(11 * first, 404)));
  }
}

}  // namespace
}  // namespace trine::test
