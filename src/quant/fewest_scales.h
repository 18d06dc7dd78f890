#pragma once

#include <cstdint>
#include <optional>
#include <span>

#include "core/params.h"
#include "quant/code_matrix.h"

namespace trine {

// Merges the scales of a ternary matrix, one for each block of `width` columns, into the largest
// groups of equal ones: the whole matrix, whole rows, or runs of blocks. A scale of 0 marks a block
// whose trits are all 0, which suits any group. There is no result if a row needs several groups
// and its last block is short.
std::optional<GroupScales> fewest_scales(std::span<const float> scales, const Dims& shape,
                                         int64_t width = kScaleGroupMultiple);

}  // namespace trine
