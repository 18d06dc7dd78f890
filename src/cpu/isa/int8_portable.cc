// The int8 micro-kernel for targets with no kernel of their own. It is plain C++ that compilers can
// auto-vectorise, with one accumulator for each byte of a line of weights. That has 16 bits,
// except for 8-bit codes.
#include <algorithm>

#include "cpu/isa/int8_kernel.h"

namespace trine::cpu {
namespace {

template <int kBits, class Partial>
void add_steps(const uint8_t* codes, int64_t steps, const int8_t* x, int32_t* sums) {
  constexpr int kWidth = 16;
  Partial partial[kLineBytes] = {};
  for (int64_t line = 0; line < steps * kStepColumns / line_columns(kBits); ++line) {
    for (int shift = 0; shift < 8; shift += kBits, x += 4) {
      int16_t repeated[kWidth];
      for (int i = 0; i < kWidth; ++i) repeated[i] = int16_t{x[i % 4]};
      for (int first = 0; first < kLineBytes; first += kWidth) {
#pragma omp simd
        for (int i = 0; i < kWidth; ++i) {
          const auto code = static_cast<int16_t>((codes[first + i] >> shift) & ((1 << kBits) - 1));
          partial[first + i] =
              static_cast<Partial>(partial[first + i] + static_cast<int16_t>(code * repeated[i]));
        }
      }
    }
    codes += kLineBytes;
  }
  for (int byte = 0; byte < kLineBytes; ++byte) sums[byte / 4] += partial[byte];
}

template <int kBits>
void multiply(const Int8Block& block) {
  constexpr int64_t kNarrowSteps = steps_in_int16(kBits, kStepColumns / 4);
  using Partial = std::conditional_t<kNarrowSteps == 0, int32_t, int16_t>;
  const int64_t run = kNarrowSteps == 0 ? block.steps : kNarrowSteps;
  for (int64_t token = 0; token < block.tokens; ++token) {
    std::fill_n(block.sums[token], kBlockRows, 0);
    for (int64_t panel = 0; panel < kBlockPanels; ++panel) {
      for (int64_t step = 0; step < block.steps; step += run) {
        const int64_t column = step * kStepColumns;
        add_steps<kBits, Partial>(
            block.codes + panel * block.panel_bytes + bytes_of_columns(kBits, column),
            std::min(run, block.steps - step), block.x + token * block.x_stride + column,
            block.sums[token] + panel * kPanelRows);
      }
    }
  }
}

void portable_block(const Int8Block& block) {
  visit_bits(block.bits, [&](auto bits) { multiply<bits()>(block); });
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
