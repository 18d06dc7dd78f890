// The interface of the int8 micro-kernels, which multiply ternary weights by int8 activations. Each
// int8_*.cc file defines one Int8Kernel, and the table in target.cc assigns one to each target.
#pragma once

#include <cstdint>

#include "cpu/linear/layout.h"

namespace trine::cpu {

// One call of a micro-kernel. For kBlockRows weight rows and up to kInt8Tokens tokens, it sets
// sums[token][row] to the dot product of the row's codes and the token's activations.
struct Int8Block {
  const uint8_t* codes;  // The first line to read in the first of kBlockPanels panels.
  int64_t panel_bytes;   // The distance from one panel to the next.
  int64_t lines;         // The length of the dot products, in lines of kLineColumns columns.
  int64_t lines_left;    // The lines from `codes` to the end of its panel, for prefetching.
  const int8_t* x;       // The activations, from -127 to 127.
  int64_t x_stride;      // The distance from one token to the next.
  int tokens;
  int32_t (*sums)[kBlockRows];
  // Whether the codes are already unpacked to one a byte, so that each packed line has become four.
  // This is only ever set for a kernel with `wants_spread`.
  bool spread;
};

struct Int8Kernel {
  void (*multiply)(const Int8Block& block);
  // Measures peak throughput: repeats the kernel's multiply-add on registers alone, and returns how
  // many multiplications and additions that was.
  int64_t (*probe)(int64_t rounds);
  // Whether the multiply-add is so fast that unpacking the 2-bit codes would be the bottleneck. For
  // a large batch the caller then unpacks them once for all tokens.
  bool wants_spread;
};

}  // namespace trine::cpu

// An optimisation barrier for probes: the compiler must put the vector in a register and cannot
// assume its value, so it cannot fold or hoist the arithmetic.
#ifdef __x86_64__
#define TRINE_PIN_VECTOR(vector) asm volatile("" : "+v"(vector))
#elif defined(__aarch64__)
#define TRINE_PIN_VECTOR(vector) asm volatile("" : "+w"(vector))
#else
#define TRINE_PIN_VECTOR(vector) asm volatile("" : "+m"(vector))
#endif
