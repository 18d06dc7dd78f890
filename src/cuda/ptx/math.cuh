// Single instructions that the compiler would not choose by itself.
#pragma once

#include <cstdint>

namespace trine::cuda::ptx {

// exp2f spends three more instructions on subnormal results, which a softmax does not need.
__device__ inline float exp2(float x) {
  float result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

// Unlike fmaxf, it gives NaN if either is.
__device__ inline float max_or_nan(float a, float b) {
  float result;
  asm("max.NaN.f32 %0, %1, %2;" : "=f"(result) : "f"(a), "f"(b));
  return result;
}

// (word & mask) ^ flip. Given two constants, the compiler would spend an instruction on each.
__device__ inline uint32_t mask_and_flip(uint32_t word, uint32_t mask, uint32_t flip) {
  uint32_t result;
  asm("lop3.b32 %0, %1, %2, %3, 0x6A;" : "=r"(result) : "r"(word), "r"(mask), "r"(flip));
  return result;
}

// Converts four e4m3 values to four f16, in order. Before sm_89 there is no instruction for this,
// and cuda_fp8.h would branch on each value.
__device__ inline uint2 widen_fp8(uint32_t bytes) {
#if __CUDA_ARCH__ >= 890
  uint2 result;
  asm("{ .reg .b16 low, high; mov.b32 {low, high}, %2; cvt.rn.f16x2.e4m3x2 %0, low;"
      "cvt.rn.f16x2.e4m3x2 %1, high; }"
      : "=r"(result.x), "=r"(result.y)
      : "r"(bytes));
  return result;
#else
  // With an e4m3 in the high byte of 16 bits, shifting its magnitude right by one bit gives an f16
  // of 1 / 256 the value, which the multiplication corrects. The addition carries into the top bit
  // of the exponent only for NaN's code, so NaN stays NaN.
  const auto widen = [](uint32_t high_bytes) {
    const uint32_t magnitudes = high_bytes >> 1U & 0x3F803F80U;
    uint32_t pair =
        magnitudes | (high_bytes & 0x80008000U) | (magnitudes + 0x00800080U & 0x40004000U);
    asm("mul.f16x2 %0, %0, %1;" : "+r"(pair) : "r"(0x5C005C00U));
    return pair;
  };
  return {widen(__byte_perm(bytes, 0, 0x1404)), widen(__byte_perm(bytes, 0, 0x3424))};
#endif
}

// A compiler fence for one register, like CUTLASS's warpgroup_fence_operand: neither the
// computation of the value nor its uses can move across this point.
__device__ inline void pin(float& value) { asm volatile("" : "+f"(value)::"memory"); }
__device__ inline void pin(int& value) { asm volatile("" : "+r"(value)::"memory"); }
__device__ inline void pin(uint32_t& value) { asm volatile("" : "+r"(value)::"memory"); }

// threadIdx.x, which the compiler must take as new. Otherwise a loop over layers has all the
// addresses that follow from it hoisted out, and they spill.
__device__ inline unsigned thread_index() {
  uint32_t thread = threadIdx.x;
  pin(thread);
  __builtin_assume(thread < 1024);
  return thread;
}

}  // namespace trine::cuda::ptx
