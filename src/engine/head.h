// The end of the forward pass: the final norm and the logits.
#pragma once

#include <cstdint>
#include <optional>
#include <span>

#include "engine/batch.h"
#include "models/weights.h"

namespace trine {

class Head {
 public:
  // `dtype` is that of the activations. A call may ask for the logits of at most `max_rows`
  // rows. `batch_invariant` is as in DecoderSizes.
  Head(const Context& context, const Weights& weights, DType dtype, int64_t max_rows,
       bool batch_invariant);

  // Computes the exact f32 logits of the `rows` of `hidden`, which are in rising order. They are
  // valid until the next call.
  Tensor logits(const Launcher& to, const Tensor& hidden, const Tensor& rows) const;

  // Whether a step with these draws goes through the screen. That changes its ops, so a compiled
  // step serves only one of the two answers.
  bool screens(std::span<const Draw> draws) const;
  // The same as logits(), but only as exact as these draws need them.
  Tensor logits_to_draw(const Launcher& to, const Tensor& hidden, const Tensor& rows,
                        std::span<const SampleRow> samples, bool screened) const;
  // Where those two leave the logits of so many rows.
  Tensor output(int64_t rows) const { return logits_.view.slice(0, 0, rows); }

 private:
  LinearFusion fusion() const;
  Launcher for_product(const Launcher& to) const;
  Tensor pick(const Launcher& to, const Tensor& hidden, const Tensor& rows) const;

  Projection projection_;
  std::optional<Screen> screen_;
  bool on_gpu_;
  bool batch_invariant_;
  Array picked_;
  Array normed_;
  Array logits_;
  Array scratch_;
};

}  // namespace trine
