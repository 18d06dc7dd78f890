// The CPU's order of trits, and the int8 micro-kernels that read it.
//
// A panel of 16 rows is a run of 64-byte lines, one for each 16 columns. Word r of a line belongs
// to row r, and bits [2j, 2j + 2) of its byte b hold the code (trit + 1) of column 4j + b. So one
// shift and one mask give, for every row at once, four neighbouring columns as bytes: what a
// dot-product instruction multiplies with four broadcast activations. No sum ever crosses lanes.
#pragma once

#include <cstdint>

#include "core/params.h"

namespace trine::cpu {

inline constexpr int kLineColumns = 16;
inline constexpr int kLineBytes = 64;
// A micro-kernel works on the panels of this many rows, and on up to this many tokens.
inline constexpr int kBlockRows = kTritRowMultiple;
inline constexpr int kBlockPanels = kBlockRows / kPanelRows;
inline constexpr int kInt8Tokens = 6;

// The room for one row of x in scratch: its f32 values, or its int8 values with their sums and
// scale. An odd number of cache lines, so that rows do not compete for the same sets.
inline int64_t prepared_row_bytes(const TernaryLinearParams& params) {
  const int64_t columns = params.weight.padded_columns;
  const int64_t bytes =
      params.int8 ? columns + (columns / kScaleGroupMultiple + 2) * 4 : columns * 4;
  return (ceil_div(bytes, kLineBytes) | 1) * kLineBytes;
}

// Each thread's room for the spread codes of one block of rows, or 0 where spreading does not pay:
// it takes many tokens to share the work, and the block must stay in the second-level cache.
inline int64_t spread_bytes(const TernaryLinearParams& params) {
  const bool pays = params.int8 && params.x.count >= 48 && params.weight.padded_columns <= 8192;
  return pays ? kBlockRows * params.weight.padded_columns : 0;
}

}  // namespace trine::cpu
