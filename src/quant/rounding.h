// Rounds float matrices of the CPU to integer weights.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "quant/code_matrix.h"

namespace trine {

// The scale of a group is found at once, and its codes are rounded as the rows are read. `group` is
// the number of columns that share a scale, or 0 for whole rows. `what` opens the message of each
// error.
CodeMatrix round_to_integers(const std::string& what, const Tensor& matrix, int bits,
                             int64_t group);

// The scales that it gives a matrix of this shape, from the least_scale() of each group. They are
// rounded up to values that bf16 holds, and f16 too if they lie in its range. They can then be
// stored in 16 bits, and folded into 16-bit weights with a single rounding.
GroupScales integer_scales(std::vector<float> scales, const Dims& shape, int64_t group);

}  // namespace trine
