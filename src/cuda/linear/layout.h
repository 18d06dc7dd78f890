// The GPU's layout of packed trits, and of the activations that are multiplied with them. As in
// Marlin, the weights are reordered once so that a kernel unpacks them straight into fragments.
//
// The weights are the A operand of mma, one panel (16 rows) at a time. A panel is a series of
// chunks. A chunk is 128 columns, the kernels' step along K, and holds 16 bytes for each of the 32
// lanes. Word w of lane 4g + t holds all that the lane needs of columns [32w, 32w + 32). If the row
// is g + 8r and the column within those 32 is 16c + 8h + 2t + e, the trit is a 2-bit two's
// complement number at bit 16e + 8h + 4c + 2r. One shift and one mask then give a fragment
// register: either two 16-bit floats in their natural order, or four int8 in the order (e, h). Int8
// activations are permuted into that same order as they are quantised.
//
// The activations are the B operand, with one row for each token. A chunk of a row is one or more
// boxes. A box is 128 bytes, the width of a swizzled TMA copy, and holds 128 int8 or 64 16-bit
// floats. An f32 is split into three bf16 terms, so 64 of them take three boxes, one for each term.
#pragma once

#include <cstdint>

#include "core/params.h"

namespace trine::cuda {

inline constexpr int kChunkColumns = kPackedColumnMultiple;
inline constexpr int kChunkBytes = kChunkColumns * kPanelRows / 4;  // One chunk of one panel.
inline constexpr int kBoxBytes = 128;

void pack_panel(const int8_t* trits, int64_t columns, uint8_t* panel);
void unpack_panel(const uint8_t* panel, int64_t columns, int8_t* trits);

}  // namespace trine::cuda
