// The private ops beside the sampler. Their logits are dense f32 [count, vocab]. They run at once,
// and never as stages of a plan, since what they do differs from step to step.
#pragma once

#include <span>

#include "core/logit_params.h"
#include "trine/context.h"

namespace trine {

// These all lie on the device. There is a row for each row of the logits.
struct Adjustments {
  std::span<const RowAdjustment> rows;
  const TokenEdit* edits = nullptr;
  const uint32_t* masks = nullptr;
};

// Copies the logits to `out`, with each row's edits applied under the options of its draw, and with
// minus infinity for the tokens that its mask forbids.
void adjust_logits(const Context& context, const Tensor& logits, std::span<const SampleRow> draws,
                   const Adjustments& adjustments, const Tensor& out);

// `out` is int32 [count, 1 + alternatives, 2], whose pairs are TokenLogprobs. A row gets the
// log-probability of its entry in `tokens` [count], and then those of its likeliest tokens. Of
// equal logits the lowest token comes first. A row's bits do not depend on the other rows.
void log_probabilities(const Context& context, const Tensor& logits, const Tensor& tokens,
                       const Tensor& out);

}  // namespace trine
