#include "cpu/step.h"

#include <utility>

#include "cpu/linear/layout.h"
#include "runtime/parallel.h"

namespace trine::cpu {

std::function<void()> compile_step(detail::Backend& backend, StepPlan plan) {
  // For each stage, the first packed weight after it.
  std::vector<Upcoming> upcoming(plan.stages.size());
  for (int64_t index = std::ssize(plan.stages) - 1; index > 0; --index) {
    upcoming[index - 1] = upcoming[index];
    if (const auto* linear = std::get_if<PackedLinearParams>(&plan.stages[index].params)) {
      const WeightPanels& weight = linear->weight;
      upcoming[index - 1] = {weight.data, weight.padded_rows / kBlockRows,
                             kBlockPanels * weight.panel_bytes()};
    }
  }
  return [&backend, plan = std::move(plan), upcoming = std::move(upcoming)] {
    for (size_t index = 0; index < plan.stages.size(); ++index) {
      const LoopScope loops({.upcoming = upcoming[index]});
      run(backend, plan.stages[index]);
    }
  };
}

}  // namespace trine::cpu
