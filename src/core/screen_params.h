// The checked arguments of a screened head's two ops. screen_rule.h explains the numbers in them.
#pragma once

#include "core/decoder_params.h"

namespace trine {

// The width of a screened head is a multiple of this, so that kernels read whole vectors.
inline constexpr int kScreenColumnMultiple = 8;

struct alignas(16) ScreenColumn {
  float centre = 0;
  float spread = 1;
  float weight_dither = 0;  // Both are in (-0.5, 0.5).
  float input_dither = 0;
};

struct alignas(8) ScreenRow {
  float scale = 0;   // NaN if the row is not finite.
  float length = 0;  // Of the row before it was rounded, in units of the scale.
};

// What is left of a hidden state beside its int8 codes.
struct alignas(16) ScreenInput {
  float unit;     // The value of a code of 1. NaN if the state is not finite, or is tiny but not 0.
  float shift;    // The product of the state and the centres.
  float dither;   // The product of the codes and the weights' dither.
  float squares;  // Of the codes.
};

// Rounds each row of x to int8 codes, whose largest magnitude is exactly kInt8Peak unless all are
// 0.
struct ScreenInputParams {
  Rows x;
  const ScreenColumn* columns = nullptr;
  float* codes = nullptr;  // As many as x has elements.
  ScreenInput* inputs = nullptr;
};

// Computes the candidates' logits from x and the exact weight, and stores them in `logits`.
struct RescoreParams {
  Rows x, weight, logits;
  const ScreenRow* rows = nullptr;
  const ScreenInput* inputs = nullptr;
  const SampleRow* draws = nullptr;
  float centre_length = 0;  // Of the centres over the spreads.
  // If set, `logits` holds the products of the codes, and the other tokens get their estimates.
  // Otherwise it holds the exact head's logits, summed in any order, and the others stay.
  bool screened = true;
};

}  // namespace trine
