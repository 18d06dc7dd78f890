// The int8 micro-kernel for Arm's dot-product extension. Each sdot covers a quarter of a line of
// weights (4 rows). It takes signed bytes, so 8-bit fields have 128 taken off.
#ifdef __aarch64__
#include <arm_neon.h>

#ifdef __clang__
#define TRINE_DOT_TARGET "dotprod"
#else
#define TRINE_DOT_TARGET "arch=armv8.2-a+dotprod"
#endif
#include "cpu/isa/int8_dot.h"

namespace trine::cpu {
namespace {

struct NeonDot {
  using Sums = int32x4_t;
  static constexpr int kMostSums = 24;

  template <int kBits>
  static uint8x16_t codes(const uint8_t* words, int field) {
    if constexpr (kBits == 8) return veorq_u8(vld1q_u8(words), vdupq_n_u8(128));
    return vandq_u8(vld1q_u8(words) >> (kBits * field), vdupq_n_u8(kBits == 2 ? 3 : 15));
  }
  static int32x4_t broadcast(int32_t four) { return vdupq_n_s32(four); }
  // This is inline assembly because Clang before version 16 declares the intrinsic only when the
  // whole file is compiled for the extension.
  [[gnu::target(TRINE_DOT_TARGET)]] static Sums dot(Sums sums, uint8x16_t codes, int32x4_t x) {
    asm("sdot %0.4s, %1.16b, %2.16b" : "+w"(sums) : "w"(codes), "w"(x));
#ifndef __clang__
    // This pins the instruction order. GCC would otherwise hoist every load and spill the
    // accumulators.
    asm volatile("" : "+w"(sums));
#endif
    return sums;
  }
};

}  // namespace

extern const Int8Kernel kInt8NeonDot{.multiply = dot_block<NeonDot>,
                                     .probe = dot_probe<NeonDot>,
                                     .wants_spread = true,
                                     .byte_bias = 128};

}  // namespace trine::cpu
#endif
