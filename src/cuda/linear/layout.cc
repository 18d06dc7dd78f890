#include "cuda/linear/layout.h"

#include "quant/trit_words.h"

namespace trine::cuda {
namespace {

// Packs 32 columns of a row, and of the row 8 below it, into one word for each of the four lanes
// that hold them.
TritWords pack_words(const int8_t* upper, const int8_t* lower) {
  using Bytes = uint8_t __attribute__((vector_size(16)));
  const auto bytes =
      reinterpret_cast<Bytes>(load_trits(upper) | load_trits(lower) << 2 |
                              load_trits(upper + 16) << 4 | load_trits(lower + 16) << 6);
  // Move byte 8h + 2t + e to byte 4t + 2e + h. This is written as two shuffles because each is then
  // one SSE2 instruction.
  const auto words = reinterpret_cast<TritWords>(bytes);
  const auto high = reinterpret_cast<Bytes>(__builtin_shufflevector(words, words, 2, 3, 2, 3));
  return reinterpret_cast<TritWords>(
      __builtin_shufflevector(bytes, high, 0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23));
}

}  // namespace

void pack_panel(const int8_t* trits, int64_t columns, uint8_t* panel) {
  for (int64_t chunk = 0; chunk < columns; chunk += kChunkColumns) {
    for (int64_t row = 0; row < 8; ++row) {
      const int8_t* upper = trits + row * columns + chunk;
      TritWords words[4];
      for (int w = 0; w < 4; ++w)
        words[w] = pack_words(upper + 32 * w, upper + 8 * columns + 32 * w);
      transpose(words);
      for (const TritWords lane : words) {
        store_words(lane, panel);
        panel += sizeof(lane);
      }
    }
  }
}

void unpack_panel(const uint8_t* panel, int64_t columns, int8_t* trits) {
  for (int64_t chunk = 0; chunk < columns; chunk += kChunkColumns) {
    for (int64_t lane = 0; lane < 32; ++lane) {
      for (int64_t byte = 0; byte < 16; ++byte, ++panel) {
        const int64_t column = chunk + byte / 4 * 32 + byte % 2 * 8 + lane % 4 * 2 + byte / 2 % 2;
        for (int field = 0; field < 4; ++field) {
          const int code = *panel >> (2 * field);
          trits[(lane / 4 + field % 2 * 8) * columns + column + field / 2 * 16] =
              static_cast<int8_t>((code & 1) - (code & 2));
        }
      }
    }
  }
}

}  // namespace trine::cuda
