// The end of the forward pass: the final norm, the logits, and the tokens drawn from them.
#pragma once

#include <cstdint>
#include <optional>
#include <span>

#include "engine/batch.h"
#include "models/weights.h"

namespace trine {

class Head {
 public:
  // `dtype` is that of the activations. A call may ask for the logits or the tokens of at most
  // `max_rows` rows. `batch_invariant` is as in DecoderSizes.
  Head(const Context& context, const Weights& weights, DType dtype, int64_t max_rows,
       bool batch_invariant);

  // Computes the exact f32 logits of every row of `hidden`. They are valid until the next call.
  Tensor logits(const Launcher& to, const Tensor& hidden) const;

  // Whether a step with these draws goes through the screen. That changes its ops, so a compiled
  // step serves only one of the two answers.
  bool screens(std::span<const Draw> draws) const;
  // Draws a token from each of the `rows` of `hidden`, which are in rising order.
  void draw(const Launcher& to, const Tensor& hidden, const Tensor& rows,
            std::span<const SampleRow> samples, const Tensor& tokens, bool screened) const;

 private:
  LinearFusion fusion() const;
  Launcher for_product(const Launcher& to) const;
  Tensor logits_to_draw(const Launcher& to, const Tensor& hidden,
                        std::span<const SampleRow> samples, bool screened) const;

  Projection projection_;
  std::optional<Screen> screen_;
  bool on_gpu_;
  bool batch_invariant_;
  Array picked_;  // The rows to draw from.
  Array normed_;
  Array logits_;
  Array scratch_;
};

}  // namespace trine
