// A line is one register, and vpdpbusd adds four products straight into each row's 32-bit sum.
#include "cpu/ternary_layout.h"

#ifdef __x86_64__
#include <immintrin.h>

#include <cstring>

namespace trine::cpu {
namespace {

template <int kTokens>
[[gnu::target("avx512f,avx512bw,avx512vnni")]] void multiply(const Int8Block& block) {
  const __m512i mask = _mm512_set1_epi8(3);
  __m512i sums[kTokens][kBlockPanels] = {};
  for (int64_t line = 0; line < block.lines; ++line) {
    const uint8_t* lines = block.codes + line * kLineBytes;
#pragma GCC unroll 4
    for (int64_t panel = 0; panel < kBlockPanels; ++panel) {
      __builtin_prefetch(lines + panel * block.panel_bytes + int64_t{8} * kLineBytes);
    }
#pragma GCC unroll 4
    for (int field = 0; field < 4; ++field) {
      __m512i codes[kBlockPanels];
#pragma GCC unroll 4
      for (int64_t panel = 0; panel < kBlockPanels; ++panel) {
        const __m512i words = _mm512_load_si512(lines + panel * block.panel_bytes);
        codes[panel] = _mm512_and_si512(_mm512_srli_epi16(words, 2 * field), mask);
      }
#pragma GCC unroll 6
      for (int64_t token = 0; token < kTokens; ++token) {
        int32_t four = 0;
        std::memcpy(&four, block.x + token * block.x_stride + (line * 4 + field) * 4, 4);
        const __m512i x = _mm512_set1_epi32(four);
#pragma GCC unroll 4
        for (int panel = 0; panel < kBlockPanels; ++panel) {
          sums[token][panel] = _mm512_dpbusd_epi32(sums[token][panel], codes[panel], x);
        }
      }
    }
  }
#pragma GCC unroll 24
  for (int64_t i = 0; i < int64_t{kTokens} * kBlockPanels; ++i) {
    _mm512_storeu_si512(block.sums[i / kBlockPanels] + i % kBlockPanels * kPanelRows,
                        sums[i / kBlockPanels][i % kBlockPanels]);
  }
}

}  // namespace

void int8_block_avx512_vnni(const Int8Block& block) {
  static constexpr void (*kByTokens[kInt8Tokens])(const Int8Block&) = {
      multiply<1>, multiply<2>, multiply<3>, multiply<4>, multiply<5>, multiply<6>};
  kByTokens[block.tokens - 1](block);
}

}  // namespace trine::cpu
#endif
