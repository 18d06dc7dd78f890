// The operand loads that the AVX2 and AVX-VNNI micro-kernels share. int8_dot.h describes them.
#pragma once

#include <immintrin.h>

#include <cstdint>

namespace trine::cpu {

struct Avx2Operands {
  template <int kBits>
  [[gnu::target("avx2")]] static __m256i codes(const uint8_t* words, int field) {
    const __m256i bytes = _mm256_load_si256(reinterpret_cast<const __m256i*>(words));
    if constexpr (kBits == 8) return bytes;
    return _mm256_srli_epi16(bytes, kBits * field) & _mm256_set1_epi8(kBits == 2 ? 3 : 15);
  }
  [[gnu::target("avx2")]] static __m256i broadcast(int32_t four) { return _mm256_set1_epi32(four); }
};

}  // namespace trine::cpu
