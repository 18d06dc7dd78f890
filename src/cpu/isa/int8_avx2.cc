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
  // A line adds at most 4 * 2 * 2 * 127 to an accumulator (4 fields, 2 products, a code of 2), so
  // 16 lines fit in int16.
  static constexpr int64_t kMostLines = 16;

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

}  // namespace

extern const Int8Kernel kInt8Avx2{
    .multiply = dot_block<Avx2>, .probe = dot_probe<Avx2>, .wants_spread = false};

}  // namespace trine::cpu
#endif
