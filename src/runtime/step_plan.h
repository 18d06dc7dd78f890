// A step of the engine as data: a list of stages, each of which is one op with its arguments
// already checked. A back end may run the stages one by one, or turn the whole list into something
// faster.
#pragma once

#include <cstddef>
#include <functional>
#include <variant>
#include <vector>

#include "core/decoder_params.h"
#include "core/expert_params.h"
#include "core/screen_params.h"
#include "trine/context.h"

namespace trine {

struct Stage {
  std::variant<EmbeddingParams, PackedEmbeddingParams, JoinedDenseParams, PackedLinearParams,
               RmsNormParams, CombineParams, GatedParams, RopeAnglesParams, RopeParams,
               AttentionParams, ScreenInputParams, RescoreParams, SampleParams, GroupedLinearParams,
               RouteParams, MixParams>
      params;
  std::byte* scratch = nullptr;
};

// A plan holds addresses and not values, so it can run again on new data in the same tensors.
struct StepPlan {
  std::vector<Stage> stages;
};

// Runs the stages one by one.
void run(detail::Backend& backend, const Stage& stage);
void run(detail::Backend& backend, const StepPlan& plan);
void run(const Context& context, const StepPlan& plan);

// Returns the fastest way to run a decode step many times. The GPU fuses stages and replays a CUDA
// graph. Buffers that only pass values within a layer may then stay unwritten. No other thread may
// be using the context while the result runs.
std::function<void()> compile(const Context& context, StepPlan plan);

// Whether a compiled step has given up since the last call, which a persistent kernel does rather
// than hang. Ask once a step's results have reached the host. If so, that step and those queued
// after it have left garbage: compile them anew, which avoids that kernel, and run them again.
bool has_given_up(const Context& context);

// Where an op sends its stage: straight to the context's back end, or to the end of a plan.
class Launcher {
 public:
  // The conversion is implicit, so that an op can be called on a plain context.
  Launcher(const Context& context, SumOrder order = SumOrder::kFree)
      : context_(context), order_(order) {}
  Launcher(const Context& context, StepPlan& plan, SumOrder order = SumOrder::kFree)
      : context_(context), plan_(&plan), order_(order) {}

  SumOrder order() const { return order_; }
  Launcher with_order(SumOrder order) const {
    return plan_ != nullptr ? Launcher(context_, *plan_, order) : Launcher(context_, order);
  }
  const Context& context() const { return context_; }
  Device device() const { return context_.device(); }
  void launch(Stage stage) const;

 private:
  const Context& context_;
  StepPlan* plan_ = nullptr;
  SumOrder order_;
};

}  // namespace trine
