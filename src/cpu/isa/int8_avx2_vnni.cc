// AVX-VNNI: vpdpbusd on half a line at a time, in 16 registers.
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

void int8_block_avx2_vnni(const Int8Block& block) { dot_block<Avx2Vnni>(block); }
int64_t int8_probe_avx2_vnni(int64_t rounds) { return dot_probe<Avx2Vnni>(rounds); }

}  // namespace trine::cpu
#endif
