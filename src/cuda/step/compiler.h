// Turns a decode step into its fastest form: fused kernels, replayed as a CUDA graph.
#pragma once

#include <functional>

#include "cuda/step/persistent.h"
#include "runtime/step_plan.h"

namespace trine::cuda {

// `gpu` is that of the back end, and both must outlive the result.
std::function<void()> compile_step(detail::Backend& backend, const Gpu& gpu,
                                   PersistentSteps& persistent, StepPlan plan);

}  // namespace trine::cuda
