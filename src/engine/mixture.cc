#include "engine/mixture.h"

#include <algorithm>

#include "engine/buffers.h"
#include "ops/expert_ops.h"

namespace trine {

Mixture::Mixture(const Context& context, const ModelSpec& spec, const Weights& weights, DType dtype,
                 int64_t tokens) {
  int64_t count = 0;
  int64_t rows = 0;
  int64_t inner = 0;
  for (size_t index = 0; index < spec.layers.size(); ++index) {
    const std::optional<ExpertsSpec>& routing = spec.layers[index].experts;
    const std::optional<Experts>& experts = weights.layers[index].experts;
    if (!routing || !experts) continue;
    count = std::max(count, routing->count);
    rows = std::max(rows, tokens * routing->chosen);
    inner = std::max(inner, experts->down.shape()[2]);
    const auto needed = [&](const StackedWeight& stack) {
      const Tensor x(nullptr, dtype, {rows, stack.shape()[2]}, context.device());
      return grouped_linear_scratch(context, x, stack);
    };
    scratch_bytes_ = std::max({scratch_bytes_, experts->router.scratch_bytes(context, tokens),
                               needed(experts->gate_up), needed(experts->down)});
  }
  if (count == 0) return;
  normed_ = Array::allocate(context, dtype, {tokens, spec.hidden});
  logits_ = Array::allocate(context, DType::kF32, {tokens, count});
  shares_ = Array::allocate(context, DType::kF32, {rows});
  rows_ = Array::allocate(context, DType::kI32, {rows});
  row_tokens_ = Array::allocate(context, DType::kI32, {rows});
  starts_ = Array::allocate(context, DType::kI32, {count + 1});
  wide_ = Array::allocate(context, dtype, {rows, spec.hidden});
  gate_up_ = Array::allocate(context, dtype, {rows, 2 * inner});
  gated_ = Array::allocate(context, dtype, {rows, inner});
}

void Mixture::add(const Launcher& to, const ExpertsSpec& spec, Gate gate, const Experts& experts,
                  const Tensor& hidden, Scratch scratch) const {
  const int64_t tokens = hidden.size(0);
  const int64_t rows = tokens * spec.chosen;
  const int64_t inner = experts.down.shape()[2];
  const Tensor normed = normed_.view.slice(0, 0, tokens);
  const Tensor logits = view_of(logits_, {tokens, spec.count});
  const Routes routes{view_of(shares_, {tokens, spec.chosen}),
                      view_of(rows_, {tokens, spec.chosen}), view_of(row_tokens_, {rows}),
                      view_of(starts_, {spec.count + 1})};
  rms_norm(to, hidden, experts.norm.weight.view, normed, {experts.norm.epsilon});
  experts.router.multiply(to, normed, logits, scratch);
  route(to, logits, spec.normalised, routes);

  const Tensor wide = wide_.view.slice(0, 0, rows);
  const Tensor gate_up = view_of(gate_up_, {rows, 2 * inner});
  const Tensor gated = view_of(gated_, {rows, inner});
  embedding(to, normed, routes.row_tokens, wide);
  grouped_linear(to, wide, experts.gate_up, routes.starts, gate_up, scratch);
  gated_activation(to, gate, gate_up.slice(1, 0, inner), gate_up.slice(1, inner, 2 * inner), gated);
  grouped_linear(to, gated, experts.down, routes.starts, wide, scratch);
  mix(to, wide, routes, hidden);
}

}  // namespace trine
