// The int8 micro-kernel for AVX-512 VNNI. A line of weights (16 rows) fills one register, and
// vpdpbusd adds four products directly to each row's 32-bit accumulator.
#ifdef __x86_64__
#include <immintrin.h>

#define TRINE_DOT_TARGET "avx512f,avx512bw,avx512vnni"
#include "cpu/isa/int8_dot.h"

namespace trine::cpu {
namespace {

struct Avx512Vnni {
  using Sums = __v16si;
  static constexpr int kMostSums = 24;

  template <int kBits>
  [[gnu::target(TRINE_DOT_TARGET)]] static __m512i codes(const uint8_t* words, int field) {
    const __m512i bytes = _mm512_load_si512(words);
    if constexpr (kBits == 8) return bytes;
    return _mm512_srli_epi16(bytes, kBits * field) & _mm512_set1_epi8(kBits == 2 ? 3 : 15);
  }
  [[gnu::target(TRINE_DOT_TARGET)]] static __m512i broadcast(int32_t four) {
    return _mm512_set1_epi32(four);
  }
  [[gnu::target(TRINE_DOT_TARGET)]] static Sums dot(Sums sums, __m512i codes, __m512i x) {
    return Sums(_mm512_dpbusd_epi32(__m512i(sums), codes, x));
  }
};

}  // namespace

extern const Int8Kernel kInt8Avx512Vnni{
    .multiply = dot_block<Avx512Vnni>, .probe = dot_probe<Avx512Vnni>, .wants_spread = true};

}  // namespace trine::cpu
#endif
