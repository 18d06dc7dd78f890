// Each int8 micro-kernel's multiply-add alone, in registers. They return the operations done.
#pragma once

#include <cstdint>

namespace trine::cpu {

int64_t int8_probe_portable(int64_t rounds);
#ifdef __x86_64__
int64_t int8_probe_avx2(int64_t rounds);
int64_t int8_probe_avx2_vnni(int64_t rounds);
int64_t int8_probe_avx512_vnni(int64_t rounds);
#elif defined(__aarch64__)
int64_t int8_probe_neon_dot(int64_t rounds);
#endif

}  // namespace trine::cpu

// Makes the compiler hold a vector in a register, and forget its value.
#ifdef __x86_64__
#define TRINE_PIN_VECTOR(vector) asm volatile("" : "+v"(vector))
#elif defined(__aarch64__)
#define TRINE_PIN_VECTOR(vector) asm volatile("" : "+w"(vector))
#else
#define TRINE_PIN_VECTOR(vector) asm volatile("" : "+m"(vector))
#endif
