// The interface of the int8 micro-kernels, which multiply packed weights by int8 activations. Each
// int8_*.cc file defines one Int8Kernel, and the table in target.cc assigns one to each target.
#pragma once

#include <cstdint>

#include "cpu/linear/layout.h"

namespace trine::cpu {

// The micro-kernels advance by this many columns, which are 1, 2 or 4 lines.
inline constexpr int kStepColumns = kLeastIntGroup;

// One call of a micro-kernel. For kBlockRows weight rows and a few tokens, it sets sums[token][row]
// to the dot product of the row's unsigned fields and the token's activations. It may round the
// tokens up to a multiple of kTokenPadding, so x and sums must have room for that.
struct Int8Block {
  const uint8_t* codes;  // The first line to read in the first of kBlockPanels panels.
  int bits;
  int64_t panel_bytes;  // The distance from one panel to the next.
  int64_t steps;        // The length of the dot products, in steps of kStepColumns columns.
  int64_t bytes_left;   // From `codes` to the end of its panel, for prefetching.
  const int8_t* x;      // The activations, from -127 to 127.
  int64_t x_stride;     // The distance from one token to the next.
  int tokens;
  int32_t (*sums)[kBlockRows];
};

// How many steps can be summed in int16, if each of them adds so many products to a sum.
constexpr int64_t steps_in_int16(int bits, int products) {
  return INT16_MAX / (products * largest_field(bits) * INT8_MAX);
}

struct Int8Kernel {
  void (*multiply)(const Int8Block& block);
  // Measures peak throughput: repeats the kernel's multiply-add on registers alone, and returns how
  // many multiplications and additions that was.
  int64_t (*probe)(int64_t rounds);
  // Whether the multiply-add is so fast that unpacking narrow fields would be the bottleneck. For
  // a large batch the caller then unpacks them once for all tokens.
  bool wants_spread;
  // What the kernel subtracts from each 8-bit field: 128 if it can only multiply signed bytes.
  int byte_bias = 0;
  int most_tokens = kInt8Tokens;  // In one call.

  // A matrix instruction needs enough tokens, and scale groups of enough columns. Smaller products
  // go to the fallback. Integer sums are exact, so the choice changes no result.
  int least_tokens = 1;
  int least_span = kStepColumns;
  const Int8Kernel* fallback = nullptr;

  // A thread calls these before and after a series of calls to `multiply`.
  void (*enter)() = [] {};
  void (*leave)() = [] {};
};

}  // namespace trine::cpu

// An optimisation barrier: the compiler must put the vector in a register and cannot
// assume its value, so it cannot fold or hoist the arithmetic.
#ifdef __x86_64__
#define TRINE_PIN_VECTOR(vector) asm volatile("" : "+v"(vector))
#elif defined(__aarch64__)
#define TRINE_PIN_VECTOR(vector) asm volatile("" : "+w"(vector))
#else
#define TRINE_PIN_VECTOR(vector) asm volatile("" : "+m"(vector))
#endif
