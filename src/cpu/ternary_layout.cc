#include "cpu/ternary_layout.h"

#include <cstring>

#include "cpu/kernels.h"

namespace trine::cpu {
namespace {

void pack(const int8_t* trits, int64_t columns, uint8_t* panel) {
  for (int64_t column = 0; column < columns; column += kLineColumns) {
    for (int64_t row = 0; row < kPanelRows; ++row, panel += 4) {
      uint32_t fields[4];
      std::memcpy(fields, trits + row * columns + column, sizeof(fields));
      uint32_t word = 0;
      for (unsigned field = 0; field < 4; ++field) {
        word |= (((fields[field] & 0x03030303U) + 0x01010101U) & 0x03030303U) << (2 * field);
      }
      std::memcpy(panel, &word, sizeof(word));
    }
  }
}

void unpack(const uint8_t* panel, int64_t columns, int8_t* trits) {
  for (int64_t column = 0; column < columns; column += kLineColumns) {
    for (int64_t row = 0; row < kPanelRows; ++row, panel += 4) {
      for (int i = 0; i < kLineColumns; ++i) {
        trits[row * columns + column + i] =
            static_cast<int8_t>(((panel[i % 4] >> i / 4 * 2) & 3) - 1);
      }
    }
  }
}

}  // namespace

PanelCodec panel_codec() { return {pack, unpack}; }

}  // namespace trine::cpu
