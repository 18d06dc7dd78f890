// Converts one panel between int8 codes and the layout that layout.h describes.
#include "cpu/linear/layout.h"

#include <cstring>

#include "cpu/kernels.h"
#include "quant/trit_words.h"

namespace trine::cpu {
namespace {

// Adds the zero point to each field, which holds a code in two's complement.
template <int kBits>
TritWords add_zero_point(TritWords fields) {
  if constexpr (kBits == 2) {
    // The low bit flips, and carries into the high bit.
    constexpr uint32_t kLowBits = 0x55555555U;
    return fields ^ kLowBits ^ (fields & kLowBits) << 1;
  } else {
    return fields ^ (kBits == 4 ? 0x88888888U : 0x80808080U);
  }
}

// Each round transposes 4 rows by 16 columns, which gives a quarter of 1, 2 or 4 lines.
template <int kBits>
void pack(const int8_t* codes, int64_t columns, uint8_t* panel) {
  constexpr int kFields = 8 / kBits;
  constexpr uint32_t kMask = 0x01010101U * ((1U << kBits) - 1);
  for (int64_t column = 0; column < columns; column += sizeof(TritWords)) {
    for (int64_t row = 0; row < kPanelRows; row += 4) {
      TritWords quads[4];
      for (int i = 0; i < 4; ++i) {
        std::memcpy(&quads[i], codes + (row + i) * columns + column, sizeof(TritWords));
      }
      transpose(quads);
      uint8_t* to = panel + bytes_of_columns(kBits, column) + row * 4;
      for (int first = 0; first < 4; first += kFields, to += kLineBytes) {
        TritWords fields = {};
        for (int j = 0; j < kFields; ++j) fields |= (quads[first + j] & kMask) << j * kBits;
        store_words(add_zero_point<kBits>(fields), to);
      }
    }
  }
}

template <int kBits>
void unpack(const uint8_t* panel, int64_t columns, int8_t* codes) {
  for (int64_t column = 0; column < columns; column += line_columns(kBits), panel += kLineBytes) {
    for (int64_t row = 0; row < kPanelRows; ++row) {
      for (int i = 0; i < line_columns(kBits); ++i) {
        codes[row * columns + column + i] = static_cast<int8_t>(code_at<kBits>(panel + row * 4, i));
      }
    }
  }
}

}  // namespace

PanelCodec panel_codec(int bits) {
  return visit_bits(bits, [](auto width) { return PanelCodec{pack<width()>, unpack<width()>}; });
}

}  // namespace trine::cpu
