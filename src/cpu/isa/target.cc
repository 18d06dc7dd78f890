// The table of instruction sets. To add one, define its Int8Kernel in a file of its own, and
// declare that kernel and give it a row here.
#include "cpu/isa/target.h"

#include <hwy/targets.h>

#include <string>

#include "core/fail.h"
#include "cpu/isa/bf16_kernel.h"
#include "cpu/isa/int8_kernel.h"

#ifdef __x86_64__
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>
#elif defined(__aarch64__)
#include <sys/auxv.h>
#endif

namespace trine::cpu {

extern const Int8Kernel kInt8Amx, kInt8Avx512Vnni, kInt8Avx2Vnni, kInt8Avx2, kInt8NeonI8mm,
    kInt8NeonDot, kInt8Portable;
extern const Bf16Kernel kBf16Amx;

namespace {

// Whether this build has code for a Highway target, and this processor can run it.
[[maybe_unused]] bool runs(int64_t highway_target) {
  return (hwy::SupportedTargets() & HWY_TARGETS & highway_target) != 0;
}

#ifdef __x86_64__
// Clang 14's __builtin_cpu_supports does not know AVX-VNNI, so this asks CPUID. A processor without
// the subleaf answers with zeros.
bool has_avx_vnni() {
  constexpr unsigned kAvxVnni = 1U << 4;
  unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
  return __get_cpuid_count(7, 1, &eax, &ebx, &ecx, &edx) != 0 && (eax & kAvxVnni) != 0;
}

// Linux lets a process use AMX's tiles only after it has asked for them.
bool has_amx() {
  constexpr unsigned kBf16TileAndInt8 = 1U << 22 | 1U << 24 | 1U << 25;
  constexpr int kRequestPermission = 0x1023;  // ARCH_REQ_XCOMP_PERM, which older headers lack.
  constexpr int kTileData = 18;
  unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
  return __get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx) != 0 &&
         (edx & kBf16TileAndInt8) == kBf16TileAndInt8 &&
         syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
}
#elif defined(__aarch64__)
// Every arm64 processor has NEON. Highway's own test also asks for AES, which a Raspberry Pi 4
// lacks, but only its cryptographic ops use that, and no kernel calls them.
constexpr bool kHasNeon = (HWY_TARGETS & HWY_NEON) != 0;

bool has_dot() { return kHasNeon && (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0; }
#endif

// The fastest comes first.
constexpr Target kTargets[] = {
#ifdef __x86_64__
    {"amx", Simd::kAvx512,
     [] { return runs(HWY_AVX3) && __builtin_cpu_supports("avx512vnni") && has_amx(); }, &kInt8Amx,
     &kBf16Amx},
    {"avx512_vnni", Simd::kAvx512,
     [] { return runs(HWY_AVX3) && __builtin_cpu_supports("avx512vnni"); }, &kInt8Avx512Vnni},
    {"avx512", Simd::kAvx512, [] { return runs(HWY_AVX3); }, &kInt8Avx2},
    {"avx2_vnni", Simd::kAvx2, [] { return runs(HWY_AVX2) && has_avx_vnni(); }, &kInt8Avx2Vnni},
    {"avx2", Simd::kAvx2, [] { return runs(HWY_AVX2); }, &kInt8Avx2},
    {"sse4", Simd::kSse4, [] { return runs(HWY_SSE4); }, &kInt8Portable},
#elif defined(__aarch64__)
    {"neon_i8mm", Simd::kNeon,
     [] { return has_dot() && (getauxval(AT_HWCAP2) & HWCAP2_I8MM) != 0; }, &kInt8NeonI8mm},
    {"neon_dot", Simd::kNeon, has_dot, &kInt8NeonDot},
    {"neon", Simd::kNeon, [] { return kHasNeon; }, &kInt8Portable},
#endif
    {"portable", Simd::kPortable, [] { return true; }, &kInt8Portable},
};

}  // namespace

std::vector<Target> supported_targets() {
  std::vector<Target> targets;
  for (const Target& target : kTargets) {
    if (target.is_supported()) targets.push_back(target);
  }
  return targets;
}

Target choose_target(const std::vector<Target>& supported, std::string_view forced) {
  if (forced.empty()) return supported.front();
  std::string names;
  for (const Target& target : supported) {
    if (target.name == forced) return target;
    names += concat(names.empty() ? "" : ", ", target.name);
  }
  fail("TRINE_CPU_TARGET must be one that this processor runs (", names, "), got '", forced, "'");
}

}  // namespace trine::cpu
