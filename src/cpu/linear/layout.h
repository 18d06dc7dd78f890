// The CPU's memory layout for ternary weights, and the sizes of the ternary layer's scratch.
//
// A trit is stored as a 2-bit code, trit + 1. A panel (16 weight rows) is a sequence of 64-byte
// lines, each holding 16 columns of all its rows. The 32-bit word r of a line belongs to row r.
// Field j of the word's byte b, which is bits [2j, 2j + 2), holds the code of column 4j + b.
//
// One shift and one mask therefore give four adjacent columns of every row as bytes. That is the
// operand which a VNNI-style dot product multiplies by four broadcast activations. Each row stays
// in its own lane, so no horizontal sum is needed.
#pragma once

#include <cstdint>

#include "core/params.h"

namespace trine::cpu {

inline constexpr int kLineColumns = 16;
inline constexpr int kLineBytes = 64;
// One call of a micro-kernel covers a block of kBlockRows weight rows and up to kInt8Tokens tokens.
inline constexpr int kBlockRows = kPackedRowMultiple;
inline constexpr int kBlockPanels = kBlockRows / kPanelRows;
inline constexpr int kInt8Tokens = 6;

// The scratch for one row of x, which holds its f32 values, or its int8 values with their prefix
// sums and scale. The size is an odd number of cache lines, so that rows do not map to the same
// cache sets.
inline int64_t prepared_row_bytes(const PackedLinearParams& params) {
  const int64_t columns = params.weight.padded_columns;
  const int64_t bytes =
      params.int8 ? columns + (columns / kScaleGroupMultiple + 2) * 4 : columns * 4;
  return (ceil_div(bytes, kLineBytes) | 1) * kLineBytes;
}

// The scratch that each thread needs to spread a block of weight rows, which means to unpack its
// codes to one a byte. It is 0 where that does not pay: it takes many tokens to amortise the
// unpacking, and the unpacked block must fit in L2.
inline int64_t spread_bytes(const PackedLinearParams& params) {
  const bool pays = params.int8 && params.x.count >= 48 && params.weight.padded_columns <= 8192;
  return pays ? kBlockRows * params.weight.padded_columns : 0;
}

}  // namespace trine::cpu
