// Rounds float matrices of the CPU to integer weights.
#pragma once

#include <cstdint>
#include <string>

#include "quant/code_matrix.h"

namespace trine {

// The scale of a group is found at once, and its codes are rounded as the rows are read. `group` is
// the number of columns that share a scale, or 0 for whole rows. `what` opens the message of each
// error.
CodeMatrix round_to_integers(const std::string& what, const Tensor& matrix, int bits,
                             int64_t group);

}  // namespace trine
