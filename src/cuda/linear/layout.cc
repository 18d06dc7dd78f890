#include "cuda/linear/layout.h"

#include <cstring>

#include "quant/trit_words.h"
#include "runtime/kernels.h"

namespace trine::cuda {
namespace {

// Word `own_word` of each of the four lanes that hold `upper` and the row 8 below it.
template <int kBits>
TritWords pack_words(const int8_t* upper, int64_t columns, int own_word) {
  constexpr int kFields = 8 / kBits;
  TritWords words{};
  for (int field = 0; field < kFields; ++field) {
    const int index = own_word * kFields + field;
    TritWords codes;
    std::memcpy(&codes, upper + index % 2 * 8 * columns + index / 2 * kSliceColumns, sizeof(codes));
    words |= (codes & (0x01010101U * ((1U << kBits) - 1))) << (field * kBits);
  }
  // Move byte 8h + 2t + e to byte 4t + 2e + h. This is written as two shuffles because each is then
  // one SSE2 instruction.
  using Bytes = uint8_t __attribute__((vector_size(16)));
  const auto bytes = reinterpret_cast<Bytes>(words);
  const auto high = reinterpret_cast<Bytes>(__builtin_shufflevector(words, words, 2, 3, 2, 3));
  return reinterpret_cast<TritWords>(
      __builtin_shufflevector(bytes, high, 0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23));
}

template <int kBits>
void pack_panel(const int8_t* codes, int64_t columns, uint8_t* panel) {
  for (int64_t chunk = 0; chunk < columns; chunk += kChunkColumns) {
    for (int plane = 0; plane < chunk_planes(kBits); ++plane) {
      for (int64_t row = 0; row < 8; ++row) {
        TritWords words[4];
        for (int w = 0; w < 4; ++w) {
          words[w] = pack_words<kBits>(codes + row * columns + chunk, columns, 4 * plane + w);
        }
        transpose(words);
        for (const TritWords lane : words) {
          store_words(lane, panel);
          panel += sizeof(lane);
        }
      }
    }
  }
}

template <int kBits>
void unpack_panel(const uint8_t* panel, int64_t columns, int8_t* codes) {
  for (int64_t chunk = 0; chunk < columns; chunk += kChunkColumns, panel += chunk_bytes(kBits)) {
    uint32_t words[chunk_bytes(kBits) / 4];
    std::memcpy(words, panel, sizeof(words));
    for (int row = 0; row < kPanelRows; ++row) {
      for (int column = 0; column < kChunkColumns; ++column) {
        const CodePlace place = place_of(kBits, row, column);
        codes[row * columns + chunk + column] =
            static_cast<int8_t>(code_in(words[place.word], kBits, place));
      }
    }
  }
}

}  // namespace

PanelCodec panel_codec(int bits) {
  if (bits == 2) return {pack_panel<2>, unpack_panel<2>};
  if (bits == 4) return {pack_panel<4>, unpack_panel<4>};
  return {pack_panel<8>, unpack_panel<8>};
}

}  // namespace trine::cuda
