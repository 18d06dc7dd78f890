#include "cpu/step.h"

#include <utility>

#include "cpu/linear/layout.h"
#include "runtime/parallel.h"

namespace trine::cpu {

std::function<void()> compile_step(detail::Backend& backend, StepPlan plan) {
  std::vector<Upcoming> weights;
  for (const Stage& stage : plan.stages) {
    if (const auto* linear = std::get_if<PackedLinearParams>(&stage.params)) {
      const WeightPanels& weight = linear->weight;
      weights.push_back(
          {weight.data, weight.padded_rows / kBlockRows, kBlockPanels * weight.panel_bytes()});
    }
  }
  // While one thread samples, the others start on the next step.
  for (size_t index = 0, count = weights.size(); index < count; ++index) {
    weights.push_back(weights[index]);
  }
  return [&backend, plan = std::move(plan), weights = std::move(weights)] {
    std::span<const Upcoming> later = weights;
    for (const Stage& stage : plan.stages) {
      if (std::holds_alternative<PackedLinearParams>(stage.params)) later = later.subspan(1);
      const LoopScope loops({.upcoming = later});
      run(backend, stage);
    }
  };
}

}  // namespace trine::cpu
