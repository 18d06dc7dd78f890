#include "engine/head.h"

#include <algorithm>

#include "core/screen_rule.h"

namespace trine {
namespace {

// Beyond this, much of the vocabulary is a candidate.
constexpr float kMostTemperature = 1.25F;

// The exact head is read once for a whole batch, but each row has candidates of its own. So the GPU
// screens a batch only while its rows cost less than this many greedy ones.
constexpr int64_t kMostGpuCost = 64;

int64_t gpu_cost(int64_t among) { return among == 0 ? 8 : among == 1 ? 1 : 4; }

}  // namespace

Head::Head(const Context& context, const Weights& weights, DType dtype, int64_t max_rows,
           bool batch_invariant)
    : projection_(weights.head),
      screen_(weights.screen),
      on_gpu_(context.device().is_cuda()),
      batch_invariant_(batch_invariant) {
  const LinearWeight& weight = projection_.weight;
  picked_ = Array::allocate(context, DType::kF32, {max_rows, weight.columns()});
  normed_ = Array::allocate(context, dtype, {max_rows, weight.columns()});
  logits_ = Array::allocate(context, DType::kF32, {max_rows, weight.rows()});
  const size_t bytes = std::max(weight.scratch_bytes(context, max_rows, fusion()),
                                screen_ ? screen_->scratch_bytes(context, max_rows) : 0);
  scratch_ = Array::allocate(context, DType::kU8, {static_cast<int64_t>(bytes)});
}

LinearFusion Head::fusion() const {
  if (!projection_.norm) return {};
  return {.norm = RmsNorm{projection_.norm->weight.view, projection_.norm->epsilon}};
}

// Prefill's order serves every batch, and reads the head only once however many rows there are.
Launcher Head::for_product(const Launcher& to) const {
  return batch_invariant_ ? to.with_order(SumOrder::kPrefill) : to;
}

Tensor Head::pick(const Launcher& to, const Tensor& hidden, const Tensor& rows) const {
  if (rows.size(0) == hidden.size(0)) return hidden;
  const Tensor picked = picked_.view.slice(0, 0, rows.size(0));
  embedding(to, hidden, rows, picked);
  return picked;
}

Tensor Head::logits(const Launcher& to, const Tensor& hidden, const Tensor& rows) const {
  const Tensor out = output(rows.size(0));
  projection_.weight.multiply(for_product(to), pick(to, hidden, rows), out, scratch_.bytes(),
                              fusion());
  return out;
}

bool Head::screens(std::span<const Draw> draws) const {
  // Without top-k, estimates take part in the draw, which then depends on whether it is screened.
  const bool takes_estimates = on_gpu_ && !batch_invariant_;
  int64_t cost = 0;
  for (const Draw& draw : draws) {
    const GenerateOptions& options = draw.sample.options;
    const int64_t among = drawn_among(options);
    const bool suits = among > 0 ? among <= kMostScreenedTopK
                                 : takes_estimates && options.temperature <= kMostTemperature;
    if (!suits) return false;
    cost += gpu_cost(among);
  }
  return screen_ && (!on_gpu_ || cost <= kMostGpuCost);
}

Tensor Head::logits_to_draw(const Launcher& to, const Tensor& hidden, const Tensor& rows,
                            std::span<const SampleRow> samples, bool screened) const {
  if (!screen_ || !projection_.norm || !(screened || batch_invariant_)) {
    return logits(to, hidden, rows);
  }
  const Tensor normed = normed_.view.slice(0, 0, rows.size(0));
  const Tensor out = output(rows.size(0));
  rms_norm(to, pick(to, hidden, rows), projection_.norm->weight.view, normed,
           {projection_.norm->epsilon});
  if (screened) {
    screen_->logits(to, normed, samples, out, scratch_.bytes());
  } else {
    // A row that another batch would screen must get the same bits here.
    projection_.weight.multiply(for_product(to), normed, out, scratch_.bytes());
    screen_->settle(to, normed, samples, out, scratch_.bytes());
  }
  return out;
}

}  // namespace trine
