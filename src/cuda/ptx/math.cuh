// Single instructions that the compiler would not choose by itself.
#pragma once

#include <cstdint>

namespace trine::cuda::ptx {

// exp2f spends three more instructions on subnormal results, which a softmax has no use for.
__device__ inline float exp2(float x) {
  float result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

// Keeps the compiler from moving a register's uses and definition past this point.
__device__ inline void pin(float& value) { asm volatile("" : "+f"(value)::"memory"); }
__device__ inline void pin(int& value) { asm volatile("" : "+r"(value)::"memory"); }
__device__ inline void pin(uint32_t& value) { asm volatile("" : "+r"(value)::"memory"); }

}  // namespace trine::cuda::ptx
