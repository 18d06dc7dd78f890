// The generic int8 micro-kernel, for instruction sets that take the dot product of the four bytes
// in each 32-bit lane. Its register tile is one or more panels by all the tokens of an Int8Block,
// and the loop runs along the columns, one step at a time. cpu/linear/layout.h defines
// lines, fields and codes.
//
// A target attribute cannot depend on a template argument, so the including file first defines
// TRINE_DOT_TARGET as the attribute's string. It then describes its instructions in a struct:
//
//   Sums                        the accumulator type: a vector with 32 bits for each weight row
//   kMostSums                   how many accumulators fit in registers beside the operands
//   codes<kBits>(words, field)  loads a vector from `words`, and extracts one field of each byte
//   broadcast(four)             copies four int8 activations to every lane
//   dot(sums, codes, x)         sums + the dot product of each lane's four bytes
//
// If a lane holds 16-bit partial sums instead of one int32, the struct also has:
//
//   kProductsPerStep            how many products a step adds to each partial sum
//   widen(sums)                 adds up each lane's partial sums as int32
#pragma once

#include <algorithm>
#include <bit>
#include <cstring>

#include "cpu/isa/int8_kernel.h"

namespace trine::cpu {

template <class Isa>
concept NarrowSums = requires { Isa::kProductsPerStep; };

inline int32_t four_at(const int8_t* x) {
  int32_t four = 0;
  std::memcpy(&four, x, sizeof(four));
  return four;
}

template <NarrowSums Isa>
[[gnu::target(TRINE_DOT_TARGET)]] void store_widened(typename Isa::Sums sums, bool adds,
                                                     int32_t* to) {
  auto total = Isa::widen(sums);
  decltype(total) earlier = {};
  if (adds) std::memcpy(&earlier, to, sizeof(earlier));
  total += earlier;
  std::memcpy(to, &total, sizeof(total));
}

template <class Isa, int kBits, int kPanels, int kTokens>
[[gnu::target(TRINE_DOT_TARGET)]] void dot_steps(const Int8Block& block, int64_t first_panel,
                                                 int64_t begin, int64_t end) {
  using Sums = typename Isa::Sums;
  constexpr int kLineVectors = kLineBytes / sizeof(Sums);
  constexpr int kVectors = kPanels * kLineVectors;
  constexpr int kFields = 8 / kBits;
  constexpr int64_t kStepBytes = bytes_of_columns(kBits, kStepColumns);
  const int64_t panel_bytes = block.panel_bytes;
  const int64_t x_stride = block.x_stride;
  const uint8_t* codes = block.codes + first_panel * panel_bytes + begin * kStepBytes;
  const int8_t* x = block.x + begin * kStepColumns;
  Sums sums[kTokens][kVectors] = {};
  for (int64_t step = begin; step < end; ++step, codes += kStepBytes, x += kStepColumns) {
    const int64_t ahead = prefetch_distance(block.bytes_left - step * kStepBytes, panel_bytes);
#pragma GCC unroll 4
    for (int quad = 0; quad < kStepColumns / 4; ++quad) {
      const uint8_t* line = codes + ptrdiff_t{quad / kFields} * kLineBytes;
#pragma GCC unroll 4
      for (int panel = 0; panel < kPanels; ++panel) {
        if (quad % kFields == 0) __builtin_prefetch(line + panel * panel_bytes + ahead);
      }
#pragma GCC unroll 24
      for (int i = 0; i < kTokens * kVectors; ++i) {
        // The operands of the inner index stay in registers, so the shorter dimension is the inner
        // one.
        const int token = kTokens < kVectors ? i % kTokens : i / kVectors;
        const int v = kTokens < kVectors ? i / kTokens : i % kVectors;
        const uint8_t* words =
            line + v / kLineVectors * panel_bytes + v % kLineVectors * sizeof(Sums);
        const int32_t four = four_at(x + token * x_stride + quad * sizeof(int32_t));
        const auto operand = Isa::template codes<kBits>(words, quad % kFields);
        sums[token][v] = Isa::dot(sums[token][v], operand, Isa::broadcast(four));
      }
      // This makes the next four columns reload the packed weights, because no registers are free
      // to hold them.
      asm("" : "+r"(codes));
    }
  }
#pragma GCC unroll 24
  for (int i = 0; i < kTokens * kVectors; ++i) {
    int32_t* to = block.sums[i / kVectors] + first_panel * kPanelRows +
                  i % kVectors * (kPanelRows / kLineVectors);
    if constexpr (NarrowSums<Isa>) {
      store_widened<Isa>(sums[i / kVectors][i % kVectors], begin > 0, to);
    } else {
      const Sums total = sums[i / kVectors][i % kVectors];
      std::memcpy(to, &total, sizeof(total));
    }
  }
}

template <class Isa, int kBits, int kTokens = kInt8Tokens>
[[gnu::target(TRINE_DOT_TARGET)]] void dot_tiles(const Int8Block& block) {
  if constexpr (kTokens > 1) {
    if (block.tokens < kTokens) return dot_tiles<Isa, kBits, kTokens - 1>(block);
  }
  // Fewer tokens leave registers for more panels, which keeps more memory streams in flight.
  constexpr size_t kFit = Isa::kMostSums * sizeof(typename Isa::Sums) / kLineBytes / kTokens;
  constexpr int kPanels = std::min<size_t>(std::bit_floor(kFit), kBlockPanels);
  int64_t run = block.steps;
  if constexpr (NarrowSums<Isa>) run = steps_in_int16(kBits, Isa::kProductsPerStep);
  for (int64_t panel = 0; panel < kBlockPanels; panel += kPanels) {
    for (int64_t step = 0; step < block.steps; step += run) {
      dot_steps<Isa, kBits, kPanels, kTokens>(block, panel, step,
                                              std::min(step + run, block.steps));
    }
  }
}

// ByteIsa describes the instructions for 8-bit fields, where they differ.
template <class Isa, class ByteIsa = Isa>
void dot_block(const Int8Block& block) {
  visit_bits(block.bits, [&](auto bits) {
    dot_tiles<std::conditional_t<bits() == 8, ByteIsa, Isa>, bits()>(block);
  });
}

template <class Isa>
[[gnu::target(TRINE_DOT_TARGET)]] int64_t dot_probe(int64_t rounds) {
  using Sums = typename Isa::Sums;
  alignas(kLineBytes) uint8_t words[kLineBytes];
  std::memset(words, 1, sizeof(words));
  const auto codes = Isa::template codes<2>(words, 0);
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
