// Recognises float matrices of the CPU that are already ternary. Nothing is ever rounded.
#pragma once

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "quant/code_matrix.h"

namespace trine {

// The trits with the fewest scales that a TernaryWeight can hold. The search stops at the first
// values that rule it out.
std::optional<CodeMatrix> find_trits(const Tensor& matrix);
// The same, or an error that opens with `what` and points at those values.
CodeMatrix trits_of_dense(const std::string& what, const Tensor& matrix);

// The scales that those two give a matrix of this shape, from the one magnitude of each run of
// kScaleGroupMultiple columns. A GPU measures the magnitudes of a matrix that it holds.
std::optional<GroupScales> fewest_scales(std::span<const float> magnitudes, const Dims& shape);

// The one magnitude of each column, where there is one. It stops as early.
std::optional<std::vector<float>> find_column_scales(const Tensor& matrix);
// The sign of each value, with a scale of 1.
CodeMatrix signs_of(const Tensor& matrix);

}  // namespace trine
