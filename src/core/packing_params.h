// The checked arguments of the kernels that pack a weight on the device that holds its source.
#pragma once

#include <cstdint>

#include "core/params.h"

namespace trine {

// The range of a code. Trits leave one value of their two bits unused.
TRINE_HOST_DEVICE inline int most_code(int bits) { return (1 << (bits - 1)) - 1; }
TRINE_HOST_DEVICE inline int least_code(int bits) { return bits == 2 ? -1 : -most_code(bits) - 1; }

// What the scale of a block of floats is found from. Each is NaN if a value is not finite.
enum class Statistic {
  kMagnitudeSum,
  kSharedMagnitude,  // The one magnitude of the nonzero values, or NaN if they have several.
  kLeastScale,       // See least_scale().
};

// The least scale at which signed codes of so many bits clip neither end of a group. Both ends are
// given as magnitudes.
TRINE_HOST_DEVICE inline float least_scale(float most_positive, float most_negative, int bits) {
  const float above = most_positive / static_cast<float>(most_code(bits));
  const float below = most_negative / static_cast<float>(-least_code(bits));
  return above > below ? above : below;
}

struct MeasureParams {
  Rows matrix;  // Floats [N, K].
  Statistic statistic = Statistic::kMagnitudeSum;
  int bits = 2;
  int64_t block_columns = 0;  // The last block of a row may have fewer.
  double* out = nullptr;      // [N, blocks]
};

// How a source matrix holds the codes.
enum class Encoding {
  kInt8,
  kRow2,  // This and the next are the packings of PackedFormat.
  kHf,
  kFloats,  // A code is the nearest to the value over its scale, with ties to even.
};

struct PackParams {
  Rows source;
  Encoding encoding = Encoding::kInt8;
  WeightPanels weight;         // Its scales are in place already.
  uint8_t* codes = nullptr;    // Its panels, which are all written.
  int32_t* refused = nullptr;  // Set to 1 if the source holds a code out of range.
};

}  // namespace trine
