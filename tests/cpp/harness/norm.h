// The float64 reference of RMSNorm.
#pragma once

#include <cmath>

#include "harness/values.h"

namespace trine::test {

inline constexpr float kEpsilon = 1e-3F;

inline void normalise(double* row, const Values& weight) {
  double squares = 0;
  for (int64_t i = 0; i < weight.size(); ++i) squares += row[i] * row[i];
  const double factor = 1 / std::sqrt(squares / static_cast<double>(weight.size()) + kEpsilon);
  for (int64_t i = 0; i < weight.size(); ++i) row[i] *= factor * weight.data[i];
}

}  // namespace trine::test
