// vpmaddubsw multiplies codes by activations and adds pairs into 16 bits, where the sums stay for
// as long as they cannot overflow. Few tokens leave registers for more panels, and so more streams.
#include "cpu/ternary_layout.h"

#ifdef __x86_64__
#include <immintrin.h>

#include <algorithm>
#include <cstring>

namespace trine::cpu {
namespace {

// A line adds at most 4 * 2 * 2 * 127 to a sum.
constexpr int64_t kLinesInInt16 = 16;

template <int kPanels, int kTokens>
[[gnu::target("avx2")]] void add_lines(const Int8Block& block, int64_t panel, int64_t first,
                                       int64_t end) {
  constexpr int kVectors = 2 * kPanels;
  const uint8_t* codes = block.codes + panel * block.panel_bytes;
  const __m256i mask = _mm256_set1_epi8(3);
  __m256i sums[kTokens][kVectors] = {};
  for (int64_t line = first; line < end; ++line) {
#pragma GCC unroll 4
    for (int64_t p = 0; p < kPanels; ++p) {
      __builtin_prefetch(codes + p * block.panel_bytes + (line + 8) * kLineBytes);
    }
#pragma GCC unroll 4
    for (int field = 0; field < 4; ++field) {
#pragma GCC unroll 4
      for (int64_t p = 0; p < kPanels; ++p) {
        const auto* words =
            reinterpret_cast<const __m256i*>(codes + p * block.panel_bytes + line * kLineBytes);
        const __m256i low = _mm256_and_si256(_mm256_srli_epi16(words[0], 2 * field), mask);
        const __m256i high = _mm256_and_si256(_mm256_srli_epi16(words[1], 2 * field), mask);
#pragma GCC unroll 6
        for (int64_t token = 0; token < kTokens; ++token) {
          int32_t four = 0;
          std::memcpy(&four, block.x + token * block.x_stride + (line * 4 + field) * 4, 4);
          const __m256i x = _mm256_set1_epi32(four);
          __m256i* sum = &sums[token][2 * p];
          sum[0] = _mm256_add_epi16(sum[0], _mm256_maddubs_epi16(low, x));
          sum[1] = _mm256_add_epi16(sum[1], _mm256_maddubs_epi16(high, x));
          // Keeps the compiler from regrouping the additions, which spills.
          asm("" : "+x"(sum[0]), "+x"(sum[1]));
        }
      }
    }
  }
#pragma GCC unroll 12
  for (int i = 0; i < kTokens * kVectors; ++i) {
    auto* to =
        reinterpret_cast<__m256i*>(block.sums[i / kVectors] + panel * kPanelRows) + i % kVectors;
    const __m256i wide = _mm256_madd_epi16(sums[i / kVectors][i % kVectors], _mm256_set1_epi16(1));
    _mm256_storeu_si256(to, first == 0 ? wide : _mm256_add_epi32(_mm256_loadu_si256(to), wide));
  }
}

template <int kPanels, int kTokens>
[[gnu::target("avx2")]] void multiply(const Int8Block& block) {
  for (int64_t panel = 0; panel < kBlockPanels; panel += kPanels) {
    for (int64_t line = 0; line < block.lines; line += kLinesInInt16) {
      add_lines<kPanels, kTokens>(block, panel, line, std::min(line + kLinesInInt16, block.lines));
    }
  }
}

}  // namespace

void int8_block_avx2(const Int8Block& block) {
  static constexpr void (*kByTokens[kInt8Tokens])(const Int8Block&) = {
      multiply<4, 1>, multiply<2, 2>, multiply<1, 3>,
      multiply<1, 4>, multiply<1, 5>, multiply<1, 6>};
  kByTokens[block.tokens - 1](block);
}

}  // namespace trine::cpu
#endif
