// The int8 micro-kernel for AVX2 without VNNI. vpmaddubsw multiplies codes by activations and adds
// adjacent products into 16 bits. The accumulators stay in 16 bits for as long as they cannot
// overflow, and are only then widened to 32.
#ifdef __x86_64__
#include "cpu/isa/int8_avx2.h"

#define TRINE_DOT_TARGET "avx2"
#include "cpu/isa/int8_dot.h"

namespace trine::cpu {
namespace {

struct Avx2 : Avx2Operands {
  using Sums = __v16hi;
  static constexpr int kMostSums = 12;
  static constexpr int kProductsPerStep = 8;

  [[gnu::target(TRINE_DOT_TARGET)]] static Sums dot(Sums sums, __m256i codes, __m256i x) {
    sums += Sums(_mm256_maddubs_epi16(codes, x));
    // This stops the compiler from reassociating the additions, which would spill registers.
    asm("" : "+x"(sums));
    return sums;
  }
  [[gnu::target(TRINE_DOT_TARGET)]] static __v8si widen(Sums sums) {
    return __v8si(_mm256_madd_epi16(__m256i(sums), _mm256_set1_epi16(1)));
  }
};

// Two products of unsigned 8-bit fields could saturate. So the fields are made signed, their signs
// move to the activations, and the magnitudes give at most 2 * 128 * 127, which is widened at once.
struct Avx2Bytes : Avx2Operands {
  using Sums = __v8si;
  static constexpr int kMostSums = 12;

  [[gnu::target(TRINE_DOT_TARGET)]] static Sums dot(Sums sums, __m256i fields, __m256i x) {
    const __m256i codes = fields ^ _mm256_set1_epi8(-128);
    const __m256i pairs = _mm256_maddubs_epi16(_mm256_abs_epi8(codes), _mm256_sign_epi8(x, codes));
    sums += Avx2::widen(Avx2::Sums(pairs));
    asm("" : "+x"(sums));
    return sums;
  }
};

}  // namespace

extern const Int8Kernel kInt8Avx2{.multiply = dot_block<Avx2, Avx2Bytes>,
                                  .probe = dot_probe<Avx2>,
                                  .wants_spread = false,
                                  .byte_bias = 128};

}  // namespace trine::cpu
#endif
