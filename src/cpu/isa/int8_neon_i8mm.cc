// The int8 micro-kernel for Arm's matrix extension. One usmmla multiplies 2 weight rows by 2 tokens
// over 8 columns, which is twice the work of a dot product. A line holds four columns of a row side
// by side, so two such quads are interleaved to make the operand. The register tile is one panel by
// up to three pairs of tokens.
#ifdef __aarch64__
#include <arm_neon.h>

#include <algorithm>

#include "cpu/isa/int8_kernel.h"

#ifdef __clang__
#define TRINE_I8MM [[gnu::target("i8mm")]]
#else
#define TRINE_I8MM [[gnu::target("arch=armv8.2-a+i8mm")]]
#endif

namespace trine::cpu {

extern const Int8Kernel kInt8NeonDot;

namespace {

constexpr int kRowPairs = kPanelRows / 2;

// The lanes of the result are row 0 by both tokens, and then row 1 by both. This is inline assembly
// for the reasons given in int8_neon_dot.cc.
TRINE_I8MM inline void add_products(int32x4_t& sums, uint32x4_t rows, int8x16_t tokens) {
  asm volatile("usmmla %0.4s, %1.16b, %2.16b" : "+w"(sums) : "w"(rows), "w"(tokens));
}

// Four columns of four rows. `quad` counts from the start of a step.
template <int kBits>
uint32x4_t load_quad(const uint8_t* words, int quad) {
  constexpr int kFields = 8 / kBits;
  const uint8x16_t bytes = vld1q_u8(words + ptrdiff_t{quad / kFields} * kLineBytes);
  const uint8x16_t mask = vdupq_n_u8((1 << kBits) - 1);
  return vreinterpretq_u32_u8((bytes >> (quad % kFields * kBits)) & mask);
}

template <int kBits, int kTokenPairs>
TRINE_I8MM void multiply_panel(const Int8Block& block, int64_t panel) {
  constexpr int64_t kStepBytes = bytes_of_columns(kBits, kStepColumns);
  const uint8_t* codes = block.codes + panel * block.panel_bytes;
  // An odd token is paired with itself.
  const int8_t* x[2 * kTokenPairs];
  for (int token = 0; token < 2 * kTokenPairs; ++token) {
    x[token] = block.x + std::min(token, block.tokens - 1) * block.x_stride;
  }
  int32x4_t sums[kTokenPairs][kRowPairs] = {};
  for (int64_t step = 0; step < block.steps; ++step, codes += kStepBytes) {
    __builtin_prefetch(codes +
                       prefetch_distance(block.bytes_left - step * kStepBytes, block.panel_bytes));
#pragma GCC unroll 2
    for (int quad = 0; quad < kStepColumns / 4; quad += 2) {
      const int64_t column = step * kStepColumns + int64_t{quad} * 4;
      int8x16_t tokens[kTokenPairs];
#pragma GCC unroll 3
      for (int pair = 0; pair < kTokenPairs; ++pair) {
        tokens[pair] =
            vcombine_s8(vld1_s8(x[2 * pair] + column), vld1_s8(x[2 * pair + 1] + column));
      }
#pragma GCC unroll 4
      for (int64_t rows = 0; rows < kRowPairs; rows += 2) {
        const uint32x4_t first = load_quad<kBits>(codes + rows * 8, quad);
        const uint32x4_t second = load_quad<kBits>(codes + rows * 8, quad + 1);
#pragma GCC unroll 3
        for (int pair = 0; pair < kTokenPairs; ++pair) {
          add_products(sums[pair][rows], vzip1q_u32(first, second), tokens[pair]);
          add_products(sums[pair][rows + 1], vzip2q_u32(first, second), tokens[pair]);
        }
      }
    }
  }
#pragma GCC unroll 3
  for (int64_t pair = 0; pair < kTokenPairs; ++pair) {
#pragma GCC unroll 4
    for (int64_t rows = 0; rows < kRowPairs; rows += 2) {
      const int64_t row = panel * kPanelRows + 2 * rows;
      vst1q_s32(block.sums[2 * pair] + row, vuzp1q_s32(sums[pair][rows], sums[pair][rows + 1]));
      vst1q_s32(block.sums[2 * pair + 1] + row, vuzp2q_s32(sums[pair][rows], sums[pair][rows + 1]));
    }
  }
}

void multiply(const Int8Block& block) {
  static_assert(kInt8Tokens == 6);
  visit_bits(block.bits, [&](auto bits) {
    const auto kernel = block.tokens <= 2   ? multiply_panel<bits(), 1>
                        : block.tokens <= 4 ? multiply_panel<bits(), 2>
                                            : multiply_panel<bits(), 3>;
    for (int64_t panel = 0; panel < kBlockPanels; ++panel) kernel(block, panel);
  });
}

TRINE_I8MM int64_t probe(int64_t rounds) {
  constexpr int kChains = 24;
  int32x4_t sums[kChains] = {};
  for (int64_t round = 0; round < rounds; ++round) {
#pragma GCC unroll 24
    for (int32x4_t& chain : sums) add_products(chain, vdupq_n_u32(0x01020102), vdupq_n_s8(37));
  }
  return rounds * kChains * 2 * 2 * 8 * 2;
}

}  // namespace

extern const Int8Kernel kInt8NeonI8mm{.multiply = multiply,
                                      .probe = probe,
                                      .wants_spread = true,
                                      .least_tokens = 2,
                                      .fallback = &kInt8NeonDot};

}  // namespace trine::cpu
#endif
