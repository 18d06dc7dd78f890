// The generic int8 micro-kernel, for instruction sets that take the dot product of the four bytes
// in each 32-bit lane. Its register tile is one or more panels by all the tokens of an Int8Block,
// and the loop runs along the columns, one line of weights at a time. cpu/linear/layout.h defines
// lines, fields and codes.
//
// A target attribute cannot depend on a template argument, so the including file first defines
// TRINE_DOT_TARGET as the attribute's string. It then describes its instructions in a struct:
//
//   Sums                   the accumulator type: a vector with 32 bits for each weight row
//   kMostSums              how many accumulators fit in registers beside the operands
//   codes(words, field)    loads a vector from `words`, and extracts one field of each byte
//   broadcast(four)        copies four int8 activations to every lane
//   dot(sums, codes, x)    sums + the dot product of each lane's four bytes
//
// If a lane holds 16-bit partial sums instead of one int32, the struct also has:
//
//   kMostLines             how many lines can be accumulated without overflow
//   widen(sums)            adds up each lane's partial sums as int32
#pragma once

#include <algorithm>
#include <bit>
#include <cstring>

#include "cpu/isa/int8_kernel.h"

namespace trine::cpu {

inline constexpr int64_t kPrefetchLines = 16;

template <class Isa>
concept NarrowSums = requires { Isa::kMostLines; };

template <class Isa, int kPanels, int kTokens, bool kSpread>
[[gnu::target(TRINE_DOT_TARGET)]] void dot_lines(const Int8Block& block, int64_t first_panel,
                                                 int64_t begin, int64_t end) {
  using Sums = typename Isa::Sums;
  constexpr int kLineVectors = kLineBytes / sizeof(Sums);
  constexpr int kVectors = kPanels * kLineVectors;
  constexpr int kStepBytes = kSpread ? 4 * kLineBytes : kLineBytes;
  const int64_t panel_bytes = block.panel_bytes;
  const int64_t x_stride = block.x_stride;
  const uint8_t* codes = block.codes + first_panel * panel_bytes + begin * kStepBytes;
  const int8_t* x = block.x + begin * kLineColumns;
  Sums sums[kTokens][kVectors] = {};
  for (int64_t line = begin; line < end; ++line, codes += kStepBytes, x += kLineColumns) {
    // A panel is too short for the hardware prefetcher to get ahead. Near its end, the software
    // prefetch therefore moves on to the matching panel in the next block of rows.
    const int64_t ahead =
        kPrefetchLines * kLineBytes +
        (line + kPrefetchLines < block.lines_left ? 0 : (kBlockPanels - 1) * panel_bytes);
#pragma GCC unroll 4
    for (int panel = 0; panel < (kSpread ? 0 : kPanels); ++panel) {
      __builtin_prefetch(codes + panel * panel_bytes + ahead);
    }
#pragma GCC unroll 4
    for (int field = 0; field < 4; ++field) {
#pragma GCC unroll 4
      for (int panel = 0; panel < (kSpread ? kPanels : 0); ++panel) {
        __builtin_prefetch(codes + panel * panel_bytes + 2 * kStepBytes + field * kLineBytes);
      }
#pragma GCC unroll 24
      for (int i = 0; i < kTokens * kVectors; ++i) {
        // The operands of the inner index stay in registers, so the shorter dimension is the inner
        // one.
        const int token = kTokens < kVectors ? i % kTokens : i / kVectors;
        const int v = kTokens < kVectors ? i / kTokens : i % kVectors;
        const uint8_t* words =
            codes + v / kLineVectors * panel_bytes + v % kLineVectors * sizeof(Sums);
        int32_t four = 0;
        std::memcpy(&four, x + token * x_stride + field * sizeof(four), sizeof(four));
        auto operand = Isa::codes(words, field);
        if constexpr (kSpread) std::memcpy(&operand, words + field * kLineBytes, sizeof(operand));
        sums[token][v] = Isa::dot(sums[token][v], operand, Isa::broadcast(four));
      }
      // This makes the next field reload the packed weights, because no registers are free to hold
      // them.
      asm("" : "+r"(codes));
    }
  }
#pragma GCC unroll 24
  for (int i = 0; i < kTokens * kVectors; ++i) {
    int32_t* to = block.sums[i / kVectors] + first_panel * kPanelRows +
                  i % kVectors * (kPanelRows / kLineVectors);
    if constexpr (NarrowSums<Isa>) {
      auto total = Isa::widen(sums[i / kVectors][i % kVectors]);
      decltype(total) earlier = {};
      if (begin > 0) std::memcpy(&earlier, to, sizeof(earlier));
      total += earlier;
      std::memcpy(to, &total, sizeof(total));
    } else {
      const Sums total = sums[i / kVectors][i % kVectors];
      std::memcpy(to, &total, sizeof(total));
    }
  }
}

template <class Isa, int kTokens = kInt8Tokens>
[[gnu::target(TRINE_DOT_TARGET)]] void dot_block(const Int8Block& block) {
  if constexpr (kTokens > 1) {
    if (block.tokens < kTokens) return dot_block<Isa, kTokens - 1>(block);
  }
  // Fewer tokens leave registers for more panels, which keeps more memory streams in flight.
  constexpr size_t kFit = Isa::kMostSums * sizeof(typename Isa::Sums) / kLineBytes / kTokens;
  constexpr int kPanels = std::min<size_t>(std::bit_floor(kFit), kBlockPanels);
  int64_t run = block.lines;
  if constexpr (NarrowSums<Isa>) run = Isa::kMostLines;
  for (int64_t panel = 0; panel < kBlockPanels; panel += kPanels) {
    for (int64_t line = 0; line < block.lines; line += run) {
      const int64_t end = std::min(line + run, block.lines);
      if (block.spread) {
        dot_lines<Isa, kPanels, kTokens, true>(block, panel, line, end);
      } else {
        dot_lines<Isa, kPanels, kTokens, false>(block, panel, line, end);
      }
    }
  }
}

template <class Isa>
[[gnu::target(TRINE_DOT_TARGET)]] int64_t dot_probe(int64_t rounds) {
  using Sums = typename Isa::Sums;
  alignas(kLineBytes) uint8_t words[kLineBytes];
  std::memset(words, 1, sizeof(words));
  const auto codes = Isa::codes(words, 0);
  auto x = Isa::broadcast(0x25DB59A7);  // Adjacent bytes cancel, so no sum overflows.
  Sums sums[Isa::kMostSums] = {};
  for (int64_t round = 0; round < rounds; ++round) {
#pragma GCC unroll 24
    for (Sums& chain : sums) {
      TRINE_PIN_VECTOR(x);
      Sums sum = Isa::dot(chain, codes, x);
      TRINE_PIN_VECTOR(sum);
      chain = sum;
    }
  }
  return rounds * Isa::kMostSums * 2 * int64_t{sizeof(Sums)};
}

}  // namespace trine::cpu
