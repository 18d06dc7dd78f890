// A step of the engine as data: a list of stages, each of which is one op with its arguments
// already checked. A back end may run the stages one by one, or turn the whole list into something
// faster.
#pragma once

#include <cstddef>
#include <functional>
#include <variant>
#include <vector>

#include "core/decoder_params.h"
#include "trine/context.h"

namespace trine {

struct Stage {
  std::variant<EmbeddingParams, PackedEmbeddingParams, JoinedDenseParams, PackedLinearParams,
               RmsNormParams, CombineParams, GatedParams, RopeAnglesParams, RopeParams,
               AttentionParams, SampleParams>
      params;
  std::byte* scratch = nullptr;
};

// A plan holds addresses and not values, so it can run again on new data in the same tensors.
struct StepPlan {
  std::vector<Stage> stages;
};

// Runs the stages one by one.
void run(detail::Backend& backend, const StepPlan& plan);
void run(const Context& context, const StepPlan& plan);

// Returns a faster way to run the plan, which on the GPU is a CUDA graph, or an empty function if
// the device has none. The same kernels must have run before, and no other thread may be using the
// context. The result does not refer to the plan.
std::function<void()> compile(const Context& context, const StepPlan& plan);

// Where an op sends its stage: straight to the context's back end, or to the end of a plan.
class Launcher {
 public:
  // The conversion is implicit, so that an op can be called on a plain context.
  Launcher(const Context& context) : context_(context) {}
  Launcher(const Context& context, StepPlan& plan) : context_(context), plan_(&plan) {}

  const Context& context() const { return context_; }
  Device device() const { return context_.device(); }
  void launch(Stage stage) const;

 private:
  const Context& context_;
  StepPlan* plan_ = nullptr;
};

}  // namespace trine
