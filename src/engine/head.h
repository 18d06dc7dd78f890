// The end of the forward pass: the final norm, the logits, and the tokens drawn from them.
#pragma once

#include <cstdint>
#include <span>

#include "models/weights.h"

namespace trine {

class Head {
 public:
  // A call may ask for the logits or the tokens of at most `max_rows` rows.
  Head(const Context& context, const Weights& weights, int64_t max_rows);

  // Computes the f32 logits of every row of `hidden`. They are valid until the next call.
  Tensor logits(const Launcher& to, const Tensor& hidden) const;
  // Draws a token from each of the `rows` of `hidden`, which are in rising order.
  void draw(const Launcher& to, const Tensor& hidden, const Tensor& rows,
            std::span<const SampleRow> samples, const Tensor& tokens) const;

 private:
  LinearFusion fusion() const;

  Projection projection_;
  Array picked_;  // The rows to draw from.
  Array logits_;
  Array scratch_;
};

}  // namespace trine
