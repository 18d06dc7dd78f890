#include "engine/head.h"

#include <algorithm>

namespace trine {

Head::Head(const Context& context, const Weights& weights, int64_t max_rows)
    : projection_(weights.head) {
  const LinearWeight& weight = projection_.weight;
  picked_ = Array::allocate(context, DType::kF32, {max_rows, weight.columns()});
  logits_ = Array::allocate(context, DType::kF32, {max_rows, weight.rows()});
  const size_t bytes =
      std::max(sample_scratch(logits_.view), weight.scratch_bytes(context, max_rows, fusion()));
  scratch_ = Array::allocate(context, DType::kU8, {static_cast<int64_t>(bytes)});
}

LinearFusion Head::fusion() const {
  if (!projection_.norm) return {};
  return {.norm = RmsNorm{projection_.norm->weight.view, projection_.norm->epsilon}};
}

Tensor Head::logits(const Launcher& to, const Tensor& hidden) const {
  const Tensor out = logits_.view.slice(0, 0, hidden.size(0));
  projection_.weight.multiply(to, hidden, out, scratch_.bytes(), fusion());
  return out;
}

void Head::draw(const Launcher& to, const Tensor& hidden, const Tensor& rows,
                std::span<const SampleRow> samples, const Tensor& tokens) const {
  const int64_t draws = tokens.size(0);
  if (draws == 0) return;
  Tensor picked = hidden;
  if (draws < hidden.size(0)) {
    picked = picked_.view.slice(0, 0, draws);
    embedding(to, hidden, rows, picked);
  }
  sample(to, logits(to, picked), samples, tokens, scratch_.bytes());
}

}  // namespace trine
