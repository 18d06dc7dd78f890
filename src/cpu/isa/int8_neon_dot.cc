// Arm's sdot on a quarter of a line at a time. Codes are below 128, so they may count as signed.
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

  static uint8x16_t codes(const uint8_t* words, int field) {
    return (vld1q_u8(words) >> (2 * field)) & 3;
  }
  static int32x4_t broadcast(int32_t four) { return vdupq_n_s32(four); }
  // Before version 16, Clang declares the intrinsic only when the whole file may use it.
  [[gnu::target(TRINE_DOT_TARGET)]] static Sums dot(Sums sums, uint8x16_t codes, int32x4_t x) {
    asm("sdot %0.4s, %1.16b, %2.16b" : "+w"(sums) : "w"(codes), "w"(x));
#ifndef __clang__
    // Keeps the order: GCC would hoist every load, and spill the sums.
    asm volatile("" : "+w"(sums));
#endif
    return sums;
  }
};

}  // namespace

extern const Int8Kernel kInt8NeonDot{
    .multiply = dot_block<NeonDot>, .probe = dot_probe<NeonDot>, .wants_spread = true};

}  // namespace trine::cpu
#endif
