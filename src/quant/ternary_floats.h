// Recognises float matrices of the CPU that are already ternary.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "quant/code_matrix.h"
#include "quant/fewest_scales.h"

namespace trine {

// The trits with the fewest scales that a TernaryWeight can hold. The search stops at the first
// values that rule it out.
std::optional<CodeMatrix> find_trits(const Tensor& matrix);
// The same, or an error that opens with `what` and points at those values.
CodeMatrix trits_of_dense(const std::string& what, const Tensor& matrix);

// Like find_trits, but a group of 128 columns (or else of 64, or a whole row) may have two
// magnitudes that are one step apart. The rarer is rounded to the commoner, and on a tie the
// smaller to the larger. The step is the last bit of the matrix's type, and that of f16 for f32.
std::optional<CodeMatrix> find_trits_within_a_step(const Tensor& matrix);
// Whether most neighbouring weights have about one magnitude, judging by two or three rows.
bool looks_ternary(const Tensor& matrix);
// Why find_trits_within_a_step gave nothing, as in "[0, 7] is 0.5 beside values of ±0.25".
std::string explain_no_trits(const Tensor& matrix);

// The one magnitude of each column, where there is one. It stops as early.
std::optional<std::vector<float>> find_column_scales(const Tensor& matrix);
// The sign of each value, with a scale of 1.
CodeMatrix signs_of(const Tensor& matrix);

}  // namespace trine
