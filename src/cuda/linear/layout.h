// The GPU's layout of packed weights, and of the activations that are multiplied with them. As in
// Marlin, the weights are reordered once so that a kernel unpacks them straight into fragments.
//
// The weights are the A operand of mma, one panel (16 rows) at a time. A panel is a series of
// chunks. A chunk is 128 columns, the kernels' step along K, and is made of slices of 16 columns.
// It is stored as one, two or four planes, for codes of 2, 4 or 8 bits. A plane holds four 32-bit
// words for each of the 32 lanes, so a lane reads its part with one load.
//
// Lane 4g + t holds rows g + 8r, and columns 8h + 2t + e of each slice. Whatever the width, such a
// code is a two's complement number in byte 2e + h of its word; place_of() has the rest. One shift
// and one mask then give a fragment register: either two 16-bit floats in their natural order, or
// four int8 in the order (e, h). Int8 activations are permuted into that same order as they are
// quantised.
//
// The activations are the B operand, with one row for each token. A chunk of a row is one or more
// boxes. A box is 128 bytes, the width of a swizzled TMA copy, and holds 128 int8 or 64 16-bit
// floats. An f32 is split into three bf16 terms, so 64 of them take three boxes, one for each term.
#pragma once

#include <cstdint>

#include "core/params.h"

namespace trine {
struct PanelCodec;
}

namespace trine::cuda {

inline constexpr int kChunkColumns = kPackedColumnMultiple;
inline constexpr int kSliceColumns = 16;
inline constexpr int kChunkSlices = kChunkColumns / kSliceColumns;
inline constexpr int kPlaneBytes = 32 * 16;
inline constexpr int kBoxBytes = 128;

// A dense matrix stays row-major, and its chunks are one box wide.
TRINE_HOST_DEVICE constexpr int chunk_columns(int bits) {
  return bits == kDenseBits ? kBoxBytes / 2 : kChunkColumns;
}
TRINE_HOST_DEVICE constexpr int chunk_planes(int bits) { return bits / 2; }
// One chunk of one panel.
TRINE_HOST_DEVICE constexpr int chunk_bytes(int bits) {
  return chunk_columns(bits) * kPanelRows * bits / 8;
}

struct CodePlace {
  int word;   // Among the 32-bit words of the chunk.
  int shift;  // The position of the code's lowest bit.
};

// `row` is counted within the panel, and `column` within the chunk.
TRINE_HOST_DEVICE constexpr CodePlace place_of(int bits, int row, int column) {
  // A lane's codes fill the fields of a byte, and then its words, in the order (slice, r).
  const int bit = (column / kSliceColumns * 2 + row / 8) * bits;
  const int own_word = bit / 8;
  const int lane = 4 * (row % 8) + column / 2 % 4;
  return {(own_word / 4 * 32 + lane) * 4 + own_word % 4,
          16 * (column % 2) + 8 * (column / 8 % 2) + bit % 8};
}

// The code at a place, from the word that holds it.
TRINE_HOST_DEVICE constexpr int code_in(uint32_t word, int bits, CodePlace place) {
  return static_cast<int32_t>(word << (32 - bits - place.shift)) >> (32 - bits);
}

PanelCodec panel_codec(int bits);

}  // namespace trine::cuda
