// Converts one panel between int8 trits and the layout that layout.h describes.
#include "cpu/linear/layout.h"

#include "cpu/kernels.h"
#include "quant/trit_words.h"

namespace trine::cpu {
namespace {

void pack(const int8_t* trits, int64_t columns, uint8_t* panel) {
  for (int64_t column = 0; column < columns; column += kLineColumns) {
    for (int64_t row = 0; row < kPanelRows; row += 4, panel += sizeof(TritWords)) {
      TritWords fields[4];
      for (int i = 0; i < 4; ++i) fields[i] = load_trits(trits + (row + i) * columns + column);
      transpose(fields);
      const TritWords twos = fields[0] | fields[1] << 2 | fields[2] << 4 | fields[3] << 6;
      // Each field holds a trit in two's complement, and adding 1 makes it a code: the low bit
      // flips, and carries into the high bit.
      constexpr uint32_t kLowBits = 0x55555555U;
      store_words(twos ^ kLowBits ^ (twos & kLowBits) << 1, panel);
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

PanelCodec panel_codec(int /*bits*/) { return {pack, unpack}; }

}  // namespace trine::cpu
