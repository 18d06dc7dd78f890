// Sixteen trits at a time, for the host's panel codecs. These vectors are the compiler's own, and
// need no more than SSE2 or NEON.
#pragma once

#include <cstdint>
#include <cstring>

namespace trine {

using TritWords = uint32_t __attribute__((vector_size(16)));

// One trit a byte, as a 2-bit two's complement number with zeros above.
inline TritWords load_trits(const int8_t* trits) {
  TritWords words;
  std::memcpy(&words, trits, sizeof(words));
  return words & 0x03030303U;
}

inline void store_words(TritWords words, uint8_t* to) { std::memcpy(to, &words, sizeof(words)); }

// Swaps word j of vector i with word i of vector j.
inline void transpose(TritWords (&words)[4]) {
  const TritWords low01 = __builtin_shufflevector(words[0], words[1], 0, 4, 1, 5);
  const TritWords low23 = __builtin_shufflevector(words[2], words[3], 0, 4, 1, 5);
  const TritWords high01 = __builtin_shufflevector(words[0], words[1], 2, 6, 3, 7);
  const TritWords high23 = __builtin_shufflevector(words[2], words[3], 2, 6, 3, 7);
  words[0] = __builtin_shufflevector(low01, low23, 0, 1, 4, 5);
  words[1] = __builtin_shufflevector(low01, low23, 2, 3, 6, 7);
  words[2] = __builtin_shufflevector(high01, high23, 0, 1, 4, 5);
  words[3] = __builtin_shufflevector(high01, high23, 2, 3, 6, 7);
}

}  // namespace trine
