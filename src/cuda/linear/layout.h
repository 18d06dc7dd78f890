// The GPU's order of trits, and of the activations that are multiplied with them.
//
// Weights are the left operand of mma, 16 rows at a time. A panel is a run of chunks of 128
// columns, each 16 bytes for each of 32 lanes. Word w of lane 4g + t holds all that the lane needs
// of columns [32w, 32w + 32): with the row as g + 8r and the column as 16c + 8h + 2t + e, a trit is
// a 2-bit two's complement number at bit 16e + 8h + 4c + 2r. A shift and a mask then give a pair of
// 16-bit floats in their natural order, or four int8 in the order (e, h), which the activations
// follow as they are quantised.
//
// Activations are the right operand, one row a token. A chunk of a row is one or more boxes of 128
// bytes: 128 int8, or 64 16-bit floats. An f32 is three bf16 terms, so 64 of them take three boxes.
#pragma once

#include <cstdint>

#include "core/params.h"

namespace trine::cuda {

inline constexpr int kChunkColumns = kTritColumnMultiple;
inline constexpr int kChunkBytes = kChunkColumns * kPanelRows / 4;  // Of one panel.
inline constexpr int kBoxBytes = 128;

void pack_panel(const int8_t* trits, int64_t columns, uint8_t* panel);
void unpack_panel(const uint8_t* panel, int64_t columns, int8_t* trits);

}  // namespace trine::cuda
