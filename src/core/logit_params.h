// The checked arguments of the two ops beside the sampler: one adjusts the logits before a draw,
// and the other gives log-probabilities. Their logits are dense f32 matrices.
#pragma once

#include <cstdint>

#include "core/decoder_params.h"

namespace trine {

// The most alternatives that come with a log-probability.
inline constexpr int kMostAlternatives = 20;

// A token whose logit a request changes.
struct TokenEdit {
  static constexpr int32_t kUnseen = -1;

  TRINE_HOST_DEVICE float apply(float logit, const GenerateOptions& options) const {
    logit += bias;
    if (count == kUnseen) return logit;
    logit = logit > 0 ? logit / options.repetition_penalty : logit * options.repetition_penalty;
    if (count == 0) return logit;
    return logit - options.frequency_penalty * static_cast<float>(count) - options.presence_penalty;
  }

  int32_t token = 0;
  int32_t count = kUnseen;  // How often the answer holds it. It is 0 if only the prompt does.
  float bias = 0;
};

// Where one row's edits and mask lie in AdjustParams.
struct RowAdjustment {
  static constexpr int32_t kNoMask = -1;

  int64_t first_edit = 0;
  int32_t edits = 0;  // They name different tokens.
  int32_t mask = kNoMask;
};

// A mask has a bit for each token, which is set if the token is allowed.
TRINE_HOST_DEVICE constexpr int64_t mask_words(int64_t vocab) { return (vocab + 31) / 32; }

struct AdjustParams {
  Rows logits, out;
  const SampleRow* draws = nullptr;
  const RowAdjustment* rows = nullptr;
  const TokenEdit* edits = nullptr;
  const uint32_t* masks = nullptr;
};

struct LogprobParams {
  Rows logits;
  const int32_t* tokens = nullptr;
  TokenLogprob* out = nullptr;  // For each row, its token and then the alternatives.
  int alternatives = 0;
};

}  // namespace trine
