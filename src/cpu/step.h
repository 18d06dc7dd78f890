#pragma once

#include <functional>

#include "runtime/step_plan.h"

namespace trine::cpu {

// Returns a function that runs the stages in order, on a team of threads that stays awake for the
// whole step. A decode step is bound by memory, so whenever a thread has to wait, as it does during
// a norm or a short attention, it prefetches its share of the next packed weights.
std::function<void()> compile_step(detail::Backend& backend, StepPlan plan);

}  // namespace trine::cpu
