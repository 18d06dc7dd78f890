#include "runtime/step_plan.h"

#include <utility>

#include "core/overloaded.h"
#include "runtime/backend.h"

namespace trine {

void run(Backend& backend, const Stage& stage) {
  std::byte* scratch = stage.scratch;
  std::visit(
      Overloaded{
          [&](const EmbeddingParams& params) { backend.linear().embedding(params); },
          [&](const PackedEmbeddingParams& params) { backend.linear().packed_embedding(params); },
          [&](const JoinedDenseParams& params) { backend.linear().dense_linear(params, scratch); },
          [&](const PackedLinearParams& params) {
            backend.linear().packed_linear(params, scratch);
          },
          [&](const GroupedLinearParams& params) {
            backend.experts().grouped_linear(params, scratch);
          },
          [&](const RouteParams& params) { backend.experts().route(params); },
          [&](const MixParams& params) { backend.experts().mix(params); },
          [&](const RmsNormParams& params) { backend.decoder().rms_norm(params); },
          [&](const CombineParams& params) { backend.decoder().combine(params); },
          [&](const GatedParams& params) { backend.decoder().gated_activation(params); },
          [&](const RopeAnglesParams& params) { backend.decoder().rope_angles(params); },
          [&](const RopeParams& params) { backend.decoder().rope(params); },
          [&](const AttentionParams& params) { backend.attention().attention(params, scratch); },
          [&](const ScreenInputParams& params) { backend.decoder().screen_input(params); },
          [&](const RescoreParams& params) { backend.decoder().rescore(params, scratch); },
          [&](const SampleParams& params) {
            backend.decoder().sample(params, reinterpret_cast<float*>(scratch));
          }},
      stage.params);
}

void run(Backend& backend, const StepPlan& plan) {
  for (const Stage& stage : plan.stages) run(backend, stage);
}

void run(const Context& context, const StepPlan& plan) { run(Backend::of(context), plan); }

std::function<void()> compile(const Context& context, StepPlan plan) {
  return Backend::of(context).compile(std::move(plan));
}

bool has_given_up(const Context& context) { return Backend::of(context).has_given_up(); }

void Launcher::launch(Stage stage) const {
  if (plan_ == nullptr) return run(Backend::of(context_), stage);
  plan_->stages.push_back(std::move(stage));
}

}  // namespace trine
