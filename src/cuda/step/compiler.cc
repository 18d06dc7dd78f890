#include "cuda/step/compiler.h"

#include <memory>
#include <utility>

#include "cuda/launches.h"
#include "runtime/backend.h"

namespace trine::cuda {
namespace {

// Launches the stages one by one, apart from the pairs that a single kernel or a moved gate serves
// better.
void run_fused(Backend& backend, const Gpu& gpu, std::span<const Stage> stages) {
  while (!stages.empty()) {
    const auto* rope = std::get_if<RopeParams>(&stages[0].params);
    const auto* attention =
        stages.size() > 1 ? std::get_if<AttentionParams>(&stages[1].params) : nullptr;
    size_t done = 2;
    if (const auto pair = move_gate(stages, gpu.facts)) {
      for (size_t i = 0; i < done; ++i)
        planned_linear(gpu, (*pair)[i].params, (*pair)[i].plan, stages[i].scratch);
    } else if (rope == nullptr || attention == nullptr ||
               !try_lean_attention(gpu, *rope, *attention, stages[1].scratch)) {
      run(backend, stages[0]);
      done = 1;
    }
    stages = stages.subspan(done);
  }
}

class CompiledStep {
 public:
  CompiledStep(Backend& backend, const Gpu& gpu, PersistentSteps& persistent, StepPlan plan)
      : backend_(backend), gpu_(gpu), plan_(std::move(plan)) {
    const DeviceGuard guard(backend.device().index);
    if (const auto layers = plan_persistent(plan_.stages, gpu.facts)) {
      launch_layers_ = persistent.prepare(backend.device().index, gpu, *layers);
      first_ = layers->first_stage;
      count_ = layers->layers.size() * PersistentLayer::kStages;
    }
  }

  // A graph can capture only kernels that have run before.
  void operator()() {
    if (!std::exchange(has_run_, true)) return launch();
    if (!graph_) {
      graph_ = backend_.record([this] { launch(); });
      plan_ = {};
    }
    graph_();
  }

 private:
  void launch() {
    const DeviceGuard guard(backend_.device().index);
    const std::span<const Stage> stages = plan_.stages;
    if (!launch_layers_) return run_fused(backend_, gpu_, stages);
    run_fused(backend_, gpu_, stages.first(first_));
    launch_layers_(gpu_);
    run_fused(backend_, gpu_, stages.subspan(first_ + count_));
  }

  Backend& backend_;
  const Gpu& gpu_;
  StepPlan plan_;
  // The persistent kernel, if there is one, and the stages that it runs.
  std::function<void(const Gpu&)> launch_layers_;
  size_t first_ = 0;
  size_t count_ = 0;
  bool has_run_ = false;
  std::function<void()> graph_;
};

}  // namespace

std::function<void()> compile_step(Backend& backend, const Gpu& gpu, PersistentSteps& persistent,
                                   StepPlan plan) {
  return [step = std::make_shared<CompiledStep>(backend, gpu, persistent, std::move(plan))] {
    (*step)();
  };
}

}  // namespace trine::cuda
