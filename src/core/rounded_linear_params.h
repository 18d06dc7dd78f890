// The checked arguments of the GPU's kernels for training a ternary layer, whose weights are floats
// that are rounded again in each call.
#pragma once

#include <cstdint>

#include "core/params.h"

namespace trine {

// Quantises each row of x by BitNet's rule, so that x is about codes * units.
struct QuantizeRowsParams {
  Rows x;
  int8_t* codes = nullptr;  // Contiguous rows, padded with zeros to kPackedColumnMultiple.
  float* units = nullptr;
};

// out = (codes * units) @ (trits * scale).T + bias, where the trits and their scale come from the
// float weight by BitNet's absmean rule.
struct RoundedLinearParams {
  Rows weight, out;
  const int8_t* codes = nullptr;  // These two are as QuantizeRowsParams leaves them.
  const float* units = nullptr;
  Floats bias;
  float* scale = nullptr;  // An output.
};

}  // namespace trine
