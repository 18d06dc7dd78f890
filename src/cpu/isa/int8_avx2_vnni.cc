// The int8 micro-kernel for AVX-VNNI. Each vpdpbusd covers half a line of weights (8 rows), and
// there are only 16 vector registers.
#ifdef __x86_64__
#include "cpu/isa/int8_avx2.h"

#define TRINE_DOT_TARGET "avx2,avxvnni"
#include "cpu/isa/int8_dot.h"

namespace trine::cpu {
namespace {

struct Avx2Vnni : Avx2Operands {
  using Sums = __v8si;
  static constexpr int kMostSums = 12;

  [[gnu::target(TRINE_DOT_TARGET)]] static Sums dot(Sums sums, __m256i codes, __m256i x) {
    return Sums(_mm256_dpbusd_avx_epi32(__m256i(sums), codes, x));
  }
};

}  // namespace

extern const Int8Kernel kInt8Avx2Vnni{
    .multiply = dot_block<Avx2Vnni>, .probe = dot_probe<Avx2Vnni>, .wants_spread = true};

}  // namespace trine::cpu
#endif
