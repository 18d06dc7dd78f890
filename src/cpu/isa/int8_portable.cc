// The int8 micro-kernel for targets with no kernel of their own. It is plain C++ that compilers can
// auto-vectorise, with one 16-bit accumulator for each byte of a line of weights.
#include <algorithm>

#include "cpu/isa/int8_kernel.h"

namespace trine::cpu {
namespace {

// A line adds at most 4 * 2 * 127 to an accumulator (4 fields, a code of 2), so 32 lines fit in
// int16.
constexpr int64_t kLinesInInt16 = 32;

void add_lines(const uint8_t* codes, int64_t lines, const int8_t* x, int32_t* sums) {
  constexpr int kWidth = 16;
  int16_t partial[kLineBytes] = {};
  for (int64_t line = 0; line < lines; ++line, codes += kLineBytes, x += kLineColumns) {
    for (int field = 0; field < 4; ++field) {
      int16_t repeated[kWidth];
      for (int i = 0; i < kWidth; ++i) repeated[i] = int16_t{x[4 * field + i % 4]};
      for (int first = 0; first < kLineBytes; first += kWidth) {
#pragma omp simd
        for (int i = 0; i < kWidth; ++i) {
          const auto code = static_cast<int16_t>((codes[first + i] >> (2 * field)) & 3);
          partial[first + i] = static_cast<int16_t>(partial[first + i] + code * repeated[i]);
        }
      }
    }
  }
  for (int byte = 0; byte < kLineBytes; ++byte) sums[byte / 4] += partial[byte];
}

void portable_block(const Int8Block& block) {
  for (int64_t token = 0; token < block.tokens; ++token) {
    std::fill_n(block.sums[token], kBlockRows, 0);
    for (int64_t panel = 0; panel < kBlockPanels; ++panel) {
      for (int64_t line = 0; line < block.lines; line += kLinesInInt16) {
        add_lines(block.codes + panel * block.panel_bytes + line * kLineBytes,
                  std::min(kLinesInInt16, block.lines - line),
                  block.x + token * block.x_stride + line * kLineColumns,
                  block.sums[token] + panel * kPanelRows);
      }
    }
  }
}

int64_t portable_probe(int64_t rounds) {
  constexpr int kLanes = 8;
  constexpr int kChains = 12;
  using Sums [[gnu::vector_size(2 * kLanes)]] = uint16_t;
  Sums x = {1, 2, 3, 5, 8, 13, 21, 34};
  Sums sums[kChains] = {};
  for (int64_t round = 0; round < rounds; ++round) {
#pragma GCC unroll 12
    for (Sums& chain : sums) {
      TRINE_PIN_VECTOR(x);
      Sums sum = chain + x * x;
      TRINE_PIN_VECTOR(sum);
      chain = sum;
    }
  }
  return rounds * kChains * kLanes * 2;
}

}  // namespace

extern const Int8Kernel kInt8Portable{
    .multiply = portable_block, .probe = portable_probe, .wants_spread = false};

}  // namespace trine::cpu
